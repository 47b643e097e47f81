"""Gathers the bindings that count here into networks. Only a row that has changed is read again."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from ovn_metadata.model import Attachment, Port, Unservable
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES, LocalBinding
from ovn_metadata.source.ovn import networks

# The id and project of the instance whose file names a port, or why the port has to wait.
FromFile = tuple[str, str] | str | None


class _Row(NamedTuple):
    local: LocalBinding
    from_file: FromFile
    port: Port | None  # None for a localport


class BindingIndex:
    """The local bindings by network. `from_file` finds the instance of a plain OVN port."""

    def __init__(self, from_file: Callable[[str], FromFile]) -> None:
        self._from_file = from_file
        self._rows: dict[str, _Row] = {}

    def update(self, rows: Mapping[str, LocalBinding | None]) -> dict[str, Attachment | None]:
        """Take in rows that may have changed or gone. Return the attachments of those that did."""
        changed: dict[str, list[_Row]] = {}  # by network
        for uuid, local in rows.items():
            before = self._rows.pop(uuid, None)
            if after := local and self._read(local, before):
                self._rows[uuid] = after
            if after is not before:
                changed |= {row.local.network: [] for row in (before, after) if row}
        for row in self._rows.values() if changed else ():
            if row.local.network in changed:
                changed[row.local.network].append(row)
        return {network: _attachment(network, members) for network, members in changed.items()}

    def _read(self, local: LocalBinding, before: _Row | None) -> _Row:
        binding = local.binding
        filed = local.why_pending or (None if binding.device_id else self._from_file(binding.name))
        if before and before[:2] == (local, filed):
            return before
        is_a_guests = binding.type in GUEST_TYPES
        return _Row(
            local, filed, networks.port_of(binding, local.plug_id, filed) if is_a_guests else None
        )


def _attachment(network: str, rows: Collection[_Row]) -> Attachment | None:
    claimed = sorted((row.port for row in rows if row.port), key=operator.attrgetter("name"))
    if not (ports := networks.without_disputes(claimed)):
        return None
    datapath, *others = {row.local.binding.datapath for row in rows if row.port}
    if others:
        return Unservable(network, ports, "two logical switches have this id in their name")
    localports = (row.local.binding for row in rows if not row.port)
    return networks.network_of(
        network, ports, (each for each in localports if each.datapath == datapath)
    )
