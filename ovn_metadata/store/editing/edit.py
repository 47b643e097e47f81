"""A command's change to one instance file or profile: checked first, and written atomically."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from ovn_metadata.config import State
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.directory import catalog, search
from ovn_metadata.store.editing import access, draft, rendering
from ovn_metadata.store.format import devices, encoding, instance_file, kinds, merging
from ovn_metadata.store.format.document import Fault, quote
from ovn_metadata.store.instance import Disk, Instance, Nic, fold_uuid

Device = Nic | Disk
Keys = dict[str, Any]  # of a file or a device, as they are written

DEVICES = {"nic": instance_file.NIC, "disk": instance_file.DISK}

_MAPPINGS = ("meta", "public_keys", "guard", "vendor_data")
_TYPED = {  # any other value that is assigned is text
    **dict.fromkeys(["report_boot", "default_profile", "guard.refuse_forwarded"], kinds.BOOLEAN),
    **dict.fromkeys(["profiles", "hosts"], kinds.list_of(kinds.NAME, split=True)),
    "guard.hop_limit": kinds.integer(0, 255),
}


def read_as(kind: kinds.Kind, value: Any, key: str) -> Any:
    """Return what `value` would mean in an instance file, or raise InputError."""
    if re.search("[\udc80-\udcff]", json.dumps(value, ensure_ascii=False)):
        raise InputError("an argument is not UTF-8 text")
    try:
        return kind.read(draft.node_of(value), key)
    except Fault as fault:
        raise InputError(str(fault)) from None


class Edit(draft.Draft):
    """A change to an instance file or a profile. Hold `access.locked` until it is saved."""

    def __init__(self, path: str, new: Keys | None = None, role: str = "instance") -> None:
        """Start from the file at `path`, or from the keys of a `new` one, less the empty ones."""
        self.path, self._is_new, self._role = path, new is not None, role
        keys = {key: each for key, each in (new or {}).items() if each}
        lines = [*rendering.entries({"format": instance_file.FORMAT, **keys}), ""]
        self._saved = "\n".join(lines).encode() if self._is_new else self._read()
        self.text = self._original = encoding.text_of(self._saved, path)
        self.before = self._parse()
        super().__init__(self.text, path)

    def _parse(self, remark: str = "") -> Instance:
        try:
            return merging.merge([instance_file.layer(self.text, self.path, self._role)], self.path)
        except InputError as error:
            raise InputError(f"{error}{remark}") from None

    def _read(self) -> bytes:
        return encoding.read_bytes(self.path, instance_file.MAX_FILE_BYTES)

    @property
    def outcome(self) -> str:
        changed = "updated" if self.text != self._original else "unchanged"
        return "created" if self._is_new else changed

    def places(self, type: str) -> dict[draft.Place, Device]:
        """Return the NICs or the disks as they are now, each by its place."""
        key = f"{type}s"
        places: list[draft.Place] = [(key,)]
        if isinstance(listed := self.data.get(key), list):
            places = [(key, index) for index, item in enumerate(listed) if item is not None]
        return dict(zip(places, getattr(self._parse("; nothing was changed"), key), strict=False))

    def assign(self, assignment: str) -> None:
        """Carry out KEY=VALUE or KEY.INNER=VALUE. No message quotes what may be a secret."""
        name, equals, text = assignment.partition("=")
        key, dot, inner = name.partition(".")
        if not equals or not key or (dot and not inner):
            raise InputError("expected KEY=VALUE, such as meta.role=db, or KEY= to remove a key")
        read_as(kinds.JSON, assignment, key)  # refuses what is not UTF-8
        if key in ("nics", "disks") and (text or dot):
            raise InputError(f"{key}: use 'ovn-metadata device attach', or an editor")
        if key not in (known := instance_file.KEYS):
            raise InputError(f"unknown key {quote(key)}; {kinds.suggestion(key, known)}")
        if dot and key not in _MAPPINGS:
            raise InputError(f"{key} is not a mapping; write {key}=VALUE")
        value = read_as(_TYPED[name], text, name) if text and name in _TYPED else text
        value, old = list(value) if isinstance(value, tuple) else value, self.data.get(key)
        with self.keeping_comments():
            if dot and isinstance(old, dict):
                self.put((key,), inner, value)
            elif not (dot and old):
                self.put((), key, {inner: value} if dot and text else value)
            elif key != "public_keys":  # which may be a list, some of whose keys have names
                cause = f"{key} is not a mapping in this file"
                raise InputError(f"{cause}; remove it first with {key}=")
            elif at := [n for n, it in enumerate(old) if isinstance(it, dict) and inner in it]:
                self.put((key, at[0]), inner, value)
            elif text:
                self.append((), key, {inner: value})
            else:
                raise InputError(f"no key in this file is written with the name {quote(inner)}")

    def attach(self, type: str, fields: Keys) -> tuple[str, list[Device]]:
        """Add a device, or add to one that is there. Return what was done, and the device."""
        if type == "nic" and "mac" not in fields:
            raise InputError("a NIC needs --mac")
        new = read_as(DEVICES[type], fields, type)
        if type == "disk" and not (new.serial or new.address or new.path):
            raise InputError("a guest could not find this disk; give --serial, --address or --path")
        same = {place: old for place, old in self.places(type).items() if _is_same(old, new)}
        if len(same) > 1:
            raise _ambiguous(same)
        for other in (each for each in self.before.devices if each not in same.values()):
            if devices.slot(new) and devices.slot(new) == devices.slot(other):
                cause = f"that address is taken by {devices.label(other)}"
                raise InputError(f"{self.before.name}: {cause}; detach it first")
        # They are written in their canonical spelling, and an address with its bus.
        fields = {key: getattr(new, key) for key in [*fields, *["bus"] * bool(new.address)]}
        fields = {key: list(it) if key == "tags" else it for key, it in fields.items() if it != ""}
        if not same:
            self.append((), f"{type}s", fields)
            return "attached", [new]
        ((place, old),) = same.items()
        for key, value in fields.items():
            if key == "tags":
                for tag in (tag for tag in value if tag not in old.tags):
                    self.append(place, key, tag)
            elif value != getattr(old, key):
                self.set(place, key, value)
        verb = "already has" if self.outcome == "unchanged" else "updated"
        return verb, [self.places(type)[place]]

    def detach(self, type: str, wanted: Keys) -> tuple[str, list[Device]]:
        """Remove the device that has all of `wanted`, or if that has `tag_only`, just its `tag`."""
        tag_only, tag = wanted.pop("tag_only", False), wanted.get("tag")
        if tag_only and tag is None:
            raise InputError("--tag-only needs --tag")
        if not wanted:
            raise InputError(f"say which {type}, with an option such as --tag or --address")
        found = {
            place: device
            for place, device in self.places(type).items()
            if all(_matches(device, name, value) for name, value in wanted.items())
        }
        if not found:
            asked = " and ".join(f"{name} {quote(value)}" for name, value in wanted.items())
            advice = "'ovn-metadata instance show' lists its devices"
            raise InputError(f"{self.before.name} has no {type} with {asked}; {advice}")
        first, *others = found.values()
        if not all(devices.is_one_disk(first, other) for other in others):
            raise _ambiguous(found)
        for place in reversed(found):
            if tag_only and len(found[place].tags) > 1:
                self.set(place, "tags", [it for it in self.at(place)["tags"] if it != tag])
            else:
                self.remove((*place, "tags") if tag_only else place)
        return "untagged" if tag_only else "detached", [first, *others]

    def result(self) -> Instance:
        """Return what the file will say by itself, or raise InputError if it would be refused."""
        after = self._parse("; nothing was changed")
        if len(encoding.encode_like(self._saved, self.text)) > instance_file.MAX_FILE_BYTES:
            raise InputError(f"{self.path}: would grow past the limit of its size")
        held = [] if self._is_new else catalog.claims(self.before)
        if new := set(catalog.claims(after)).difference(held):
            others = search.mentioning(Path(self.path).parent, *(name for _, name in new))
            for what, name in sorted(new):
                for rival in others.claimants((what, name)):
                    cause = f"cannot take the {what} {name}, which {rival} has"
                    raise InputError(f"{self.path} {cause}; nothing was changed")
        return after

    def save(self, state: State) -> Instance:
        """Write the file if it has changed, and return its `result`."""
        after = self.result()
        if self.outcome == "updated" and self._read() != self._saved:
            raise Error(f"{self.path}: was changed by another program meanwhile; try again")
        if self.outcome != "unchanged":
            content = encoding.encode_like(self._saved, self.text)
            try:
                access.make_directory(Path(self.path).parent, state)
                access.write(Path(os.path.realpath(self.path)), content, state)
            except OSError as error:
                raise Error(f"{self.path}: cannot be written: {error.strerror}") from None
        return after


def _is_same(old: Device, new: Device) -> bool:
    """Return whether something identifies these as one device, and nothing tells them apart."""
    keys = ["mac", "port", "devname"] if old.type == "nic" else ["serial", "path"]
    pairs = [(getattr(old, key), getattr(new, key)) for key in [*keys, "address"]]
    known = [one == other for one, other in pairs if one and other]
    return bool(known) and all(known) and (old.bus == new.bus or "none" in (old.bus, new.bus))


def _ambiguous(found: dict[draft.Place, Device]) -> InputError:
    labels = " and ".join([devices.label(each) for each in found.values()][:5])
    return InputError(f"that matches {labels}; say more, such as --address")


def _matches(device: Device, key: str, value: str) -> bool:
    if key == "tag":
        return value in device.tags
    if key == "address":
        is_on_bus = devices.is_address(device.bus, value.lower())
        return is_on_bus and devices.place(device.bus, value)[1] == device.address
    value = read_as(kinds.MAC, value, key) if key == "mac" else value
    return bool(getattr(device, key) == (fold_uuid(value) if key == "port" else value))
