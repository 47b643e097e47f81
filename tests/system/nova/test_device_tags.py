"""The guest's tool and the schema, on what real Nova and the store serve through the agent."""

import json
import sys
from importlib import resources

import jsonschema
import pytest

from ovn_metadata.guest import tag_devices
from tests.sysfs_tree import Sysfs
from tests.system.nova.instances import FULL, VOLUME

NAMES_BY_TAG = {
    "front end": "eth0",
    "oracledb": "vda",
    "logs": "sda",
    "cache": "sdb",
    "stick": "sdc",
    "root": "xvda",
}


@pytest.fixture
def find(guests, tmp_path):
    sysfs = Sysfs(tmp_path)
    sysfs.virtio_nic(5, "eth0", guests[0].mac)
    sysfs.virtio_disk(6, "vda", VOLUME)
    sysfs.scsi_disk(0, 2, "sda", "4" + VOLUME[1:])
    sysfs.ide_disk(0, 1, "sdb", "QM00002")
    sysfs.usb_disk("1", "sdc", "1")
    sysfs.disk("vbd-51712", "xvda")

    def run(*source):
        report = json.loads(
            guests[0].run(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    tag_devices.__file__,
                    "--sysfs",
                    tmp_path,
                    "--dry-run",
                    "--format",
                    "json",
                    *source,
                ]
            )
        )
        return report["source"], {row["tags"][0]: row["name"] for row in report["devices"]}

    return run


def test_the_tool_finds_every_device_that_the_service_lists(backend, find):
    assert find() == ("http://169.254.169.254", NAMES_BY_TAG)


def test_the_tool_falls_back_on_ipv6(backend, guests, find):
    guests[0].wait_served(v6=True)
    guests[0].run("ip rule add to 169.254.169.254 unreachable")
    try:
        assert find() == ("http://[fe80::a9fe:a9fe%25eth0]", NAMES_BY_TAG)
    finally:
        guests[0].run("ip rule del to 169.254.169.254 unreachable")


def test_the_tool_reads_novas_config_drive(nova, find):
    assert find("--config-drive", nova / f"{FULL['id']}.iso")[1] == NAMES_BY_TAG


def test_the_schema_accepts_every_version(backend, guests):
    schema = json.loads((resources.files("ovn_metadata.guest") / "devices.schema.json").read_text())
    versions = guests[0].get("/openstack").body.decode().split()
    for version in versions[versions.index("2016-06-30") :]:
        document = guests[0].get(f"/openstack/{version}/meta_data.json").seen
        assert len(document["devices"]) == len(NAMES_BY_TAG)
        jsonschema.validate(document, schema)
