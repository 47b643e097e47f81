"""What came of reading one instance file, and whether that still holds."""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.instance import Instance

Stamp = tuple[int, ...] | None


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


class Reading(NamedTuple):
    stamps: dict[str, Stamp]  # of that file and then its user data, each from before it was read
    instance: Instance | None = None
    problem: str = ""
    digest: bytes = b""  # of a good file that needs no other

    @property
    def outcome(self) -> Instance | str:
        return self.instance or self.problem

    def is_current(self) -> bool:
        return all(stamp(path) == then for path, then in self.stamps.items())


def take(path: str, previous: Reading | None = None) -> Reading | None:
    """Read a file. Return None if there is none."""
    stamps = {path: stamp(path)}
    try:
        content = encoding.read_bytes(path, instance_file.MAX_FILE_BYTES)
        digest = hashlib.sha256(content).digest()
        if previous and previous.digest == digest:  # a deploy tool rewrites all, and changes few
            return previous._replace(stamps=stamps)
        instance = instance_file.parse(
            encoding.text_of(content, path),
            path,
            lambda other: stamps.setdefault(other, stamp(other)),
        )
    except InputError as error:
        return None if _is_gone(path) else Reading(stamps, problem=str(error))
    except Exception as error:  # one file must never stop the others from being served
        return Reading(stamps, problem=f"{path}: cannot be read ({type(error).__name__})")
    return Reading(stamps, instance, digest=digest if len(stamps) == 1 else b"")


def _is_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:  # without permission to look, it may well be there
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
