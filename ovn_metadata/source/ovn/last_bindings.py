"""The bindings behind the guest table, kept for a start while the southbound is away."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

from ovn_metadata.ovn.southbound.bindings import Binding, LocalBinding
from ovn_metadata.ovs.session import Position
from ovn_metadata.system.boot_state import BootState

FORMAT = 1
# What a binding's array holds in that format. `Binding` may change; this may not.
_FIELDS = (
    *("name", "type", "datapath", "parent", "macs"),
    *("device_id", "project", "cidrs", "mtu", "dynamic"),
)


def _to_line(row: LocalBinding) -> bytes:
    values = [getattr(row.binding, name) for name in _FIELDS]
    return json.dumps([values, row.network, row.plug_id]).encode()


def _from_line(line: bytes) -> LocalBinding:
    values, network, plug_id = json.loads(line)
    fields = dict(zip(_FIELDS, values, strict=True))
    fields["macs"] = tuple(fields["macs"])
    return LocalBinding(Binding(**fields), network, plug_id)


class LastBindings:
    """A line for each binding, and how far the cluster's log had been read when they were saved."""

    def __init__(self, path: Path) -> None:
        self._state = BootState(path, FORMAT)
        self._lines: dict[str, bytes] = {}  # by row

    def position(self) -> Position:
        saved = self._state.load(lambda fields, _: Position(*fields.get("position", ())))
        return saved or Position()

    def load(self) -> list[LocalBinding]:
        return self._state.load(lambda _, lines: list(map(_from_line, lines))) or []

    def save(self, changed: Mapping[str, LocalBinding | None], position: Position) -> None:
        """Replace these rows; with none, save anyway. This never waits for the disk."""
        lines = self._lines | {row: _to_line(new) if new else b"" for row, new in changed.items()}
        lines = {row: line for row, line in lines.items() if line}
        if lines != self._lines or not changed:
            self._lines = lines
            self._state.save(lines.values(), position=position)
