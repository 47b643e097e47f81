"""The commands, on libvirt's own test driver, which runs in this process."""

import json
import os

import pytest

from tests.drive_image import unpack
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
    report.write_text(
        json.dumps({"format": 1, "time": "", "address": "", "host_keys": [], "domain": "fileless"})
    )
    missing = ["old", "soon", "fileless"]
    assert dict(states(tool)) == dict.fromkeys(missing, "missing")
    assert f"add 'domain_uuid: {ID}'" in tool("instance validate").out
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
def test_a_domain_gets_a_file_that_is_bound_to_it_and_that_an_import_leaves(
    tool, folder, tmp_path, command
):
    assert tool(command).status == 0
    text = (folder / "web1.yaml").read_text()
    assert f"domain_uuid: {ID}" in text and "web1" not in text
    assert tool("instance import-libvirt", tmp_path / "node.xml").status == 0
    assert [path.read_text() for path in folder.iterdir()] == [text]
    shown = tool("instance show web1 --format json").json
    assert (shown["id"], shown["origins"]["id"]) == (ID, "libvirt")


def test_a_file_follows_a_rename_and_ends_with_its_domain(tool, tmp_path):
    assert tool("instance create web1 --id iid-local01 --address 10.0.0.2/24").status == 0
    (tmp_path / "node.xml").write_text(NODE.replace("web1", "web2"))
    (row,) = tool("instance list --format json").json
    assert (row["name"], row["id"], row["address"]) == ("web2", "iid-local01", "10.0.0.2")
    (tmp_path / "node.xml").write_text(NODE.replace(ID, GONE))
    shown = tool("instance show web1 --format json").json
    assert (shown["id"], shown["nics"][0]["addresses"]) == (GONE, [])


def test_only_the_domain_flag_binds_by_name(tool, folder):
    early = tool("instance create soon")
    assert early.status == 2 and "--domain soon" in early.err
    assert "--id" in early.err and tool("instance create plain --id plain").status == 0
    assert tool("instance create soon --domain soon --address 10.0.0.2/24").status == 0
    assert "domain: soon" in (folder / "soon.yaml").read_text()
    assert tool("instance validate --strict").status == 0


def test_a_mac_that_the_domain_lacks_is_refused(tool, folder):
    result = tool("instance create web1 --mac 52:54:00:00:00:02")
    assert (result.status, os.listdir(folder)) == (2, []) and MAC in result.err


@pytest.mark.parametrize("id", ["iid-local01", "iid-local01/web 1", GONE, GONE.upper(), ID])
def test_a_seed_keeps_its_id_even_if_another_has_it(tool, tmp_path, id):
    (tmp_path / "meta-data").write_text(f"instance-id: {id}")
    (tmp_path / "network-config").write_text(
        "{version: 2, ethernets: {eth0: {addresses: [10.0.0.2/24]}}}"
    )
    assert tool("instance import-nocloud web1", tmp_path).status == 0
    assert tool("instance import-nocloud other --mac 52:54:00:00:00:02", tmp_path).status == 0
    for name, mac in [("web1", MAC), ("other", "52:54:00:00:00:02")]:
        assert tool("config-drive", name, tmp_path / name).status == 0
        files = unpack(tmp_path / name, tmp_path / f"{name}.d")
        assert json.loads(files["openstack/latest/meta_data.json"])["uuid"] == id
        network = json.loads(files["openstack/latest/network_data.json"])
        assert network["links"][0]["ethernet_mac_address"] == mac
        assert network["networks"][0]["ip_address"] == "10.0.0.2"


def test_a_file_made_for_a_mac_applies_to_the_domain_that_has_it(tool, tmp_path):
    (tmp_path / "key").write_text(KEY)
    assert tool(f"instance create mine --mac {MAC} --key {tmp_path}/key").status == 0
    assert states(tool) == [("mine", "running")]
    assert tool("config-drive web1", tmp_path / "drive").status == 0


def test_validate_counts_only_what_it_is_given(tool, folder, tmp_path):
    (folder / "profiles").mkdir()
    (folder / "profiles/unused.yaml").write_text("nmae: x")
    (other := tmp_path / "other").mkdir()
    (other / "a.yaml").write_text("id: a")
    for name in [other, other / "a.yaml", "web1"]:
        assert tool("instance validate", name)[:2] == (0, "1 valid instance, 0 problems\n")
    for names in [[], [folder], [folder / "profiles"], [folder / "profiles/unused.yaml"]]:
        assert "unused.yaml:1: unknown key" in tool("instance validate", *names).out
    (other / "a.yaml").write_text("id: a\nprofiles: unused")
    assert "unused.yaml:1: unknown key" in tool("instance validate", other / "a.yaml").out
    (other / "a.yaml").rename(other / "meta-data")
    result = tool("instance validate", other)
    assert result.status == 1 and "import-nocloud" in result.out and "0 valid" in result.out


def test_a_profile_that_would_stop_ignition_is_pointed_out_as_it_is_set(tool, tmp_path):
    system = "<l:libosinfo xmlns:l='urn:l'><l:os id='http://fedoraproject.org/coreos/stable'/>"
    metadata = f"<metadata>{system}</l:libosinfo></metadata><os>"
    (tmp_path / "node.xml").write_text(NODE.replace("<os>", metadata))
    assert "Ignition" in tool("profile set default user_data=#cloud-config").err
