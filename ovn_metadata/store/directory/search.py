"""Finds one instance among thousands for a command: searching is far cheaper than parsing."""

from __future__ import annotations

import contextlib
import re
from pathlib import Path

from ovn_metadata.errors import InputError
from ovn_metadata.model import is_mac
from ovn_metadata.store.directory import catalog
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.instance import Instance, canonical_id


def mentioning(directory: Path, *words: str) -> InstanceDirectory:
    """Load the files that may hold one of `words`, in any spelling."""
    if not all(re.fullmatch(r"[\w./:@-]+", word, re.ASCII) for word in words):
        return InstanceDirectory(directory).load()  # a file may spell these with escapes
    patterns = [re.compile(f"{_spellings(word)}(?![0-9a-z])".encode()) for word in words]

    def may_hold(path: str) -> bool:
        try:
            content = encoding.read_bytes(path, instance_file.MAX_FILE_BYTES)
        except InputError:
            return False
        plain = content.lower().translate(None, b"-\0")  # without its NULs, UTF-16 is ASCII
        return any(pattern.search(plain) for pattern in patterns)

    return InstanceDirectory(directory).load(may_hold)


def _spellings(word: str) -> str:
    if is_mac(word):
        return "[:.]?".join(re.sub("^0", "0?", octet) for octet in word.split(":"))
    return re.escape(canonical_id(word).lower().replace("-", ""))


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
