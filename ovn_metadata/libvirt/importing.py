"""Brings an instance file in line with a libvirt domain, and keeps what the operator added."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ovn_metadata.errors import InputError
from ovn_metadata.libvirt.domain import Domain, without_empty_values
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory import search
from ovn_metadata.store.editing import creating, edit, rendering
from ovn_metadata.store.editing.draft import Path as DraftPath
from ovn_metadata.store.editing.edit import Edit
from ovn_metadata.store.format import devices
from ovn_metadata.store.instance import Disk, Instance, Nic

Device = Nic | Disk

_HARDWARE = {"mac", "serial", "bus", "address"}

# Ways to recognise a device from one import to the next, the surest first. An address alone is
# not enough where both have a serial or a MAC: a tag must not pass to a device's successor.
_LIKENESSES: list[Callable[[Device, Device], object]] = [
    lambda old, new: (
        _identity(old) == _identity(new)
        and devices.slot(old) == devices.slot(new)
        and old.bus == new.bus
    ),
    lambda old, new: _identity(old) == _identity(new) != "" and old.bus == new.bus,
    lambda old, new: _identity(old) == _identity(new) != "",
    lambda old, new: isinstance(old, Nic) and isinstance(new, Nic) and old.port == new.port != "",
    lambda old, new: (
        not (_identity(old) and _identity(new))
        and devices.slot(old)
        and devices.slot(old) == devices.slot(new)
    ),
    lambda old, new: isinstance(old, Nic) and not old.mac,  # the file means the domain's one NIC
]


def _identity(device: Device) -> str:
    return device.mac if isinstance(device, Nic) else device.serial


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
        keys = {
            "id": domain.id,
            "domain_uuid": domain.id,
            "name": domain.name,
            "nics": list(map(without_empty_values, domain.nics)),
            "disks": list(map(without_empty_values, domain.disks)),
        }
        return creating.create(directory, domain.name, domain.id, keys), []
    change = Edit(candidates.find(domain.id).file)
    with change.changing() as draft:
        if domain.name and not draft.data.get("name"):
            draft.set((), "name", domain.name)
        return change, [
            *_merge(change, "nic", change.before.nics, domain.nics, domain),
            *_merge(change, "disk", change.before.disks, domain.disks, domain),
        ]


def _pairs(old: Sequence[Device], new: Sequence[Device]) -> dict[int, int]:
    """Return the index in `old` of each device in `new` that was there before."""
    pairs: dict[int, int] = {}
    free = list(range(len(old)))
    for is_alike in _LIKENESSES:
        for index, device in enumerate(new):
            match = next((each for each in free if is_alike(old[each], device)), None)
            if index not in pairs and match is not None:
                pairs[index] = match
                free.remove(match)
    return pairs


def _as_guest_sees(instance: Instance, device: Device, domain: Domain) -> Device:
    """Return `device` at its true address: earlier imports took a controller's index as bus."""
    imported = {each.address for each in instance.devices if each.bus == "pci" and each.address}
    if imported == set(domain.renumbered) != set(domain.renumbered.values()):
        return dataclasses.replace(
            device, address=domain.renumbered.get(device.address, device.address)
        )
    return device


def _merge(
    change: Edit, type: str, old: Sequence[Device], found: list[dict[str, Any]], domain: Domain
) -> list[str]:
    """Bring the file's NICs or disks in line with `found`, and return warnings."""
    key, warnings = f"{type}s", []
    new = [edit.device_from(type, without_empty_values(fields)) for fields in found]
    pairs = _pairs([_as_guest_sees(change.before, each, domain) for each in old], new)
    for index, old_index in pairs.items():
        _update(change, change.place_of(key, old_index), old[old_index], found[index])
    for index in reversed(range(len(old))):
        gone = old[index]
        is_twin = domain.is_xen and any(devices.is_one_disk(gone, each) for each in new)
        if index not in pairs.values() and not is_twin:
            place = change.place_of(key, index)
            # Left in force, its tags would name nothing, and its port might be another's by now.
            is_typed = bool(change.draft.at(place).keys() - _HARDWARE)
            _remove(change, place, as_comment=is_typed)
            if is_typed:
                warnings.append(
                    f"{devices.label(gone)} is no longer in the domain; "
                    f"its keys are now a comment in {change.path}"
                )
    for index, fields in enumerate(found):
        if index not in pairs:
            change.draft.append((), key, without_empty_values(fields))
    return warnings


def _remove(change: Edit, place: DraftPath, *, as_comment: bool) -> None:
    key = next(step for step in reversed(place) if isinstance(step, str))
    note = f"not in the domain: {key}: {rendering.flow(change.draft.at(place))}"
    with change.draft.keeping_comments(note if as_comment else ""):
        change.draft.remove(place)


def _update(change: Edit, place: DraftPath, old: object, fields: dict[str, Any]) -> None:
    """Set one device's keys that differ. None removes a key, and "" leaves it as typed."""
    if "bus" in fields and fields["bus"] != getattr(old, "bus", None):
        fields = {**fields, "address": fields.get("address")}  # the old one was on the old bus
    for key, value in fields.items():
        typed, current = change.draft.at(place).get(key), getattr(old, key)
        if isinstance(value, dict) and isinstance(typed, dict):
            _update(change, (*place, key), current, value)
        elif isinstance(value, dict):
            change.draft.set(place, key, without_empty_values(value))
        elif value is None and typed is not None and current not in (None, "", "none", 1):
            _remove(change, (*place, key), as_comment=key in ("port", "macvtap"))
        elif value not in (None, "", current):
            change.draft.set(place, key, value)
