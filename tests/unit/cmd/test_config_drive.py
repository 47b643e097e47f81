"""`ovn-metadata config-drive`, read back by programs that had no part in writing it."""

import gzip
import json
import os
import stat
import subprocess

import pytest

from ovn_metadata.cmd.main import main
from ovn_metadata.guest import tag_devices
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.views import config_drive
from tests.drive_image import unpack

ID = "11111111-1111-4111-8111-111111111111"
USER_DATA = gzip.compress(b"#cloud-config\n", mtime=0)
ISO = config_drive.iso9660({"a/b": b"c"})
FILESYSTEMS = pytest.mark.parametrize("filesystem", ["iso9660", "vfat"])


@pytest.fixture
def write(tmp_path, capsys):
    instances = tmp_path / "instances"
    instances.mkdir()
    (tmp_path / "agent.conf").write_text(f"[metadata]\ninstance_dir = {instances}\n")
    (instances / "user-data").write_bytes(USER_DATA)
    (instances / "web1.yaml").write_text(
        f"id: {ID}\nname: web1\nuser_data_file: user-data\ndisks: [{{serial: vol, tags: [db]}}]\n"
    )

    def run(*arguments):
        status = main(
            ["--config-file", str(tmp_path / "agent.conf"), "config-drive", *map(str, arguments)]
        )
        return status, *capsys.readouterr()

    return run


@FILESYSTEMS
def test_the_drive_has_its_label_and_every_file(write, tmp_path, filesystem):
    image = tmp_path / "a drive@@1.img"
    status, output, _ = write("web1", image, "--filesystem", filesystem, "--format", "json")
    assert (status, json.loads(output)) == (
        0,
        {
            "instance": ID,
            "path": str(image),
            "label": "config-2",
            "filesystem": filesystem,
            "bytes": image.stat().st_size,
        },
    )
    probed = subprocess.check_output(["/sbin/blkid", "--probe", "-o", "export", image], text=True)
    assert {"LABEL=config-2", f"TYPE={filesystem}"} <= set(probed.split())

    files = unpack(image.rename(tmp_path / "drive"), tmp_path / "root")
    instance = instance_file.read(str(tmp_path / "instances/web1.yaml"))
    assert files.keys() == config_drive.contents(instance).keys()
    assert files["openstack/latest/user_data"] == files["ec2/latest/user-data"] == USER_DATA
    assert json.loads(files["openstack/2012-08-10/meta_data.json"])["uuid"] == ID
    assert "openstack/latest/password" not in files
    assert tag_devices.read_drive(str(tmp_path / "drive")) == files[tag_devices.DOCUMENT]


@FILESYSTEMS
@pytest.mark.parametrize("size", [1, 6 << 20], ids=["one byte", "more than 64 MiB in all"])
def test_user_data_of_any_size_is_kept(write, tmp_path, filesystem, size):
    (tmp_path / "instances/user-data").write_bytes(b"x" * size)
    assert write(ID, tmp_path / "drive", "--filesystem", filesystem)[0] == 0
    assert unpack(tmp_path / "drive", tmp_path / "root")["ec2/latest/user-data"] == b"x" * size


def test_a_new_image_is_private_and_an_old_one_keeps_its_mode_and_links(write, tmp_path):
    image, link = tmp_path / "drive", tmp_path / "link"
    write("web1", image)
    assert stat.S_IMODE(image.stat().st_mode) == 0o600
    image.chmod(0o640)
    link.symlink_to(image)
    assert write("web1", link)[0] == 0
    assert link.is_symlink() and stat.S_IMODE(image.stat().st_mode) == 0o640


@pytest.mark.parametrize(
    ("instance", "out", "cause"),
    [
        ("web2", "drive", "web2"),
        ("web1", "absent/drive", "no directory"),
        ("web1", "instances", "not a regular file"),
        ("web1", "pipe", "not a regular file"),
        ("web1", "instances/web1.yaml", "the instance's own file"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(write, tmp_path, instance, out, cause):
    os.mkfifo(tmp_path / "pipe")
    before = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
    status, _, errors = write(instance, tmp_path / out)
    assert status == 2 and cause in errors
    assert {path: path.stat().st_ino for path in tmp_path.rglob("*")} == before


def test_a_missing_program_is_named_with_its_package(write, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *arguments, **options: None)
    status, _, errors = write("web1", tmp_path / "drive", "--filesystem", "vfat")
    assert status == 1 and "needs dosfstools" in errors


@FILESYSTEMS
def test_only_a_config_drive_is_replaced_without_force(write, tmp_path, filesystem):
    image, disk = tmp_path / "drive", tmp_path / "web1.qcow2"
    image.touch()
    assert [write("web1", image, "--filesystem", filesystem)[0] for _ in range(2)] == [0, 0]
    for content in [
        b"QFI\xfb" + bytes(0x10000),
        bytes(0x10000),
        b"QFI\xfb" + bytes(508) + ISO[512:],
    ]:
        disk.write_bytes(content)
        status, _, errors = write("web1", disk, "--filesystem", filesystem)
        assert (status, disk.read_bytes()) == (2, content) and "--force" in errors
    assert write("web1", disk, "--force")[0] == 0
    assert config_drive.is_replaceable(disk)
