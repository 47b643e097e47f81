"""Reads instance files and profiles, and each file that they name once for all of them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import string
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.model import parse_mac
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.format.instance_file import MAX_FILE_BYTES, PROFILES, NamedFile
from ovn_metadata.store.instance import Layer, canonical_id

ANYBODY = b"*"  # the skim of a file that may concern any guest

# The value of any key at the top, since the key may be misspelt, and of those that name a guest.
_NAMING = re.compile(
    r"(?:^(?!profiles|project|availability_zone)\w[\w-]{0,30}"
    r"""|\b(?:id|domain|domain_uuid|port|mac|tap)["']?) ?:(?=\s*["'{]*([^"',}\]#\r\n]+))""",
    re.MULTILINE | re.IGNORECASE,
)
_ASCII_ESCAPE = re.compile(rb"\\\0*(?:x|u\0*0\0*0|U[0\0]{6,})\0*[2-7]")
# Without these, all spellings of a UUID or a MAC are equal, in UTF-8, UTF-16 and UTF-32.
_INSIGNIFICANT = bytes(set(range(256)) - set((string.ascii_lowercase + "123456789").encode()))


def stamp(path: str) -> tuple[int, ...]:
    """Return what differs once a file has been changed or replaced. Its size comes first."""
    try:
        at = os.stat(path)
    except OSError:
        return ()
    return at.st_size, at.st_dev, at.st_ino, at.st_mtime_ns, at.st_ctime_ns


def stem(name: str) -> str:
    """Return a file's name without its folder and its ending."""
    return os.path.basename(name).rpartition(".")[0]


def word(text: str) -> str:
    """Return an id, name or MAC in one spelling. A tap has only its guest's last five octets."""
    return re.sub(r"[-:.\s]", "", (parse_mac(text.strip())[3:] or canonical_id(text)).lower())


def skim(path: str) -> bytes:
    """Return text that holds the `needle` of every guest that the file may be meant for.

    This takes a tenth of the time that parsing does.
    """
    try:
        content = encoding.read_bytes(path, MAX_FILE_BYTES)
    except InputError:
        return b"" if _is_gone(path) else ANYBODY
    if _ASCII_ESCAPE.search(content):
        return ANYBODY
    return (os.fsencode(stem(path)) + content).lower().translate(None, _INSIGNIFICANT)


def needle(text: str) -> bytes:
    """Return what to look for in a `skim`. Text beyond ASCII has too many spellings to tell."""
    return word(text).encode().translate(None, _INSIGNIFICANT) if text.isascii() else b""


class Reading(NamedTuple):
    """The outcome of reading one instance file or profile: a layer, or else a problem."""

    stamps: dict[str, tuple[int, ...]]  # of that file and those it names, from before the reading
    layer: Layer | None = None
    digest: bytes = b""  # empty if the file cannot be opened
    problem: str = ""
    words: frozenset[str] = frozenset()  # the guests that a broken file may be meant for

    @property
    def named(self) -> list[str]:
        return list(self.stamps)[1:]

    def is_current(self) -> bool:
        return all(stamp(path) == then for path, then in self.stamps.items())


class Reader:
    """Reads the files of one directory. For one thread."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        # By path and then by the key that names it: its stamp, and its content or its problem.
        self.named: dict[str, dict[str, tuple[tuple[int, ...], NamedFile | str]]] = {}

    def read(self, name: str, previous: Reading | None = None) -> Reading | None:
        """Return None if there is no such file."""
        path, digest = os.path.join(self._prefix, name), b""
        stamps = {path: stamp(path)}

        def read_named(key: str, other: str) -> NamedFile:
            stamps[other], by_key = stamp(other), self.named.setdefault(other, {})
            if key not in by_key or by_key[key][0] != stamps[other]:
                try:
                    by_key[key] = stamps[other], instance_file.read_named(key, other)
                except InputError as error:
                    by_key[key] = stamps[other], str(error)
            if isinstance(outcome := by_key[key][1], str):
                raise InputError(outcome)
            return outcome

        try:
            content = encoding.read_bytes(path, MAX_FILE_BYTES)
            digest = hashlib.sha256(content).digest()
            # A deploy tool rewrites all files, and changes few.
            if previous and previous.layer and previous.digest == digest and not previous.named:
                return previous._replace(stamps=stamps)
            role = "profile" if name.startswith(PROFILES) else "instance"
            text = encoding.text_of(content, path)
            layer = instance_file.layer(text, path, role, read_named=read_named)
            return Reading(stamps, layer, digest)
        except InputError as error:
            if _is_gone(path):
                return None
            problem = str(error)
        except Exception as error:  # one file must never stop the others from being served
            problem = f"{path}: cannot be read ({type(error).__name__})"
        words = [stem(name), *_NAMING.findall(_start_of(path)), *_words_of(previous)]
        return Reading(stamps, None, digest, problem, frozenset(map(word, words)))

    def failed(self) -> set[str]:
        """Return the named files that could not be used. The cause may have passed."""
        found = self.named.items()
        return {path for path, by in found if any(isinstance(at, str) for _, at in by.values())}


def _start_of(path: str) -> str:
    """Return what can be made of a broken file's text, even if it is too large or in UTF-16."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return file.read(MAX_FILE_BYTES).replace(b"\0", b"").decode("utf-8-sig", "ignore")
    return ""


def _words_of(reading: Reading | None) -> list[str]:
    """Return whom a file was for: an edit that breaks it may also remove their names."""
    if not (reading and reading.layer):
        return list(reading.words) if reading else []
    values = reading.layer.values
    found = [values.get(key, "") for key in ("id", "name", "domain", "domain_uuid")]
    found += [each for nic in values.get("nics", ()) for each in (nic.mac, nic.port, nic.tap)]
    return list(filter(None, found))


def _is_gone(path: str) -> bool:
    try:
        os.lstat(path)
    except OSError as error:  # without permission to look, it may well be there
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
