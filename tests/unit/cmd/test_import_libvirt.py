import os
import re

import pytest

from ovn_metadata.libvirt import domain
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Disk, Macvtap, Nic
from tests.unit.store.samples import DOMAIN, ID, PORT, WEB1

MAC = "<mac address='02:00:00:00:00:01'/>"


@pytest.fixture
def run(tool, tmp_path):
    def import_xml(xml, *flags, codec="utf-8"):
        (tmp_path / "domain.xml").write_bytes(xml.encode(codec))
        return tool("instance import-libvirt", tmp_path / "domain.xml", *flags)

    return import_xml


def only(folder):
    (path,) = folder.iterdir()
    return instance_file.read(str(path))


def with_devices(xml, type="kvm"):
    return f"<domain type='{type}'><uuid>{ID}</uuid><devices>{xml}</devices></domain>"


@pytest.mark.parametrize(
    ("head", "codec"),
    [
        ("", "utf-8"),
        ('\n<?xml version="1.0" encoding="UTF-8"?>\r\n', "utf-16"),
        ('<?xml version="1.0" encoding="ISO-8859-1"?><!-- é -->', "latin-1"),
    ],
)
def test_a_domain_becomes_an_instance_file(run, folder, head, codec):
    folder.chmod(0o750)
    assert run(head + DOMAIN, codec=codec) == (0, f"web1: created {folder}/web1.yaml\n", "")
    instance = only(folder)
    assert (instance.id, instance.name) == (ID, "web1")
    assert instance.devices == (
        Nic("fa:16:3e:00:00:01", PORT, bus="pci", address="0000:00:05.0"),
        Nic(
            "fa:16:3e:00:00:02",
            macvtap=Macvtap("eth0", "bridge", 2),
            bus="pci",
            address="0000:00:06.0",
        ),
        Disk(bus="pci", address="0000:00:0a.0"),
        Disk("vol-1", bus="scsi", address="1:0:2:0"),
    )
    assert os.stat(instance.file).st_mode & 0o777 == 0o640
    assert run(DOMAIN, "--format", "json").json["result"] == "unchanged"


@pytest.mark.parametrize(
    ("type", "xml", "device"),
    [
        (
            "kvm",
            "<disk><target dev='hdd' bus='ide'/><address type='drive' bus='1' unit='1'/></disk>",
            Disk(bus="ide", address="1:1"),
        ),
        (
            "kvm",
            "<disk><target bus='usb'/><address type='usb' bus='0' port='2'/></disk>",
            Disk(bus="usb", address="0:2"),
        ),
        (
            "kvm",
            "<disk><target bus='usb'/><address type='usb' port='1.2'/></disk>",
            Disk(bus="usb"),
        ),
        (
            "kvm",
            "<disk><target bus='sata'/><serial>0123</serial><address type='drive'/></disk>",
            Disk("0123"),
        ),
        ("kvm", "<disk><target bus='virtio'/><address type='ccw' devno='0x1'/></disk>", Disk()),
        ("xen", "<disk><target dev='xvdb' bus='xen'/></disk>", Disk("", "/dev/xvdb", "xen", "1")),
        ("xen", f"<interface>{MAC}</interface>", Nic("02:00:00:00:00:01", bus="xen", address="0")),
        (
            "lxc",
            f"<interface>{MAC}<guest dev='eth1'/><mtu size='1400'/></interface>",
            Nic("02:00:00:00:00:01", devname="eth1", mtu=1400),
        ),
        (
            "kvm",
            f"<interface type='hostdev'>{MAC}<vlan><tag id='42'/></vlan><source><address "
            "type='pci' bus='0x81' slot='0x10'/></source>"
            "<address type='pci' slot='10'/></interface>",
            Nic("02:00:00:00:00:01", vlan=42, bus="pci", address="0000:00:0a.0"),
        ),
        (
            "kvm",
            f"<interface type='direct'>{MAC}<source dev='e0'/></interface>",
            Nic("02:00:00:00:00:01", macvtap=Macvtap("e0", "vepa")),
        ),
        (
            "kvm",
            f"<interface type='network'>{MAC}<actual type='direct'><source dev='e0' "
            "mode='passthrough'/></actual></interface>",
            Nic("02:00:00:00:00:01", macvtap=Macvtap("e0", "passthru")),
        ),
    ],
)
def test_each_kind_of_device_is_understood(run, folder, type, xml, device):
    run(with_devices(xml, type))
    assert only(folder).devices == (device,)
    assert "unchanged" in run(with_devices(xml, type)).out


def test_a_second_import_changes_the_hardware_and_nothing_else(run, folder):
    (folder / "shop.yml").write_text(WEB1)
    moved = DOMAIN.replace("'0x05'", "'0x09'").replace("'eth0'", "'eth1'")
    assert run(moved.replace("target='2'", "target='3'").replace(" queues='2'", "")).status == 0
    assert (folder / "shop.yml").read_text() == (
        WEB1.replace("00:05.0", "00:09.0")
        .replace("1:0:2:0", "1:0:3:0")
        .replace(
            "eth0, mode: bridge, queues: 2}\n",
            'eth1, mode: bridge}\n    bus: pci\n    address: "0000:00:06.0"\n',
        )
        .replace("# fast\n", '# fast\n  - {bus: pci, address: "0000:00:0a.0"}\n')
    )


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_what_was_typed_for_an_absent_device_stays_as_a_comment(run, folder, name):
    nic = '{"mac": "52:54:00:00:00:01", "addresses": "10.0.0.11/24", "tags": ["up\\nlink"]}'
    (folder / name).write_text(f'{{"id": "{ID}",\n "nics": [{nic}]}}')
    assert "now a comment" in run(with_devices(f"<interface>{MAC}</interface>")).err
    assert only(folder).nics == (Nic("02:00:00:00:00:01"),)
    (comment,) = re.findall("(?:#|//) .*", (folder / name).read_text())
    assert "10.0.0.11/24" in comment and "link" in comment


def test_a_tag_does_not_pass_to_another_disk_in_the_same_place(run, folder):
    (folder / "shop.yml").write_text(WEB1)
    run(DOMAIN.replace("vol-1", "vol-2"))
    assert re.search("# .*oracledb", text := (folder / "shop.yml").read_text()) and "# fast" in text
    assert [(disk.serial, disk.tags) for disk in only(folder).disks] == [("", ()), ("vol-2", ())]


def test_a_port_that_libvirt_does_not_know_is_kept(run, folder):
    (folder / "shop.yml").write_text(WEB1)
    run(re.sub("<virtualport.*", "", DOMAIN))
    assert only(folder).nics[0].port == PORT


def test_a_nic_that_became_a_macvtap_gives_up_its_port(run, folder):
    run(DOMAIN)
    run(DOMAIN.replace("type='bridge'", "type='direct'").replace("bridge='br-int'", "dev='e0'"))
    assert (only(folder).nics[0].port, only(folder).nics[0].macvtap) == ("", Macvtap("e0", "vepa"))


@pytest.mark.parametrize("missing", ["<smbios mode='sysinfo'/>", "OpenStack Nova"])
def test_a_domain_whose_guest_would_not_ask_is_pointed_out(run, missing):
    result = run(DOMAIN.replace(missing, ""))
    assert result.status == 0
    assert "<entry name='product'>OpenStack Nova</entry>" in result.err


def test_the_advised_xml_is_enough():
    sysinfo, smbios = domain.SMBIOS_ADVICE.partition("again:")[2].split("and within <os>:")
    xml = f"<domain><uuid>{ID}</uuid>{sysinfo}<os>{smbios}</os></domain>"
    assert domain.parse(xml.encode(), "").asks_for_metadata


def test_a_name_is_safe_as_a_file_name_and_takes_no_other_file(run, folder):
    (folder / "etc-x.yaml").write_text("id: other")
    run(DOMAIN.replace("web1<", "../etc/x<"))
    assert sorted(os.listdir(folder)) == [f"etc-x-{ID}.yaml", "etc-x.yaml"]


@pytest.mark.parametrize(
    ("xml", "present", "cause"),
    [
        ("", "", "is empty"),
        ("\n<domain>\n<a></domain>", "", "domain.xml:3: not valid XML"),
        ("<network/>", "", "not a libvirt <domain>"),
        ("<domain/>", "", "no valid <uuid>"),
        ('<!DOCTYPE d [<!ENTITY a "b">]><domain>&a;</domain>', "", "declares XML entities"),
        (DOMAIN.replace("0x05", "five"), "", "slot='five'> is not a number"),
        (DOMAIN, WEB1 + "nmae: x", "fix this first"),
        (DOMAIN, WEB1.replace(ID, ID.replace("beef", "dead")), "cannot take the macvtap MAC"),
        (DOMAIN, "id: mine\nnics: {mac: FA-16-3E-00-00-02}", "would get both refused"),
    ],
    ids=lambda value: value[-20:],
)
def test_what_cannot_be_imported_writes_nothing(run, folder, xml, present, cause):
    (folder / "a.yaml").write_text(present)
    result = run(xml)
    assert cause in result.err
    assert (result.status, os.listdir(folder)) == (2, ["a.yaml"])
    assert (folder / "a.yaml").read_text() == present


def test_a_dry_run_prints_the_file(run, folder):
    folder.rmdir()
    printed = run(DOMAIN, "--dry-run").out
    assert not folder.exists()
    run(DOMAIN)
    assert (folder / "web1.yaml").read_text() == printed
