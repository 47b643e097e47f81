"""Sets the keys of an instance file or a profile from KEY=VALUE."""

from __future__ import annotations

import re
from typing import Any

from ovn_metadata.errors import InputError
from ovn_metadata.store.editing.draft import Draft
from ovn_metadata.store.editing.edit import Edit
from ovn_metadata.store.format import instance_file, kinds
from ovn_metadata.store.format.document import Fault, Node, quote

_MAPPINGS = ("meta", "public_keys", "guard", "vendor_data")
_TYPED = {  # any other value is text
    "report_boot": kinds.BOOLEAN,
    "default_profile": kinds.BOOLEAN,
    "guard.refuse_forwarded": kinds.BOOLEAN,
    "guard.hop_limit": kinds.integer(0, 255),
    "profiles": kinds.list_of(kinds.NAME, split=True),
    "hosts": kinds.list_of(kinds.NAME, split=True),
}


def assign(change: Edit, assignment: str) -> None:
    """Carry out KEY=VALUE. No message quotes the value, which may be a secret."""
    path, equals, text = assignment.partition("=")
    key, dot, inner = path.partition(".")
    if not equals or not key or (dot and not inner):
        raise InputError("expected KEY=VALUE, such as meta.role=db, or KEY= to remove a key")
    if re.search("[\udc80-\udcff]", assignment):
        raise InputError("an argument is not UTF-8 text")
    if key in ("nics", "disks") and (text or dot):
        raise InputError(f"{key}: use 'ovn-metadata device attach', or an editor")
    if key not in instance_file.KEYS:
        raise InputError(f"unknown key {quote(key)}; {kinds.suggestion(key, instance_file.KEYS)}")
    if dot and key not in _MAPPINGS:
        raise InputError(f"{key} is not a mapping; write {key}=VALUE")
    value: Any = text
    if text and path in _TYPED:
        try:
            value = _TYPED[path].read(Node(text, 1, 0, 0, "quoted"), path)
        except Fault as fault:
            raise InputError(str(fault)) from None
    value = list(value) if isinstance(value, tuple) else value
    with change.changing() as draft, draft.keeping_comments():
        if dot:
            _assign_within(draft, key, inner, value)
        else:
            _put(draft, (), key, value)


def _put(draft: Draft, place: tuple[str | int, ...], key: str, value: Any) -> None:
    if value == "":
        if key in draft.at(place):
            draft.remove((*place, key))
    elif draft.at(place).get(key) != value:
        draft.set(place, key, value)


def _assign_within(draft: Draft, key: str, inner: str, value: Any) -> None:
    """Carry out KEY.INNER=VALUE."""
    old = draft.data.get(key)
    if isinstance(old, dict):
        _put(draft, (key,), inner, value)
    elif not old:
        _put(draft, (), key, "" if value == "" else {inner: value})
    elif key != "public_keys":
        raise InputError(f"{key} is not a mapping in this file; remove it first with {key}=")
    else:  # a list of keys, some of which may have names
        at = [index for index, each in enumerate(old) if isinstance(each, dict) and inner in each]
        if at:
            _put(draft, (key, at[0]), inner, value)
        elif value == "":
            raise InputError(f"no key in this file is written with the name {quote(inner)}")
        else:
            draft.append((), key, {inner: value})
