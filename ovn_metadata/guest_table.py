"""The guest table: all that the proxy knows of OVN and the host.

The agent writes it, and replaces it atomically. The first line is a header with the format and
the `Certainty`; each further line is one JSON array: scope, address, and the fields of a `Guest`.
A line to an entry lets both sides do work for the changed entries alone.
"""

from __future__ import annotations

import contextlib
import enum
import json
import os
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.model import Port
from ovn_metadata.system import files

FORMAT = 1


class Key(NamedTuple):
    """The two facts that haproxy vouches for."""

    scope: str
    address: str


class Owner(NamedTuple):
    datapath: str
    attachment: str


class Guest(NamedTuple):
    attachment: str
    port: str
    instance: str
    project: str
    refusal: str  # if not empty, why this address is answered 404


class Entry(NamedTuple):
    """The port behind a key. It stays in the table only while that port is unchanged."""

    port: Port
    refusal: str = ""  # why this one address is refused, if the port itself is not


class Certainty(str, enum.Enum):
    """What it means that an address is not in the table."""

    STARTING = "starting"  # the table is still being filled
    EXPECTING = "expecting"  # some port is about to be added
    SETTLED = "settled"  # it is nobody's


class Writer:
    """The agent's side. Changes take effect at `flush`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._entries: dict[Owner, dict[Key, Entry]] = {}
        self._lines: dict[Key, bytes] = {}
        self._written: Certainty | None = None  # None: the file is out of date

    def entries(self, owner: Owner) -> Mapping[Key, Entry]:
        return self._entries.get(owner, {})

    def put(self, owner: Owner, entries: Mapping[Key, Entry]) -> None:
        """Make `entries` all that `owner` has in the table."""
        before = self._entries.pop(owner, {})
        for key in dict(before.items() ^ entries.items()):
            self._lines.pop(key, None)
            self._written = None
            if entry := entries.get(key):
                port = entry.port
                refusal = entry.refusal or port.refusal
                guest = Guest(owner.attachment, port.name, port.instance, port.project, refusal)
                self._lines[key] = json.dumps([*key, *guest]).encode()
        if entries:
            self._entries[owner] = dict(entries)

    def flush(self, certainty: Certainty) -> None:
        """Write the table if it changed. If that fails, leave none rather than a stale one."""
        if self._written == certainty and self._path.exists():
            return
        self._written = None
        header = json.dumps({"format": FORMAT, "certainty": certainty}).encode()
        try:
            files.replace(self._path, b"\n".join([header, *self._lines.values()]))
        except OSError:
            self._path.unlink(missing_ok=True)
            raise
        self._written = certainty


class Reader:
    """The proxy's side. Every look-up sees the file as it is at that moment."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        self._lock = threading.Lock()
        # The file stays open, so that its inode number cannot be given to a later table.
        self._descriptor: int | None = None
        self._inode: int | None = None
        self._body = b""
        self._keys: dict[bytes, Key] = {}
        self._guests: dict[Key, Guest] = {}
        self._certainty = Certainty.STARTING

    def look_up(self, key: Key) -> tuple[Guest | None, Certainty]:
        inode = self._current_inode()
        with self._lock:
            if inode != self._inode:
                self._reload()
            return self._guests.get(key), self._certainty

    def guests(self) -> dict[Key, Guest]:
        self.look_up(Key("", ""))
        with self._lock:
            return dict(self._guests)

    def _current_inode(self) -> int | None:
        try:
            return os.stat(self._path).st_ino
        except OSError:
            return None

    def _reload(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
        self._descriptor = self._inode = None
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            self._descriptor = os.open(self._path, os.O_RDONLY)
            self._inode = os.fstat(self._descriptor).st_ino
            with open(self._descriptor, "rb", closefd=False) as file:
                header, body = json.loads(file.readline()), file.read()
            if header["format"] == FORMAT:
                self._update(body)
                self._certainty = Certainty(header["certainty"])
                return
        self._body, self._keys, self._guests, self._certainty = b"", {}, {}, Certainty.STARTING

    def _update(self, body: bytes) -> None:
        # New entries are written last, so an arrival does not need the other lines looked at.
        if body.startswith(self._body) and body[len(self._body) :][:1] in (b"", b"\n"):
            lines = set(body[len(self._body) :].splitlines()[1:])
        else:
            lines = set(body.splitlines())
            for line in self._keys.keys() - lines:
                del self._guests[self._keys.pop(line)]
        self._body = body
        for line in lines.difference(self._keys):
            scope, address, *fields = json.loads(line)
            self._keys[line] = key = Key(scope, address)
            self._guests[key] = Guest(*fields)
