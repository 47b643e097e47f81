"""The PCI bus numbers that a guest sees. In domain XML, `bus` is only a controller's index."""

from __future__ import annotations

import re
from typing import Any
from xml.etree.ElementTree import Element

MAX_BUS = 255

X86 = ("x86_64", "i686", "")


def number(text: str, *, is_octal: bool = True) -> int:
    """Read a number as libvirt reads those of a PCI address: 0x is hex, and 0 is octal."""
    if not re.fullmatch(r"0[xX][0-9a-fA-F]{1,8}|[0-9]{1,10}", text := text.strip() or "0"):
        raise ValueError(f"{text[:60]!r} is not a number")
    is_octal = is_octal and bool(re.fullmatch("0[0-7]+", text))
    return int(text, 16 if "x" in text.lower() else 8 if is_octal else 10)


def renumber(root: Element, devices: list[dict[str, Any]]) -> dict[str, str]:
    """Give each of `devices` the guest's address or none. Return the new addresses by the old."""
    buses, renumbered = _guest_buses(root), {}
    for device in devices:
        if device.get("bus") == "pci" and (old := device.get("address")):
            domain, index, place = old.split(":")
            bus = buses.get(int(index, 16)) if domain == "0000" else None
            renumbered[old] = "" if bus is None else f"{domain}:{bus:02x}:{place}"
            device["address"] = renumbered[old] or None
    return renumbered


def _guest_buses(root: Element) -> dict[int, int]:
    """Return the guest's bus number by controller index, for those where it is sure.

    Firmware numbers the bridges depth first, each bus in the order of slot and function.
    """
    arch = next((each.get("arch", "") for each in root.iterfind("os/type")), "")
    if arch.startswith("s390"):  # each function is in a PCI domain of its own
        return {}
    controllers = root.findall("devices/controller[@type='pci']")
    bridges: dict[int, list[tuple[int, int, int]]] = {}  # slot, function and index, by parent
    expanders: dict[int, int] = {}  # the bus of each, by index
    for controller in controllers:
        index, address = number(controller.get("index", "")), controller.find("address")
        model = controller.get("model", "")
        if model.endswith("-root"):
            continue
        if address is None or not index:  # libvirt has yet to place it
            return {0: 0}
        if not model.endswith("-expander-bus"):
            bus, slot, function = (number(address.get(k, "")) for k in ["bus", "slot", "function"])
            bridges.setdefault(bus, []).append((slot, function, index))
        elif model == "pcie-expander-bus":
            for target in controller.iterfind("target[@busNr]"):
                expanders[index] = int(target.get("busNr", ""))
    indexes = sorted({0, *(number(each.get("index", "")) for each in controllers)})
    used = {number(each.get("bus", "")) for each in root.iterfind("devices/*/address[@type='pci']")}
    has_others = any(
        re.search("bridge|-port|pxb|ioh3420|3130", each.get("value", ""))
        for each in root.iterfind("{*}commandline/{*}arg")
    )
    # libvirt adds a bridge for each index that is left out, and we cannot know where.
    if arch not in X86 or has_others or indexes[-1] >= len(indexes) or not used <= set(indexes):
        return {0: 0}
    buses: dict[int, int] = {}
    for top, first in {0: 0, **expanders}.items():
        pending, bus = [top], first
        while pending and bus <= MAX_BUS:
            index = pending.pop()
            buses[index], bus = bus, bus + 1
            pending += [each[2] for each in sorted(bridges.pop(index, []), reverse=True)]
    return buses
