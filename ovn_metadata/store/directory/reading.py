"""What came of reading one instance file or profile, and whether that still holds."""

from __future__ import annotations

import hashlib
import os
import re
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.instance import Layer

Stamp = tuple[int, ...] | None

# The value of any key at the top, since the key may be misspelt, and of those that name a guest.
_NAMING = re.compile(
    r"""(?:^\w[\w-]{0,30}|\b(?:id|domain|port|mac|tap)["']?) ?:\s*["'{]*([^"',}#\r\n]+)""",
    re.MULTILINE | re.IGNORECASE,
)


def stamp(path: str) -> Stamp:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _plain(word: str) -> str:
    return re.sub(r"[-:.\s]", "", word.lower())


class Reading(NamedTuple):
    stamps: dict[str, Stamp]  # of that file and then those it names, each from before it was read
    layer: Layer | None = None  # its last good content
    problem: str = ""
    digest: bytes = b""  # of a good file that needs no other
    names: frozenset[str] | None = frozenset()  # in a broken file; None if it cannot be opened

    def is_current(self) -> bool:
        return all(stamp(path) == then for path, then in self.stamps.items())

    def may_name(self, word: str) -> bool:
        """Return whether this broken file may be meant for the guest with this id, port or MAC."""
        return self.names is None or _plain(word) in self.names


def take(directory: str, name: str, previous: Reading | None = None) -> Reading | None:
    """Read a file. Return None if there is none."""
    path, content = os.path.join(directory, name), None
    stamps = {path: stamp(path)}
    try:
        content = encoding.read_bytes(path, instance_file.MAX_FILE_BYTES)
        digest = hashlib.sha256(content).digest()
        if previous and previous.digest == digest:  # a deploy tool rewrites all, and changes few
            return previous._replace(stamps=stamps)
        layer = instance_file.layer(
            encoding.text_of(content, path),
            path,
            "profile" if name.startswith(instance_file.PROFILES) else "instance",
            lambda other: stamps.setdefault(other, stamp(other)),
        )
        return Reading(stamps, layer, digest=digest if len(stamps) == 1 else b"")
    except InputError as error:
        if _is_gone(path):
            return None
        problem = str(error)
    except Exception as error:  # one file must never stop the others from being served
        problem = f"{path}: cannot be read ({type(error).__name__})"
    names = None
    if content is not None or not os.path.isfile(path):
        text = (content or b"").replace(b"\0", b"").decode("utf-8-sig", "ignore")  # even UTF-16
        names = frozenset(map(_plain, [name.rpartition(".")[0], *_NAMING.findall(text)]))
    return Reading(stamps, previous.layer if previous else None, problem, names=names)


def _is_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:  # without permission to look, it may well be there
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
