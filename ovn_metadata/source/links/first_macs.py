"""The MAC with which each link was first served, on disk until the host reboots."""

from __future__ import annotations

import json
import logging
from pathlib import Path

from ovn_metadata.system import files

LOG = logging.getLogger(__name__)

FORMAT = 1


class FirstMacs:
    """`by_index` counts whether or not it can be saved."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.by_index: dict[int, str] = {}
        try:
            stored = json.loads(path.read_bytes())
            if (stored["format"], stored["boot"]) == (FORMAT, self._boot):
                self.by_index = {int(index): str(mac) for index, mac in stored["macs"].items()}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            LOG.warning("ignoring %s: %r", path, error)
        self._saved, self._error = dict(self.by_index), 0

    def save(self) -> None:
        if self.by_index == self._saved:
            return
        stored = {"format": FORMAT, "boot": self._boot, "macs": self.by_index}
        try:
            files.replace(self._path, json.dumps(stored).encode(), 0o600)
            self._saved, self._error = dict(self.by_index), 0
        except OSError as error:
            if error.errno != self._error:
                LOG.warning("cannot write %s, and will keep trying: %s", self._path, error)
            self._error = error.errno or 0
