import json
import subprocess
import sys

import pytest

from tests import manual
from tests.unit.store.samples import ID, PORT, WEB1


def test_list_shows_what_is_served_and_warns_of_the_rest(tool, folder):
    assert tool("instance list --format json").json == []
    (folder / "a.yaml").write_text(WEB1)
    (folder / "b.yaml").write_text("id: b\nnmae: b")
    result = tool("instance list")
    row = ["web1", ID, PORT, "2", "1", "a.yaml", "10.0.0.11", "-"]
    assert result.out.splitlines()[1].split() == row
    assert "b.yaml:2: unknown key 'nmae'" in result.err
    assert [row["id"] for row in tool("instance list --format json").json] == [ID]


def test_show_gives_the_canonical_values_and_no_user_data(tool, folder):
    (folder / "a.yaml").write_text(WEB1.replace("fa:16:3e:00:00:01", "FA-16-3E-00-00-01"))
    text, data = tool("instance show web1").out, tool(f"instance show {ID} --format json")
    assert "fa:16:3e:00:00:01" in text and "oracledb" in text
    assert data.json["nics"][0]["mac"] == "fa:16:3e:00:00:01"
    assert data.json["user_data"]["bytes"] == 32
    assert "motd" not in text + data.out


def test_show_points_at_the_broken_file(tool, folder):
    (folder / "web1.yaml").write_text(WEB1 + "nmae: x")
    result = tool("instance show web1")
    assert result.status == 2
    assert "web1.yaml:26: unknown key" in result.err


def test_validate_exits_1_for_any_problem(tool, folder, tmp_path):
    (folder / "a.yaml").write_text(WEB1)
    assert tool("instance validate") == (0, "1 valid instance, 0 problems\n", "")
    assert tool("instance validate web1").status == 0
    assert tool("instance validate", folder, folder / "a.yaml").status == 0
    (tmp_path / "copy.yaml").write_text(f"id: {ID}")
    result = tool("instance validate --format json", folder, tmp_path / "copy.yaml")
    assert (result.status, result.json["valid"]) == (1, False)
    assert "copy.yaml and " in result.json["problems"][0]
    assert tool("instance validate missing.yaml").status == 2


def test_validate_warns_of_what_is_allowed_but_will_not_work(tool, folder):
    (folder / "a.yaml").write_text(
        'id: a\nuser_data: "#!/bin/sh\\r\\n"\ndisks: {address: 00:05.0}\n'
        "nics: {mac: 02:00:00:00:00:01, address: 00:05.0, addresses: 10.0.0.2, gateway: 10.0.0.1}"
    )
    result = tool("instance validate --format json")
    assert result.status == 0
    for warning, cause in zip(
        result.json["warnings"], ["CRLF", "has the address of", "route via"], strict=True
    ):
        assert cause in warning


@pytest.mark.parametrize(
    "claim",
    [
        f"mac: 02:00:00:00:00:01, port: {PORT.upper()}",
        "mac: FA-16-3E-0-0-2, macvtap: {}",
        "mac: fa16.3e00.0002, macvtap: {}",
    ],
)
def test_show_says_if_another_file_makes_the_instance_refused(tool, folder, claim):
    (folder / "a.yaml").write_text(WEB1)
    (folder / "b.yaml").write_text(f"id: rival\nnics: {{{claim}}}", "utf-16")
    assert "b.yaml claim the same" in tool("instance show web1").err
    assert tool("device detach rival nic --bus none").status == 0
    assert tool("instance show web1").status == 0


def test_the_manuals_inventory_has_groups_and_addresses(need, config, folder):
    need("jq")
    (folder / "profiles").mkdir()
    (folder / "profiles/db.yaml").write_text("meta: {role: db}")
    nic = "{mac: 52:54:00:00:00:01, addresses: 198.51.100.2/24}"
    (folder / "a.yaml").write_text(f"id: a\nname: db_1\nprofiles: db\nnics: {nic}")
    (folder / "b.yaml").write_text("id: no-address")
    (script,) = manual.blocks(manual.ROOT / "docs/managing-instances.md", "sh")
    program = f"{sys.executable} -m ovn_metadata.cmd.main --config-file {config}"
    inventory = json.loads(
        subprocess.check_output(script.replace("ovn-metadata", program), shell=True)
    )
    variables = {
        "ansible_host": "198.51.100.2",
        "meta": {"role": "db"},
        "ansible_ssh_common_args": "-o HostKeyAlias='db-1'",
    }
    group = {"hosts": ["db_1"]}
    assert inventory == {"_meta": {"hostvars": {"db_1": variables}}, "guests": group, "db": group}
