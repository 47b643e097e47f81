"""Device role tags: bus addresses, which devices may share a tag, and what a guest is told."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from ovn_metadata.store.format.document import quote
from ovn_metadata.store.instance import Disk, Nic

_HEX = "[0-9a-f]{1,16}"
_ADDRESSES = {  # by bus: the pattern, and an example
    "pci": (r"(?:([0-9a-f]{1,4}):)?([0-9a-f]{1,2}):([0-9a-f]{1,2})\.([0-9a-f])", "0000:00:05.0"),
    "usb": (f"{_HEX}:{_HEX}", "0:1"),
    "scsi": (f"{_HEX}:{_HEX}:{_HEX}:{_HEX}", "1:0:2:0"),
    "ide": ("[01]:[01]", "0:1"),
    "xen": ("[0-9]{1,10}", "0"),
}
BUSES = (*_ADDRESSES, "none")


def place(bus: str, address: str) -> tuple[str, str]:
    """Return a bus and an address on it in canonical form, or raise ValueError."""
    address = address.lower()
    if address in ("", "none"):
        return bus or "none", ""
    if not bus:  # only these two can be told by their shape
        bus = next((each for each in ["pci", "scsi"] if is_address(each, address)), "none")
    if bus == "none":
        raise ValueError(
            f"address: {quote(address)} needs a bus, one of {', '.join(_ADDRESSES)}; "
            "a NIC's IP addresses go under 'addresses'"
        )
    pattern, example = _ADDRESSES[bus]
    if not (found := re.fullmatch(pattern, address)):
        raise ValueError(f"address: {quote(address)} is not an address on {bus}, such as {example}")
    if bus == "pci":
        address = "{:0>4}:{:0>2}:{:0>2}.{}".format(*found.groups(""))
    return bus, address


def is_address(bus: str, address: str) -> bool:
    return bus in _ADDRESSES and bool(re.fullmatch(_ADDRESSES[bus][0], address))


def label(device: Nic | Disk) -> str:
    """Return words by which an operator knows a device."""
    name = device.mac if isinstance(device, Nic) else device.serial or device.path
    where = f"at {device.bus} {device.address}" if device.address else ""
    return " ".join(filter(None, [device.type, name, where]))


def slot(device: Nic | Disk) -> tuple[str, ...]:
    """Return what no two devices of a guest can share, or () if the address is not known."""
    if not device.address:
        return ()
    return device.bus, device.address, device.type if device.bus == "xen" else ""


def repeated_tag(devices: Sequence[Nic | Disk]) -> tuple[int, str] | None:
    """Return the index of the first of `devices` whose tag another has, and a message."""
    holders: dict[str, list[Nic | Disk]] = {}
    for index, device in enumerate(devices):
        for tag in device.tags:
            for other in holders.setdefault(tag, []):
                if not is_one_disk(device, other):
                    return index, (
                        f"tag {quote(tag)} is already on {label(other)}; a tag is "
                        f"unique among an instance's {device.type}s"
                    )
            holders[tag].append(device)
    return None


def is_one_disk(one: Nic | Disk, other: Nic | Disk) -> bool:
    """Return whether these are one disk on two buses, as Xen offers it."""
    return (
        isinstance(one, Disk)
        and isinstance(other, Disk)
        and one.bus != other.bus
        and one.serial == other.serial != ""
    )


def entry(device: Nic | Disk, version: str = "latest") -> dict[str, Any]:
    """Return a device as a version of meta_data.json lists it."""
    fields: dict[str, Any] = {"type": device.type, "bus": device.bus}
    fields["address"] = device.address or "none"
    if isinstance(device, Nic):
        fields.update(mac=device.mac, devname=device.devname)
        if version >= "2017-02-22":
            fields["vlan"] = device.vlan
        if version >= "2018-08-27":
            fields["vf_trusted"] = device.vf_trusted
    else:
        fields.update(serial=device.serial, path=device.path)
    fields["tags"] = list(device.tags)
    return {name: value for name, value in fields.items() if value not in (None, "", [])}
