"""The commands, on libvirt's own test driver, which runs in this process."""

import json
import os

import pytest

from ovn_metadata.config import reading
from ovn_metadata.diagnosis import checkup
from ovn_metadata.host.accounts import Account
from tests.unit.store.samples import ID, KEY

GONE, MAC = ID.replace("beef", "dead"), "52:54:00:00:00:01"
NODE = f"""<node><domain type='test'><name>web1</name><uuid>{ID}</uuid><memory>65536</memory>
<os><type>hvm</type></os><devices><interface type='user'><mac address='{MAC}'/></interface>
</devices></domain></node>"""


@pytest.fixture(autouse=True)
def libvirt(need, config, tmp_path):
    need("virsh")
    (tmp_path / "node.xml").write_text(NODE)
    config.write_text(f"{config.read_text()}[libvirt]\nuri = test://{tmp_path}/node.xml\n")


def states(tool):
    return [(row["name"], row["libvirt"]) for row in tool("instance list --format json").json]


def test_what_libvirt_no_longer_has_is_marked_and_can_be_deleted(tool, folder, tmp_path):
    (folder / "old.yaml").write_text(f"id: {GONE}\nname: old\nnics: {{mac: {MAC}}}")
    (folder / "soon.yaml").write_text("domain: soon")
    (tmp_path / "ovn-metadata/shared/boots").mkdir(parents=True)
    report = tmp_path / "ovn-metadata/shared/boots/1.json"
    report.write_text(json.dumps({"format": 1, "domain": "fileless"}))
    missing = ["old", "soon", "fileless"]
    assert dict(states(tool)) == {"web1": "running", **dict.fromkeys(missing, "missing")}
    assert "add 'domain: web1'" in tool("instance validate").out
    for name in missing:
        assert len(tool(f"instance delete {name} --format json").json["removed"]) == 1
    assert states(tool) == [("web1", "running")]


@pytest.mark.parametrize(
    "command",
    [
        "instance set web1 meta.a=b",
        "instance create web1",
        f"device attach web1 nic --mac {MAC} --tag t",
    ],
)
def test_a_domain_gets_a_file_that_names_it_and_that_an_import_leaves(
    tool, folder, tmp_path, command
):
    assert tool(command).status == 0
    text = (folder / "web1.yaml").read_text()
    assert "domain: web1" in text and ID not in text
    assert tool("instance import-libvirt", tmp_path / "node.xml").status == 0
    assert [path.read_text() for path in folder.iterdir()] == [text]
    shown = tool("instance show web1 --format json").json
    assert (shown["id"], shown["origins"]["id"]) == (ID, "libvirt")


def test_a_file_that_waits_for_its_domain_is_no_fault(tool, folder, config):
    (folder / "soon.yaml").write_text("domain: soon")
    assert tool("instance validate --strict").status == 0
    settings, me = reading.load(["--config-file", str(config)]), Account(os.geteuid(), os.getegid())
    (verdict,) = checkup._instance_files(settings, me)
    assert "valid in" in verdict.detail


def test_a_file_made_for_a_mac_applies_to_the_domain_that_has_it(tool, tmp_path):
    (tmp_path / "key").write_text(KEY)
    assert tool(f"instance create mine --mac {MAC} --key {tmp_path}/key").status == 0
    assert states(tool) == [("mine", "running")]
    assert tool("config-drive web1", tmp_path / "drive").status == 0
