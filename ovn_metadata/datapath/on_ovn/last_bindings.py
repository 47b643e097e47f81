"""The bindings behind the guest table, on disk, for a start while the southbound is away."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.ovn.southbound.bindings import Binding
from ovn_metadata.system import files

LOG = logging.getLogger(__name__)

FORMAT = 1
# An external port has no OVS port here to show that it has not changed hands. It is believed for
# less time than a server takes to be given to another tenant.
EXTERNAL_BELIEVED_S = 600
VOUCH_EVERY_S = 60


class Remembered(NamedTuple):
    binding: Binding
    network: str
    plug_id: str


class LastBindings:
    """A header line, then one JSON array for each binding: the fields of `Remembered`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._saved: dict[str, Remembered] = {}  # by row
        self._lines: dict[str, bytes] = {}
        self._vouch_at = 0.0

    def load(self) -> list[Remembered]:
        try:
            is_recent = time.time() < self._path.stat().st_mtime + EXTERNAL_BELIEVED_S
            header, *rows = map(json.loads, self._path.read_bytes().splitlines())
            if header["format"] != FORMAT:
                raise ValueError(f"format {header['format']} is not {FORMAT}")
            remembered = [
                Remembered(
                    Binding(
                        *(
                            tuple(value) if isinstance(value, list) else value  # type: ignore[arg-type]
                            for value in fields
                        )
                    ),
                    network,
                    plug_id,
                )
                for fields, network, plug_id in rows
            ]
            return [row for row in remembered if is_recent or row.binding.type != "external"]
        except FileNotFoundError:
            return []
        except (OSError, ValueError, TypeError, KeyError) as error:
            LOG.warning("ignoring %s: %s", self._path, error)
            return []

    def vouch(self) -> None:
        """Note in the file's time that the southbound still agrees with it."""
        if (now := time.monotonic()) >= self._vouch_at:
            self._vouch_at = now + VOUCH_EVERY_S
            with contextlib.suppress(OSError):
                os.utime(self._path)

    def save(self, changed: Mapping[str, Remembered | None]) -> None:
        """Replace these rows. If that fails, leave no file, not a stale one."""
        for row, present in changed.items():
            if not present:
                self._saved.pop(row, None)
                self._lines.pop(row, None)
            elif present != self._saved.get(row):
                self._saved[row], self._lines[row] = present, json.dumps(present).encode()
        try:
            header = json.dumps({"format": FORMAT}).encode()
            files.replace(self._path, b"\n".join([header, *self._lines.values()]), 0o600)
        except OSError as error:
            LOG.debug("cannot write %s: %s", self._path, error)
            with contextlib.suppress(OSError):
                self._path.unlink()
