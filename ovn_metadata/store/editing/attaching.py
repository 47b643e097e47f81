"""Adds a device to an instance file, or takes one out."""

from __future__ import annotations

from typing import Any

from ovn_metadata.errors import InputError
from ovn_metadata.store.editing import edit
from ovn_metadata.store.editing.edit import Edit
from ovn_metadata.store.format import devices, kinds
from ovn_metadata.store.format.document import quote
from ovn_metadata.store.instance import Disk, Instance, Nic, fold_uuid


def _of_type(instance: Instance, type: str) -> tuple[Nic | Disk, ...]:
    return instance.nics if type == "nic" else instance.disks


def _spelt(device: Nic | Disk, fields: dict[str, Any]) -> dict[str, Any]:
    """Return `fields` in the canonical spelling that `device` has for them."""
    canonical = {
        key: getattr(device, key)
        for key in ["mac", "port", "bus", "address", "vlan", "mtu"]
        if key in fields
    }
    if device.address:
        canonical["bus"] = device.bus
    return {key: value for key, value in {**fields, **canonical}.items() if value != ""}


def _is_same(old: Nic | Disk, new: Nic | Disk) -> bool:
    """Return whether something identifies these as one device, and nothing tells them apart."""
    keys = ["mac", "port", "devname"] if isinstance(old, Nic) else ["serial", "path"]
    pairs = [(getattr(old, key), getattr(new, key)) for key in [*keys, "address"]]
    known = [one == other for one, other in pairs if one and other]
    return bool(known) and all(known) and (old.bus == new.bus or "none" in (old.bus, new.bus))


def attach(change: Edit, type: str, fields: dict[str, Any]) -> int:
    """Add a device, or add to one that is there. Return its index among those of its type."""
    new = edit.device_from(type, fields)
    if isinstance(new, Disk) and not (new.serial or new.address or new.path):
        raise InputError("a guest could not find this disk; give --serial, --address or --path")
    fields, key = _spelt(new, fields), f"{type}s"
    present = _of_type(change.before, type)
    same = [index for index, old in enumerate(present) if _is_same(old, new)]
    if len(same) > 1:
        raise InputError(_ambiguous([present[index] for index in same]))
    index = same[0] if same else len(present)
    _check_free(change.before, new, present[index] if same else None)
    with change.changing() as draft:
        if not same:
            draft.append((), key, fields)
            return index
        place, old = change.place_of(key, index), present[index]
        for name, value in fields.items():
            if name == "tags":
                for tag in (tag for tag in new.tags if tag not in old.tags):
                    draft.append(place, name, tag)
            elif getattr(old, name) != getattr(new, name):
                draft.set(place, name, value)
    return index


def _check_free(instance: Instance, new: Nic | Disk, replaced: Nic | Disk | None) -> None:
    """Raise InputError if another device has one of the tags, or the address."""
    others = [device for device in instance.devices if device is not replaced]
    if repeated := devices.repeated_tag([*(each for each in others if each.type == new.type), new]):
        raise InputError(f"{instance.name}: {repeated[1]}")
    for other in others:
        if devices.slot(new) and devices.slot(new) == devices.slot(other):
            raise InputError(
                f"{instance.name}: that address is taken by {devices.label(other)}; detach it first"
            )


def _ambiguous(found: list[Nic | Disk]) -> str:
    return (
        f"that matches {' and '.join(devices.label(each) for each in found[:5])}; "
        "say more, such as --address"
    )


def _matches(device: Nic | Disk, key: str, value: str) -> bool:
    if key == "tag":
        return value in device.tags
    if key == "address":
        return (
            devices.is_address(device.bus, value.lower())
            and devices.place(device.bus, value)[1] == device.address
        )
    if key == "mac":
        try:
            value = kinds.mac(value)
        except ValueError as error:
            raise InputError(f"mac: {quote(value)} {error}") from None
    return bool(getattr(device, key) == (fold_uuid(value) if key == "port" else value))


def detach(
    change: Edit, type: str, wanted: dict[str, str], *, tag_only: bool = False
) -> list[Nic | Disk]:
    """Remove the device that has all of `wanted`, or just that tag. Return what was found."""
    present, key = _of_type(change.before, type), f"{type}s"
    found = {
        index: device
        for index, device in enumerate(present)
        if all(_matches(device, name, value) for name, value in wanted.items())
    }
    if not found:
        asked = " and ".join(f"{name} {quote(value)}" for name, value in wanted.items())
        raise InputError(
            f"{change.before.name} has no {type} with {asked}; 'ovn-metadata "
            "instance show' lists its devices"
        )
    first, *others = found.values()
    if not all(devices.is_one_disk(first, other) for other in others):
        raise InputError(_ambiguous([first, *others]))
    with change.changing() as draft:
        for index in reversed(found):
            place = change.place_of(key, index)
            if tag_only:
                _untag(change, place, found[index].tags, wanted["tag"])
            else:
                draft.remove(place)
    return [first, *others]


def _untag(change: Edit, place: tuple[str | int, ...], tags: tuple[str, ...], tag: str) -> None:
    typed = change.draft.at(place)["tags"]
    if len(tags) == 1:
        change.draft.remove((*place, "tags"))
    elif typed.count(tag) == 1:
        change.draft.remove((*place, "tags", typed.index(tag)))
    else:
        change.draft.set(place, "tags", [each for each in tags if each != tag])
