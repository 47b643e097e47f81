"""The guest's tool with real udev: its daemon for NICs, `udevadm test` on a sysfs tree for disks.

A disk's events would reach the machine's own udev, so no test raises one.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
import yaml

from ovn_metadata.guest import tag_devices
from ovn_metadata.sandbox.machine import wait
from tests.device_examples import disk, nic
from tests.sysfs_tree import PCI, Sysfs

FRONT, BACK = "fa:16:3e:00:00:01", "fa:16:3e:00:00:02"
VOLUME = "33333333-3333-4333-8333-333333333333"
RULES = Path("/run/udev/rules.d")
ETC = Path(__file__).parents[3] / "etc/guest"
AWKWARD_TAGS = [
    'a", RUN+="/bin/touch /run/ran',
    'b\nRUN+="/bin/touch /run/ran"',
    "../../x",
    "$env{DEVPATH} %k",
    "two words",
    "a:b.c",
    "back\\",
    "*",
    "\0",
    "é" * 60,
    "uaccess",
]


@pytest.fixture
def guest(host, need):
    """A machine whose udev has no rules but those of the test."""
    need("udevadm", "/lib/systemd/systemd-udevd")
    for directory in ["/etc/udev/rules.d", "/lib/udev/rules.d"]:
        if os.path.isdir(directory):
            host.run(["mount", "-t", "tmpfs", "tmpfs", directory])
    RULES.mkdir(parents=True)
    return host


@pytest.fixture
def udevd(guest):
    guest.run(f"ip link add eth0 address {FRONT} type veth peer name eth1 address {BACK}")
    guest.spawn("udevd", ["/lib/systemd/systemd-udevd"], Path("/run/udev/control").exists)


@pytest.fixture
def sysfs(guest, monkeypatch):
    monkeypatch.setenv("SYSTEMD_DEVICE_VERIFY_SYSFS", "0")
    guest.run("mount -t tmpfs tmpfs /sys")
    yield Sysfs(Path("/sys"))
    guest.run("umount /sys")


def tag(guest, *devices):
    return guest.run(
        [sys.executable, "-I", "-S", tag_devices.__file__, "--file", "-"],
        stdin=json.dumps({"devices": devices}),
    )


def tagged(guest, name):
    listing = guest.run(["udevadm", "trigger", "--dry-run", "--verbose", f"--tag-match={name}"])
    return [os.path.basename(path) for path in listing.split()]


def properties(guest, path):
    listing = guest.run(["udevadm", "info", "--query=property", path])
    return dict(line.split("=", 1) for line in listing.splitlines())


def process(guest, *names, action="change"):
    """Do for block devices what the daemon would, and check that it had nothing to object to."""
    for name in names:
        done = guest.attempt(["udevadm", "test", f"--action={action}", f"/sys/class/block/{name}"])
        assert done.returncode == 0, done.stderr
        assert not re.search(r"\.rules:\d+.*(invalid|ignoring|truncat)", done.stderr, re.I)


def links():
    return {
        link.name: os.path.basename(os.readlink(link))
        for link in Path("/dev/disk/by-tag").glob("*")
    }


def test_a_nic_is_found_by_its_tag_under_any_name(guest, udevd):
    tag(
        guest,
        nic("pci", "front", mac=FRONT, tags=["front", "public"]),
        nic("pci", "back", mac=BACK),
    )
    assert [tagged(guest, name) for name in ("front", "public", "back")] == [
        ["eth0"],
        ["eth0"],
        ["eth1"],
    ]
    guest.run("ip link set eth0 name wan address 02:00:00:00:00:01; udevadm settle")
    assert tagged(guest, "front") == ["wan"]
    assert properties(guest, "/sys/class/net/wan")["OVN_METADATA_TAGS"] == "front public"


def test_a_second_run_drops_and_moves_tags_but_only_ours(guest, udevd):
    (RULES / "10-other.rules").write_text('KERNEL=="eth0", TAG+="other"\n')
    tag(guest, nic("pci", "front", mac=FRONT), nic("pci", "back", mac=BACK))
    for _ in range(2):
        tag(guest, nic("pci", "front", mac=BACK))
        assert [tagged(guest, name) for name in ("front", "back", "other")] == [
            ["eth1"],
            [],
            ["eth0"],
        ]
        assert "OVN_METADATA_TAGS" not in properties(guest, "/sys/class/net/eth0")


def test_a_nic_that_replaces_another_does_not_inherit_its_tag(guest, udevd):
    tag(guest, nic("pci", "front", mac=FRONT))
    guest.run("ip link del eth0; ip link add eth0 type veth; udevadm settle")
    assert tagged(guest, "front") == []


def test_disks_get_tags_and_links_on_every_bus(guest, sysfs):
    sysfs.virtio_disk(6, "vda", VOLUME)
    sysfs.partition("vda", 1)
    sysfs.scsi_disk(0, 2, "sda", "4" + VOLUME[1:])
    sysfs.ide_disk(0, 1, "sdb", "5" + VOLUME[1:])
    db = disk("pci", "db", serial=VOLUME)
    tag(
        guest,
        db,
        disk("scsi", "logs", serial="4" + VOLUME[1:], address="none"),
        disk("ide", "cache", serial="5" + VOLUME[1:], address="none"),
    )
    process(guest, "vda", "vda1", "sda", "sdb")
    assert links() == {"db": "vda", "db-part1": "vda1", "logs": "sda", "cache": "sdb"}
    assert [tagged(guest, name) for name in ("db", "logs", "cache")] == [["vda"], ["sda"], ["sdb"]]

    tag(guest, db)
    process(guest, "vda", "vda1", "sda", "sdb")
    assert links() == {"db": "vda", "db-part1": "vda1"}
    assert tagged(guest, "logs") == []


@pytest.mark.parametrize("attribute", ["diskseq", "serial"])
def test_a_disk_that_replaces_another_does_not_inherit_its_link(guest, sysfs, attribute):
    sysfs.virtio_disk(6, "vda", 'a"b|*', diskseq=1 if attribute == "diskseq" else "")
    tag(guest, disk("pci", "db", serial='a"b|*'))
    process(guest, "vda")
    assert links() == {"db": "vda"}
    sysfs.write(f"{PCI}/0000:00:06.0/virtio6/block/vda", {attribute: 2})
    process(guest, "vda")
    assert links() == {}


def test_nor_does_it_on_an_old_kernel_where_nothing_tells_the_two_apart(guest, sysfs):
    def plug():
        sysfs.virtio_disk(6, "vda", diskseq="")
        sysfs.partition("vda", 1)

    plug()
    tag(guest, disk("pci", "db", address="0000:00:06.0"))
    process(guest, "vda", "vda1")
    runs_programs = int(guest.run("udevadm --version").split()[0]) < 256  # in `udevadm test`
    assert links() == ({"db": "vda", "db-part1": "vda1"} if runs_programs else {})
    process(guest, "vda1", "vda", action="remove")
    shutil.rmtree(sysfs.root / f"devices/{PCI}")
    plug()
    process(guest, "vda", "vda1")
    assert links() == {} and tagged(guest, "db") == []


def test_of_a_xen_disks_two_faces_the_paravirtual_one_gets_the_link(guest, sysfs):
    sysfs.disk("vbd-51712", "xvda")
    sysfs.ide_disk(0, 0, "sda", "vol")
    tag(guest, disk("ide", "db", serial="vol"), disk("xen", "db", serial="vol", address="0"))
    guest.run("touch /dev/xvda /dev/sda")  # udev weighs only the claims of nodes that exist
    process(guest, "xvda", "sda")
    assert links() == {"db": "xvda"}
    assert sorted(tagged(guest, "db")) == ["sda", "xvda"]


def test_any_tag_text_stays_a_name(guest, sysfs):
    sysfs.virtio_disk(6, "vda", VOLUME)
    tag(guest, disk("pci", "", serial=VOLUME, tags=AWKWARD_TAGS))
    process(guest, "vda")
    names = {tag_devices.udev_name(text) for text in AWKWARD_TAGS}
    found = properties(guest, "/sys/class/block/vda")
    assert links() == dict.fromkeys(names, "vda") and len(names) == len(AWKWARD_TAGS)
    assert set(found["TAGS"].strip(":").split(":")) == names
    assert set(found["OVN_METADATA_TAGS"].split()) == names
    assert "RUN+=" not in (RULES / tag_devices.RULES_NAME).read_text()


def test_more_tags_than_a_property_holds_are_all_set_and_all_dropped(guest, udevd):
    tags = [f"{index:02}" * 30 for index in range(20)]
    tag(guest, nic("pci", "", mac=FRONT, tags=tags))
    found = properties(guest, "/sys/class/net/eth0")
    assert found["OVN_METADATA_TAGS"].split() == tags[:8]
    assert found[f"OVN_METADATA_TAG_{tags[-1]}"] == "1"
    assert tagged(guest, tags[-1]) == ["eth0"]
    tag(guest)
    assert tagged(guest, tags[-1]) == []


def test_the_hotplug_rule_starts_the_service_for_hardware_alone(guest, sysfs):
    shutil.copy(ETC / "90-ovn-metadata-hotplug.rules", RULES)
    sysfs.virtio_disk(6, "vda")
    sysfs.partition("vda", 1)
    sysfs.disk("virtual", "dm-0")

    def starts(action, name):  # `udevadm test` names the programs of RUN, and runs none
        done = guest.attempt(["udevadm", "test", f"--action={action}", f"/sys/class/block/{name}"])
        return "restart ovn-metadata-tag-devices.service" in done.stdout

    assert starts("add", "vda") and starts("remove", "vda")
    assert not any([starts("change", "vda"), starts("add", "vda1"), starts("add", "dm-0")])


def test_the_cloud_config_installs_the_tool_which_finds_the_config_drive(guest, udevd, need):
    need("systemd-analyze")
    printed = guest.run([sys.executable, tag_devices.__file__, "--print-cloud-config"])
    guest.run("mount -t tmpfs tmpfs /usr/local/bin")
    on_drive = Path("/dev/disk/by-label/config-2", tag_devices.DOCUMENT)
    on_drive.parent.mkdir(parents=True)
    on_drive.write_text(json.dumps({"devices": [nic("pci", "front", mac=FRONT)]}))

    guest.run("\n".join(yaml.safe_load(printed)["bootcmd"]))  # this network leads nowhere
    wait(lambda: tagged(guest, "front") == ["eth0"], "the tag")
    assert (
        guest.attempt(
            ["systemd-analyze", "verify", ETC / "ovn-metadata-tag-devices.service"]
        ).returncode
        == 0
    )
