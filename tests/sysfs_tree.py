"""Builds sysfs trees laid out as Linux lays out a guest's NICs and disks."""

import itertools
import os

PCI = "pci0000:00"


class Sysfs:
    def __init__(self, root):
        self.root = root
        self._numbers = itertools.count(1)
        for name in ["devices", "class/net", "class/block", "bus", "dev/block"]:
            (root / name).mkdir(parents=True, exist_ok=True)

    def write(self, path, attributes):
        for name, value in attributes.items():
            file = self.root / "devices" / path / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())

    def _link(self, link, target):
        link.unlink(missing_ok=True)
        link.symlink_to(os.path.relpath(target, link.parent))

    def _add(self, kind, path, attributes):
        self.write(path, attributes)
        directory = self.root / "devices" / path
        self._link(self.root / "class" / kind / directory.name, directory)
        self._link(directory / "subsystem", self.root / "class" / kind)
        return directory

    def nic(self, parent, name, mac, **attributes):
        self._add(
            "net",
            f"{parent}/net/{name}",
            {"address": mac, "ifindex": next(self._numbers), "addr_assign_type": 0, **attributes},
        )

    def _block(self, path, kind, attributes):
        minor = next(self._numbers)
        uevent = f"MAJOR=240\nMINOR={minor}\nDEVNAME={os.path.basename(path)}\nDEVTYPE={kind}"
        directory = self._add(
            "block", path, {"dev": f"240:{minor}", "uevent": uevent, **attributes}
        )
        self._link(self.root / f"dev/block/240:{minor}", directory)
        return directory

    def disk(self, parent, name, page80=None, **attributes):
        directory = self._block(f"{parent}/block/{name}", "disk", {"diskseq": name, **attributes})
        self._link(directory / "device", directory.parent.parent)
        if page80:
            self.write(parent, {"vpd_pg80": bytes([0, 0x80, 0, len(page80)]) + page80.encode()})

    def partition(self, disk, number):
        parent = (self.root / "class/block" / disk).resolve().relative_to(self.root / "devices")
        self._block(f"{parent}/{disk}{number}", "partition", {"partition": number})

    def virtio_nic(self, slot, name, mac, **attributes):
        self.nic(f"{PCI}/0000:00:{slot:02x}.0/virtio{slot}", name, mac, **attributes)

    def virtio_disk(self, slot, name, serial="", **attributes):
        self.disk(
            f"{PCI}/0000:00:{slot:02x}.0/virtio{slot}",
            name,
            serial=serial[:20].encode(),
            **attributes,
        )

    def scsi_disk(self, host, target, name, serial="", unit=0):
        self.disk(
            f"{PCI}/0000:00:1{host}.0/virtio9/host{host}/target{host}:0:{target}"
            f"/{host}:0:{target}:{unit}",
            name,
            serial[:36],
        )

    def ide_disk(self, channel, unit, name, serial="", first_ata=1):
        ata, host = f"ata{first_ata + channel}", first_ata + channel
        self.write(f"{PCI}/0000:00:01.1/{ata}/ata_port/{ata}", {"port_no": channel + 1})
        self.disk(
            f"{PCI}/0000:00:01.1/{ata}/host{host}/target{host}:0:{unit}/{host}:0:{unit}:0",
            name,
            serial[:20].ljust(20),
        )

    def usb_disk(self, port, name, serial):
        device = f"{PCI}/0000:00:01.2/usb2/2-{port}"
        self.write(device, {"serial": serial})
        self.disk(f"{device}/2-{port}:1.0/host7/target7:0:0/7:0:0:0", name)
