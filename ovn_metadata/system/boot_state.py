"""A file of state that outlives the agent, but not a reboot.

Its first line is a JSON object with `format`, `boot` and the owner's fields; any further lines are
the owner's. A stale file could bring back a revoked identity, and the disk may be full, read-only
or hung. So each change goes first to a copy in memory, which overrides the file until that has
been brought up to date.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import logging
import os
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from ovn_metadata.system import conditions, files, watcher

LOG = logging.getLogger(__name__)

RETRY_S = 2
MEMORY = Path("/dev/shm")
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

T = TypeVar("T")


class BootState:
    def __init__(self, path: Path, format: int = 1) -> None:
        self._path = path
        self._copy = MEMORY / f"ovn-metadata-{hashlib.sha256(bytes(path)).hexdigest()[:16]}"
        self._header = {"format": format, "boot": BOOT_ID.read_text().strip()}
        self._lock = threading.Lock()
        self._unwritten = b""  # what the file should hold, unless it does
        self._writer = watcher.Task(self._write)

    def load(self, parse: Callable[[dict[str, Any], list[bytes]], T]) -> T | None:
        """Return `parse(fields, lines)`; None if nothing sound was saved since the host booted."""
        path = self._path
        with contextlib.suppress(OSError):
            if self._copy.lstat().st_uid == os.geteuid():  # anybody can make a file there
                path = self._copy
        try:
            first, *lines = path.read_bytes().splitlines()
            fields = {**self._header, **json.loads(first)}  # the first files name no boot
            if fields["format"] != self._header["format"]:
                raise ValueError(f"format {fields['format']} is not {self._header['format']}")
            return parse(fields, lines) if fields["boot"] == self._header["boot"] else None
        except FileNotFoundError:
            return None
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            LOG.warning("ignoring %s: %r", path, error)
            return None

    def save(self, lines: Iterable[bytes] = (), **fields: Any) -> None:
        """Replace the content. This never waits for the disk."""
        with self._lock:
            self._unwritten = b"\n".join([json.dumps({**self._header, **fields}).encode(), *lines])
            _replace_or_remove(self._copy, self._unwritten)
        self._writer.wake()

    def _write(self) -> float | None:
        if not (content := self._unwritten):
            return None
        if cause := _replace_or_remove(self._path, content):
            detail = f"cannot write {self._path}: {cause}"
            conditions.set("state_directory", detail, self._path.name)
            return RETRY_S
        conditions.clear("state_directory", self._path.name)
        with self._lock, contextlib.suppress(OSError):
            if self._unwritten is content:
                self._unwritten = b""
                self._copy.unlink()
        return None


def _replace_or_remove(path: Path, content: bytes) -> str:
    """Return why that failed, if it did. No file is better than a stale one."""
    try:
        files.replace(path, content, 0o600)
    except OSError as error:
        with contextlib.suppress(OSError):
            path.unlink()
        return error.strerror or str(error)
    return ""
