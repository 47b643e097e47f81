"""Brings an instance file in line with a libvirt domain, and keeps what the operator added."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path

from ovn_metadata.errors import InputError
from ovn_metadata.libvirt.domain import Domain, without_empty_values
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory import search
from ovn_metadata.store.editing import creating, rendering
from ovn_metadata.store.editing.draft import Place
from ovn_metadata.store.editing.edit import DEVICES, Device, Edit, Keys, read_as
from ovn_metadata.store.format import devices
from ovn_metadata.store.instance import Instance, Nic

_HARDWARE = {"mac", "serial", "bus", "address"}

# Ways to recognise a device from one import to the next, the surest first. An address alone is
# not enough where both have a serial or a MAC: a tag must not pass to a device's successor.
_LIKENESSES: list[Callable[[Device, Device], object]] = [
    lambda old, new: _identity(old) == _identity(new) and _location(old) == _location(new),
    lambda old, new: _identity(old) == _identity(new) != "" and old.bus == new.bus,
    lambda old, new: _identity(old) == _identity(new) != "",
    lambda old, new: isinstance(old, Nic) and isinstance(new, Nic) and old.port == new.port != "",
    lambda old, new: (
        old.address and not (_identity(old) and _identity(new)) and _location(old) == _location(new)
    ),
    lambda old, new: isinstance(old, Nic) and not old.mac,  # the file means the domain's one NIC
]


def _identity(device: Device) -> str:
    return device.mac if isinstance(device, Nic) else device.serial


def _location(device: Device) -> tuple[str, str]:
    return device.bus, device.address


def plan(directory: Path, domain: Domain) -> tuple[Edit, list[str]]:
    """Return the edit that imports `domain`, not yet saved, and warnings of what it disables."""
    candidates = search.mentioning(directory, domain.id)
    if not candidates.claimants(("id", domain.id)):
        for problem in candidates.problems():
            raise InputError(f"{problem}; fix this first, as it may be the domain's file")
        macs = {nic["mac"] for nic in domain.nics if not nic.get("port")}
        for each in search.mentioning(directory, *macs).instances():
            is_by_mac = not (is_uuid(each.id) or each.domain or each.domain_uuid)
            if is_by_mac and macs & {nic.mac for nic in each.nics if not nic.port}:
                raise InputError(
                    f"{each.file} has a MAC of this domain, and a second file would get both "
                    f"refused; add 'domain_uuid: {domain.id}' to it, or remove it"
                )
        keys: Keys = {"id": domain.id, "domain_uuid": domain.id, "name": domain.name}
        for key in ["nics", "disks"]:
            keys[key] = list(map(without_empty_values, getattr(domain, key)))
        return creating.create(directory, domain.name, domain.id, keys), []
    change = Edit(candidates.find(domain.id).file)
    if domain.name and not change.data.get("name"):
        change.set((), "name", domain.name)
    return change, [warning for type in DEVICES for warning in _merge(change, type, domain)]


def _as_guest_sees(instance: Instance, device: Device, domain: Domain) -> Device:
    """Return `device` at its true address: earlier imports took a controller's index as bus."""
    imported = {each.address for each in instance.devices if each.bus == "pci" and each.address}
    if imported == set(domain.renumbered) != set(domain.renumbered.values()):
        address = domain.renumbered.get(device.address, device.address)
        return dataclasses.replace(device, address=address)
    return device


def _merge(change: Edit, type: str, domain: Domain) -> Iterator[str]:
    """Bring the file's NICs or disks in line with the domain's, and yield warnings."""
    old, found = change.places(type), getattr(domain, f"{type}s")
    new = [read_as(DEVICES[type], without_empty_values(fields), type) for fields in found]
    gone = {place: _as_guest_sees(change.before, old[place], domain) for place in old}
    added = dict(enumerate(new))
    for is_alike in _LIKENESSES:
        for index, device in list(added.items()):
            if place := next((at for at in gone if is_alike(gone[at], device)), None):
                _update(change, place, old[place], found[index])
                del gone[place], added[index]
    for place in reversed(gone):
        if not (domain.is_xen and any(devices.is_one_disk(old[place], each) for each in new)):
            # Left in force, its tags would name nothing, and its port might be another's by now.
            is_typed = bool(change.at(place).keys() - _HARDWARE)
            _remove(change, place, as_comment=is_typed)
            if is_typed:
                cause = f"{devices.label(old[place])} is no longer in the domain"
                yield f"{cause}; its keys are now a comment in {change.path}"
    for index in added:
        change.append((), f"{type}s", without_empty_values(found[index]))


def _remove(change: Edit, place: Place, *, as_comment: bool) -> None:
    key = next(step for step in reversed(place) if isinstance(step, str))
    note = f"not in the domain: {key}: {rendering.flow(change.at(place))}"
    with change.keeping_comments(note if as_comment else ""):
        change.remove(place)


def _update(change: Edit, place: Place, old: object, fields: Keys) -> None:
    """Set one device's keys that differ. None removes a key, and "" leaves it as typed."""
    if "bus" in fields and fields["bus"] != getattr(old, "bus", None):
        fields = {**fields, "address": fields.get("address")}  # the old one was on the old bus
    for key, value in fields.items():
        typed, current = change.at(place).get(key), getattr(old, key)
        if isinstance(value, dict) and isinstance(typed, dict):
            _update(change, (*place, key), current, value)
        elif isinstance(value, dict):
            change.set(place, key, without_empty_values(value))
        elif value is None and typed is not None and current not in (None, "", "none", 1):
            _remove(change, (*place, key), as_comment=key in ("port", "macvtap"))
        elif value not in (None, "", current):
            change.set(place, key, value)
