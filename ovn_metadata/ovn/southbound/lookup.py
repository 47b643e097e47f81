"""Looks ports up in the southbound, wherever they are bound, and reads them as the agent does."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from ovn_metadata.config import Remote
from ovn_metadata.ovn.southbound import bindings
from ovn_metadata.ovn.southbound.bindings import Binding, by_uuid
from ovn_metadata.ovn.southbound.chassis import METADATA_AGENT, OVN_AGENT, published_networks
from ovn_metadata.ovs.database import Clauses, Database

T = TypeVar("T")

_COLUMNS = {
    **{table: columns for table, columns in bindings.COLUMNS.items() if table != "SB_Global"},
    "Chassis": [*bindings.COLUMNS["Chassis"], "hostname"],
    "Port_Binding": [*bindings.COLUMNS["Port_Binding"], "options"],
}


class Chassis(NamedTuple):
    name: str
    hostname: str
    networks: frozenset[str]  # what its agent has published, in either of its rows
    has_agent: bool  # whether one has ever registered there


class Bound(NamedTuple):
    """A binding, with its references looked up."""

    binding: Binding
    network: str  # empty if it is on no logical switch
    chassis: tuple[Chassis, ...]  # its holder and, during a live migration, the target
    requested_chassis: str


def _chassis_of(name: str, hostname: str, *rows: Mapping[str, str]) -> Chassis:
    networks = frozenset(each for ids in rows for each in published_networks(ids))
    has_agent = any(kind.id_key in ids for ids in rows for kind in (METADATA_AGENT, OVN_AGENT))
    return Chassis(name, hostname, networks, has_agent)


class Lookup:
    """Each question fetches just its rows, for the database may be a large cloud's.

    One that has no answer within `timeout_s` raises DatabaseError. `more` are further tables.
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
        chassis = self._chassis({uuid for _, holders, _ in rows for uuid in holders})
        return [
            Bound(
                binding,
                networks.get(binding.datapath, ""),
                tuple(chassis[uuid] for uuid in holders if uuid in chassis),
                requested,
            )
            for binding, holders, requested in sorted(rows, key=lambda row: row[0].name)
        ]

    def _chassis(self, uuids: set[str]) -> dict[str, Chassis]:
        found = self.fetch(
            "Chassis",
            by_uuid("_uuid", sorted(uuids)),
            lambda row: (str(row.uuid), row.name, row.hostname, row.external_ids),
        )
        private = dict(
            self.fetch(
                "Chassis_Private",
                sorted(["name", "==", name] for _, name, _, _ in found),
                lambda row: (row.name, row.external_ids),
            )
        )
        return {
            uuid: _chassis_of(name, hostname, ids, private.get(name, {}))
            for uuid, name, hostname, ids in found
        }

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
