import concurrent.futures
import json
import os

import pytest
import yaml

from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.store.editing import access, edit
from ovn_metadata.store.format import instance_file
from tests.unit.store.samples import ID, WEB1

ATTACH = "device attach web1 disk --serial 0123 --bus pci --address 00:07.0 --tag cache"


@pytest.fixture
def file(folder):
    path = folder / "shop.yaml"
    path.write_text(WEB1)
    return path


def read(file):
    return instance_file.read(str(file))


def test_attach_adds_one_line_and_detach_takes_it_away(tool, file):
    assert tool(ATTACH, "--format", "json").json == {
        "id": ID,
        "file": str(file),
        "changed": True,
        "devices": [
            {
                "type": "disk",
                "bus": "pci",
                "address": "0000:00:07.0",
                "serial": "0123",
                "tags": ["cache"],
            }
        ],
    }
    assert file.read_text() == WEB1.replace(
        "# fast\n",
        ('# fast\n  - {serial: "0123", bus: pci, address: "0000:00:07.0", tags: [cache]}\n'),
    )
    assert tool(ATTACH).out.startswith("web1: already has disk 0123")
    assert tool(f"device detach {ID.upper()} disk --tag cache").status == 0
    assert file.read_text() == WEB1


def test_a_device_that_is_there_gains_and_loses_a_tag(tool, file):
    assert "updated" in tool("device attach web1 nic --mac FA-16-3E-00-00-01 --tag oracledb").out
    assert file.read_text() == WEB1.replace("[frontend]", "[frontend, oracledb]")
    tool("device attach web1 nic --mac fa:16:3e:00:00:02 --address 0000:00:06.0 --tag lan")
    assert (read(file).nics[1].bus, read(file).nics[1].tags) == ("pci", ("lan",))
    for tag in ["oracledb", "lan"]:
        tool("device detach web1 nic --tag-only --tag", tag)
    assert [nic.tags for nic in read(file).nics] == [("frontend",), ()]


@pytest.mark.parametrize("tag", ["no", "a: b", "#x", 'it\'s "q"', "ü\n😀", "1e3", " a ", "null"])
def test_any_tag_text_survives(tool, file, tag):
    tool("device attach web1 disk --serial s --tag", tag)
    assert read(file).disks[1].tags == (tag,)
    assert yaml.safe_load(file.read_text())["disks"][1]["tags"] == [tag]


def test_one_disk_on_two_buses_shares_a_tag_and_goes_as_one(tool, file):
    for place in ["--bus ide --address 0:0", "--bus xen --address 0 --path /dev/xvda"]:
        assert tool(f"device attach web1 disk --serial s --tag t {place}").status == 0
    assert len(tool("device detach web1 disk --tag t --format json").json["devices"]) == 2
    assert file.read_text() == WEB1


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("attach web1 disk --serial x --tag oracledb", "'oracledb' is already on disk vol-1"),
        (
            "attach web1 disk --serial x --bus pci --address 00:05.0",
            "taken by nic fa:16:3e:00:00:01",
        ),
        ("attach web1 disk --serial x --bus pci --address 5", "such as 0000:00:05.0"),
        ("attach web1 disk --tag t", "give --serial"),
        ("attach web1 disk --mac 02:00:00:00:00:01", "--mac is for a nic"),
        ("attach web1 nic --tag t", "needs --mac"),
        ("attach web1 nic --mac 02:00:00:00:00:01 --port theirs", "other.json has"),
        ("attach web1 disk --serial \udcff", "not UTF-8"),
        ("attach web2 disk --serial x", "has the id or name 'web2'"),
        ("detach web1 disk --tag frontend", "has no disk with tag 'frontend'"),
        ("detach web1 nic", "say which nic"),
        ("detach other nic --bus none", "say more"),
    ],
)
def test_a_refused_change_leaves_the_file_alone(tool, file, words, cause):
    (file.parent / "other.json").write_text(
        json.dumps(
            {
                "id": "other",
                "nics": [
                    {"mac": "02:00:00:00:00:02", "port": "theirs"},
                    {"mac": "02:00:00:00:00:03"},
                ],
            }
        )
    )
    result = tool(f"device {words}")
    assert (result.status, result.out, file.read_text()) == (2, "", WEB1)
    assert cause in result.err


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize(("bom", "newline"), [("", "\r"), ("\ufeff", "\r\n")])
def test_encoding_mode_owner_and_link_are_kept(tool, folder, tmp_path, codec, bom, newline):
    def stored(text):
        return (bom + text.replace("\n", newline)).encode(codec)

    target = tmp_path / "real"
    target.write_bytes(stored(WEB1))
    target.chmod(0o640)
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(target, *owner)
    (folder / "a.yaml").symlink_to(target)
    tool("device attach web1 disk --serial vol-1 --tag t")
    assert target.read_bytes() == stored(WEB1.replace("[oracledb]", "[oracledb, t]"))
    status = target.stat()
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o640, *owner)
    assert (folder / "a.yaml").is_symlink()


def test_json_stays_json(tool, folder):
    path = folder / "a.json"
    path.write_text(json.dumps({"id": ID, "name": "wéb"}, indent=2))
    tool("device attach wéb nic --mac 02:00:00:00:00:01 --vlan 7 --vf-trusted")
    assert json.loads(path.read_text())["nics"] == [
        {"mac": "02:00:00:00:00:01", "vlan": 7, "vf_trusted": True}
    ]


def test_changes_made_at_once_are_all_kept(file, config):
    loaded = reading.load([f"--config-file={config}"])

    def attach(number):
        with access.locked(loaded):
            change = edit.Edit(str(file))
            change.attach("disk", {"serial": f"s{number}"})
            change.save(loaded.state)

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(attach, range(12)))
    assert len(read(file).disks) == 13
    assert os.listdir(file.parent) == [file.name]


def test_an_editors_save_in_between_is_not_overwritten(file, config):
    change = edit.Edit(str(file))
    change.attach("disk", {"serial": "s"})
    file.write_text(WEB1 + "# mine\n")
    with pytest.raises(Error, match="changed by another program"):
        change.save(reading.load([f"--config-file={config}"]).state)
