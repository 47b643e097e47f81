"""The three examples of OpenStack's specification "Virtual guest device role tagging"."""

MAC = "01:22:22:42:22:21"


def nic(bus, tag, **fields):
    return {"type": "nic", "bus": bus, "mac": MAC, "tags": [tag], **fields}


def disk(bus, tag, **fields):
    return {"type": "disk", "bus": bus, "tags": [tag], **fields}


KVM = [
    nic("pci", "nfvfunc1", address="0000:00:02.0"),
    nic("pci", "nfvfunc2", address="0000:00:03.0"),
    disk("scsi", "oracledb", address="1:0:2:0", serial="disk-vol-2352423"),
    disk("pci", "squidcache", address="0000:00:07.0", serial="disk-vol-24235252"),
]
XEN = [
    nic("xen", "nfvfunc1", address="0"),
    nic("xen", "nfvfunc2", address="1"),
    disk("ide", "oracledb", address="0:0", serial="disk-vol-123456"),
    disk("xen", "oracledb", address="0", serial="disk-vol-123456", path="/dev/xvda"),
    disk("ide", "squidcache", address="0:1", serial="disk-vol-789321"),
    disk("xen", "squidcache", address="1", serial="disk-vol-789321", path="/dev/xvdb"),
]
LXC = [
    nic("none", "nfvfunc1", devname="eth0"),
    nic("none", "nfvfunc2", devname="eth1"),
    disk("none", "oracledb", serial="disk-vol-2352423", path="/dev/sda"),
    disk("none", "squidcache", serial="disk-vol-24235252", path="/dev/sdb"),
]
