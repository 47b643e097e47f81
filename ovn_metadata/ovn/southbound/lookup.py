"""Looks ports up in the southbound, wherever they are bound, and reads them as the agent does."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ovn_metadata.config import Remote
from ovn_metadata.ovn.southbound import bindings
from ovn_metadata.ovn.southbound.bindings import Binding, by_uuid
from ovn_metadata.ovn.southbound.chassis import Record, published_networks, record_in
from ovn_metadata.ovs.database import Clauses, Database

T = TypeVar("T")

_COLUMNS = {
    **{table: columns for table, columns in bindings.COLUMNS.items() if table != "SB_Global"},
    "Chassis": [*bindings.COLUMNS["Chassis"], "hostname"],
    "Port_Binding": [*bindings.COLUMNS["Port_Binding"], "options"],
}


class Chassis(NamedTuple):
    """A chassis, from its two rows."""

    uuid: str
    name: str
    hostname: str
    networks: frozenset[str]  # what its agent has published, in either row
    agent: Record


class Bound(NamedTuple):
    """A binding, with its references looked up."""

    binding: Binding
    network: str  # empty if it is on no logical switch
    chassis: tuple[Chassis, ...]  # its holder and, during a live migration, the target
    requested_chassis: str


class Lookup:
    """A connection that fetches just the rows of each question, for the cloud may be large.

    A question without an answer in `timeout_s` raises DatabaseError. `more` are further columns.
    """

    def __init__(
        self, remote: Remote, timeout_s: float, more: Mapping[str, Sequence[str]] | None = None
    ) -> None:
        self.timeout_s = timeout_s
        self.changed = threading.Event()  # set when the rows last fetched may have changed
        columns = {**_COLUMNS, **(more or {})}
        self.database = Database(
            remote,
            bindings.SCHEMA,
            columns,
            on_change=self.changed.set,
            conditions={table: [] for table in columns},
        )
        self.database.start()

    def close(self) -> None:
        self.database.close()

    def fetch(self, table: str, clauses: Clauses, copy: Callable[[Any], T]) -> list[T]:
        """Return `copy(row)` for each row that any clause matches."""
        self.database.watch(table, clauses)
        self.database.wait_until_settled(self.timeout_s)
        with self.database.read() as tables:
            return list(map(copy, tables[table].rows.values())) if table in tables else []

    def ports(self, clauses: Clauses, keep: Callable[[Binding], bool] = bool) -> list[Bound]:
        """Return those of the matching ports that `keep` accepts, in the order of their names."""

        def copy(row: Any) -> tuple[Binding, list[str], str]:
            requested = row.options.get("requested-chassis", "")
            return bindings.binding_of(row), bindings.holders_of(row), requested

        rows = [row for row in self.fetch("Port_Binding", clauses, copy) if keep(row[0])]
        networks = dict(
            self.fetch(
                "Datapath_Binding",
                by_uuid("_uuid", sorted({binding.datapath for binding, _, _ in rows} - {""})),
                lambda row: (str(row.uuid), bindings.network_id_of(row)),
            )
        )
        held_by = by_uuid("_uuid", sorted({uuid for _, holders, _ in rows for uuid in holders}))
        chassis = {each.uuid: each for each in self.chassis(held_by)}
        return [
            Bound(
                binding,
                networks.get(binding.datapath, ""),
                tuple(chassis[uuid] for uuid in holders if uuid in chassis),
                requested,
            )
            for binding, holders, requested in sorted(rows, key=lambda row: row[0].name)
        ]

    def chassis(self, clauses: Clauses) -> list[Chassis]:
        found = self.fetch(
            "Chassis",
            clauses,
            lambda row: (str(row.uuid), row.name, row.hostname, row.external_ids),
        )
        by_name = sorted(["name", "==", name] for _, name, _, _ in found)
        rows = self.fetch("Chassis_Private", by_name, lambda row: (row.name, row.external_ids))
        private = defaultdict(dict, rows)
        return [
            Chassis(
                *(uuid, name, hostname),
                published_networks(ids) | published_networks(private[name]),
                record_in(private[name] or ids),
            )
            for uuid, name, hostname, ids in found
        ]

    def localport(self, bound: Bound) -> Binding | None:
        """Return the metadata localport of a port's network."""
        clauses = [bindings.by_localport(bound.network)]
        return min(
            (
                each
                for each in self.fetch("Port_Binding", clauses, bindings.binding_of)
                if (each.type, each.datapath) == ("localport", bound.binding.datapath)
            ),
            default=None,
        )
