"""The bindings behind the guest table, in a file, for a start while the southbound is away.

A stale file would bring back a revoked identity, and the disk may be full, read-only or hung. So
each change is first written to a copy in memory, which overrides the file until a thread has
brought that up to date. The copy does not outlive a reboot, so the file is not believed after one.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.ovn.southbound.bindings import Binding
from ovn_metadata.system import conditions, files

LOG = logging.getLogger(__name__)

FORMAT = 1
# What a binding's array holds in that format. `Binding` may change; this may not.
_FIELDS = (
    *("name", "type", "datapath", "parent", "macs"),
    *("device_id", "project", "cidrs", "mtu", "dynamic"),
)
# An external port has no OVS port here to show that it has not changed hands. It is believed for
# less time than a server takes to be given to another tenant.
EXTERNAL_BELIEVED_S = 600
RENEW_EVERY_S = 60
RETRY_S = 2
MEMORY = Path("/dev/shm")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class Remembered(NamedTuple):
    binding: Binding
    network: str
    plug_id: str


def _to_line(row: Remembered) -> bytes:
    values = [getattr(row.binding, name) for name in _FIELDS]
    return json.dumps([values, row.network, row.plug_id]).encode()


def _from_line(line: bytes) -> Remembered:
    values, network, plug_id = json.loads(line)
    fields = dict(zip(_FIELDS, values, strict=True))
    fields["macs"] = tuple(fields["macs"])
    return Remembered(Binding(**fields), network, plug_id)


class LastBindings:
    """A header line, then one for each binding. Nothing is written until `start`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._copy = MEMORY / f"ovn-metadata-{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
        self._boot = BOOT_ID.read_text().strip()
        self._saved: dict[str, tuple[Remembered, bytes]] = {}  # by row
        self._renew_at = 0.0
        self._changed = threading.Condition()
        self._unwritten = b""  # what the file should hold, unless it does
        self._writer = threading.Thread(target=self._write, name="bindings", daemon=True)

    def start(self) -> None:
        self._writer.start()

    def load(self) -> list[Remembered]:
        path = self._path
        with contextlib.suppress(OSError):
            if self._copy.lstat().st_uid == os.geteuid():  # anybody can make a file there
                path = self._copy
        try:
            is_recent = time.time() < path.stat().st_mtime + EXTERNAL_BELIEVED_S
            first, *lines = path.read_bytes().splitlines()
            if (header := json.loads(first))["format"] != FORMAT:
                raise ValueError(f"format {header['format']} is not {FORMAT}")
            rows = map(_from_line, lines if header.get("boot", self._boot) == self._boot else [])
            return [row for row in rows if is_recent or row.binding.type != "external"]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, KeyError) as error:
            LOG.warning("ignoring %s: %s", path, error)
            return []

    def renew(self) -> None:
        """Note in the file's time that the southbound still agrees with it."""
        if (now := time.monotonic()) >= self._renew_at:
            self._renew_at = now + RENEW_EVERY_S
            if any(row.binding.type == "external" for row, _ in self._saved.values()):
                self.save({})

    def save(self, changed: Mapping[str, Remembered | None]) -> None:
        """Replace these rows. This never waits for the disk."""
        for row, present in changed.items():
            if not present:
                self._saved.pop(row, None)
            elif row not in self._saved or present != self._saved[row][0]:
                self._saved[row] = present, _to_line(present)
        if self._writer.is_alive():
            header = json.dumps({"format": FORMAT, "boot": self._boot}).encode()
            with self._changed:
                self._unwritten = b"\n".join([header, *(line for _, line in self._saved.values())])
                _replace_or_remove(self._copy, self._unwritten)
                self._changed.notify()

    def _write(self) -> None:
        while True:
            with self._changed:
                content = self._changed.wait_for(lambda: self._unwritten)
            if cause := _replace_or_remove(self._path, content):
                detail = f"cannot write {self._path}: {cause}"
                conditions.set("state_directory", detail, "bindings")
                time.sleep(RETRY_S)
                continue
            conditions.clear("state_directory", "bindings")
            with self._changed, contextlib.suppress(OSError):
                if self._unwritten is content:
                    self._unwritten = b""
                    self._copy.unlink()


def _replace_or_remove(path: Path, content: bytes) -> str:
    """Return why that failed, if it did. No file is better than a stale one."""
    try:
        files.replace(path, content, 0o600)
    except OSError as error:
        with contextlib.suppress(OSError):
            path.unlink()
        return error.strerror or str(error)
    return ""
