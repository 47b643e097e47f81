"""Finds one instance among thousands for a command: searching is far cheaper than parsing."""

from __future__ import annotations

import contextlib
from pathlib import Path

from ovn_metadata.errors import InputError
from ovn_metadata.store.directory import catalog, reading
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance


def mentioning(directory: Path, *words: str) -> InstanceDirectory:
    """Load the files that may hold one of `words`, in any spelling."""
    needles = [reading.needle(word) for word in words if word]

    def may_hold(path: str) -> bool:
        text = reading.skim(path)
        return text is reading.ANYBODY or any(needle in text for needle in needles)

    return InstanceDirectory(directory).load(may_hold)


def find(directory: Path, id_or_name: str) -> Instance:
    """Return the instance that an operator means, even if it is refused."""
    with contextlib.suppress(InputError):
        return mentioning(directory, id_or_name).find(id_or_name, even_refused=True)
    return InstanceDirectory(directory).load().find(id_or_name, even_refused=True)


def find_served(directory: Path, id_or_name: str) -> Instance:
    """Like `find`, but raise InputError if the instance is refused."""
    instance = find(directory, id_or_name)
    rivals = mentioning(directory, *(name for _, name in catalog.claims(instance)))
    return rivals.find(instance.id or id_or_name)
