"""The southbound's rows that concern this host, copied into values.

The rows are asked for in stages: our Chassis by name; the ports bound or migrating to it; their
datapaths; and each one's metadata localport. A clause on `datapath` would bring every remote port
of a large network, so there is none.

At each change of a condition the server goes through the whole table, and serves nobody meanwhile.
That is quick only if every clause is `==`. So a localport is looked up once, and then followed by
its UUID; a clause on its device id stands only while it is not known.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID

from ovn_metadata import model
from ovn_metadata.config import Remote
from ovn_metadata.ovn.northbound.rows import DYNAMIC_ADDRESSES
from ovn_metadata.ovs.database import Changes, Database, Tables
from ovn_metadata.system.compat import references

SCHEMA = "OVN_Southbound"
COLUMNS = {
    "SB_Global": ["nb_cfg"],
    "Chassis": ["name", "external_ids"],
    "Chassis_Private": ["name", "external_ids"],
    "Datapath_Binding": ["external_ids", "nb_uuid"],
    "Port_Binding": [
        "logical_port",
        "type",
        "datapath",
        "chassis",
        "additional_chassis",
        "parent_port",
        "mac",
        "external_ids",
    ],
}
GUEST_TYPES = ("", "external")
MOST_SELECTS = 4  # for more localports at once, one pass with a clause for each costs less

_CHASSIS_COLUMNS = ("chassis", "additional_chassis")
_SHARED = "shared"  # the key of the select for ports that have several additional chassis


class Binding(NamedTuple):
    """A Port_Binding row, still as text."""

    name: str
    type: str
    datapath: str
    parent: str
    macs: tuple[str, ...]  # the `mac` column's entries
    device_id: str | None  # None on a row that is not Neutron's
    project: str
    cidrs: str
    mtu: str
    dynamic: str  # what northd chose for the entry `dynamic`; northbound management copies it


def binding_of(row: Any) -> Binding:
    ids = row.external_ids
    return Binding(
        row.logical_port,
        row.type,
        "".join(map(str, references(row, "datapath"))),
        "".join(row.parent_port),
        tuple(sorted(row.mac)),
        ids.get("neutron:device_id"),
        ids.get("neutron:project_id", ""),
        ids.get("neutron:cidrs", ""),
        ids.get("neutron:mtu", ""),
        ids.get(DYNAMIC_ADDRESSES, ""),
    )


def network_id_of(row: Any) -> str:
    """Return the id of a Datapath_Binding row's network; empty if it is no logical switch."""
    ids = row.external_ids
    switch = ids.get("logical-switch") or "".join(map(str, getattr(row, "nb_uuid", ())))
    network = model.network_id(ids.get("name", ""), switch)
    return network if model.is_uuid(network) else ""


def holders_of(row: Any) -> list[str]:
    """Return the UUIDs of a Port_Binding's chassis and, during a live migration, of its target."""
    columns = (column for column in _CHASSIS_COLUMNS if hasattr(row, column))
    return [str(uuid) for column in columns for uuid in references(row, column)]


def by_uuid(column: str, uuids: Iterable[object]) -> list[Any]:
    return [[column, "==", ["uuid", str(uuid)]] for uuid in uuids]


def by_key(column: str, key: str, value: str) -> list[Any]:
    """Return one clause, for rows whose map has this pair."""
    return [column, "includes", ["map", [[key, value]]]]


def by_localport(network: str) -> list[Any]:
    return by_key("external_ids", "neutron:device_id", model.namespace_of(network))


@dataclass
class Updates:
    """What has changed, by row UUID; None for a row that is gone."""

    bindings: dict[str, Binding | None] = field(default_factory=dict)
    networks: dict[str, str | None] = field(default_factory=dict)
    chassis: str = ""  # our row's UUID, if it exists
    settled: bool = False  # every stage has arrived
    heard_at: float = 0.0  # nothing that the server knew before this moment is missing


class Replica:
    """Follows this host's rows, and gathers their changes for the sync loop."""

    def __init__(self, remote: Remote, on_change: Callable[[], None]) -> None:
        self.database = Database(
            remote,
            SCHEMA,
            COLUMNS,
            on_change=self._copy,
            conditions={table: [] for table in COLUMNS if table != "SB_Global"},
            fails_over=True,
        )
        self.chassis_name = ""
        self._on_change = on_change
        self._lock = threading.Lock()
        self._updates = Updates()
        self._watched_name, self._chassis = "", ""
        self._bindings: dict[str, Binding] = {}
        self._networks: dict[str, str] = {}
        self._guests: collections.Counter[str] = collections.Counter()  # by datapath
        self._localports: dict[str, Binding] = {}
        self._looked_up: set[str] = set()  # datapaths whose localport is missing, and was asked for
        self._port_clauses: list[Any] = []
        self._has_shared_ports = self._must_watch = False

    def set_chassis_name(self, name: str) -> None:
        if name != self.chassis_name:
            self.chassis_name = name
            self.database.ping()  # the conditions are changed in the connection's thread

    def search(self) -> None:
        """Look for a late binding: on a server that is ahead, and among several chassis."""
        self.database.compare_servers()
        if self._chassis and self.database.has_column("Port_Binding", "additional_chassis"):
            where = [
                ["additional_chassis", op, ["uuid", self._chassis]] for op in ("includes", "!=")
            ]
            self.database.select(_SHARED, "Port_Binding", where)

    def take_updates(self) -> Updates:
        with self._lock:
            updates = self._updates
            self._updates = Updates({}, {}, updates.chassis, updates.settled, updates.heard_at)
        return updates

    def _copy(self) -> None:
        database = self.database
        with self._lock:
            if database.live:
                self._copy_rows(database.tables, database.take_changes())
            if database.settled and ((selected := database.take_selected()) or self._must_watch):
                self._watch(selected)
            self._must_watch = not database.settled
            self._updates.heard_at = database.heard_at if database.live else 0
            self._updates.settled = database.settled and bool(self._watched_name)
        self._on_change()

    def _copy_rows(self, tables: Tables, changes: Changes | None) -> None:
        before, self._watched_name = (self._watched_name, self._chassis), self.chassis_name
        rows = tables["Chassis"].rows.values()
        ours = (str(row.uuid) for row in rows if row.name == self._watched_name)
        self._chassis = self._updates.chassis = next(ours, "")
        if changes is None or before != (self._watched_name, self._chassis):
            changes = {
                "Port_Binding": {*tables["Port_Binding"].rows, *map(UUID, self._bindings)},
                "Datapath_Binding": {*tables["Datapath_Binding"].rows, *map(UUID, self._networks)},
            }
            self._must_watch = True
        datapaths = set(self._guests)
        for uuid in changes.get("Port_Binding", ()):
            row = tables["Port_Binding"].rows.get(uuid)
            binding = binding_of(row) if row and self._concerns_us(row) else None
            self._count(str(uuid), self._bindings.get(str(uuid)), -1)
            self._count(str(uuid), binding, +1)
            _note(self._bindings, self._updates.bindings, str(uuid), binding)
        for uuid in changes.get("Datapath_Binding", ()):
            row = tables["Datapath_Binding"].rows.get(uuid)
            _note(self._networks, self._updates.networks, str(uuid), row and network_id_of(row))
        self._must_watch |= datapaths != self._guests.keys() or "Datapath_Binding" in changes

    def _count(self, uuid: str, binding: Binding | None, step: int) -> None:
        if binding and binding.type == "localport":
            self._must_watch = True
            self._localports.pop(uuid, None)
            if step > 0:
                self._localports[uuid] = binding
        elif binding and binding.datapath:
            self._guests[binding.datapath] += step
            if not self._guests[binding.datapath]:
                del self._guests[binding.datapath]

    def _concerns_us(self, row: Any) -> bool:
        return row.type == "localport" or (
            row.type in GUEST_TYPES and self._chassis in holders_of(row)
        )

    def _watch(self, selected: dict[str, list[str]]) -> None:
        """Ask for the next stage. Call it only when the last one has arrived."""
        for table in ("Chassis", "Chassis_Private"):
            self.database.watch(table, [["name", "==", self._watched_name]])
        self.database.watch("Datapath_Binding", by_uuid("_uuid", sorted(self._guests)))
        self._has_shared_ports |= bool(selected.pop(_SHARED, None))
        operators = ("==", "includes" if self._has_shared_ports else "==")
        clauses = [
            [column, operator, ["uuid", self._chassis]]
            for column, operator in zip(_CHASSIS_COLUMNS, operators, strict=True)
            if self._chassis and self.database.has_column("Port_Binding", column)
        ]
        clauses += self._localport_clauses(selected)
        # A clause that is no longer needed costs next to nothing, and goes with the next change.
        if any(clause not in self._port_clauses for clause in clauses):
            self._port_clauses = clauses
            self.database.watch("Port_Binding", clauses)

    def _localport_clauses(self, found: dict[str, list[str]]) -> list[Any]:
        """Return the clauses for our networks' localports, and look up those that are new."""
        networks = {each: network for each in self._guests if (network := self._networks.get(each))}
        for uuid, binding in self._localports.items():
            if binding.device_id == model.namespace_of(networks.get(binding.datapath, "")):
                found.setdefault(binding.datapath, []).append(uuid)
        missing = {datapath for datapath in networks if not found.get(datapath)}
        new, self._looked_up = missing - self._looked_up, missing
        if len(new) > MOST_SELECTS:
            new = set()
        for datapath in new:
            where = [*by_uuid("datapath", [datapath]), ["type", "==", "localport"]]
            self.database.select(
                datapath, "Port_Binding", [*where, by_localport(networks[datapath])]
            )
        known = by_uuid("_uuid", sorted({uuid for uuids in found.values() for uuid in uuids}))
        return known + [by_localport(networks[datapath]) for datapath in sorted(missing - new)]


def _note(known: dict[str, Any], updates: dict[str, Any], uuid: str, value: Any) -> None:
    if known.get(uuid) != value:
        updates[uuid] = value
        if value is None:
            del known[uuid]
        else:
            known[uuid] = value
