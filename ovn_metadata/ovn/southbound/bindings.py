"""The southbound's rows that concern this host, copied into values.

The rows are asked for in stages: our Chassis by name; the ports bound or migrating to it; their
datapaths; and each one's metadata localport. A clause on `datapath` would bring every remote port
of a large network, so there is none.

At each change of a condition the server goes through the whole table, and serves nobody meanwhile.
That is quick only if every clause is `==`. So a localport is looked up once, and then followed by
its UUID; a clause on its device id stands only while it is not known.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple
from uuid import UUID

from ovn_metadata import model
from ovn_metadata.config import Remote
from ovn_metadata.ovn import DYNAMIC_ADDRESSES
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


class LocalBinding(NamedTuple):
    """A binding that concerns this host. The source fills in the last two fields."""

    binding: Binding
    network: str
    plug_id: str = ""
    why_pending: str = ""  # why its guest has to wait


class Updates(NamedTuple):
    """What has changed in the southbound, and how complete our view of it is."""

    bindings: dict[str, LocalBinding | None]  # by row; None for one that is gone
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
        self._on_change = on_change
        self._lock = threading.Lock()
        self._updates, self._has_settled = Updates({}), False
        self._name = self._chassis = ""  # our chassis's name and row
        self._bindings: dict[UUID, Binding] = {}
        self._networks: dict[str, str] = {}  # by datapath
        self._watched: object = None  # what the conditions were last made from
        self._port_clauses: set[str] = set()
        self._looked_up: set[str] = set()  # datapaths whose localport is missing, and was asked for
        self._has_shared_ports = False

    def set_chassis_name(self, name: str) -> None:
        if name != self._name:
            self._name = name
            self.database.ping()  # the conditions are changed in the connection's thread

    def search(self) -> None:
        """Look for a late binding: on a server that is ahead, and among several chassis."""
        self.database.compare_servers()
        if self._chassis and self.database.has_column("Port_Binding", "additional_chassis"):
            ours = ["uuid", self._chassis]
            where = [["additional_chassis", operator, ours] for operator in ("includes", "!=")]
            self.database.select(_SHARED, "Port_Binding", where)

    def take_updates(self) -> Updates | None:
        """Return what has changed since the last call; None until there has been a full view."""
        with self._lock:
            self._has_settled |= self._updates.settled
            if not self._has_settled:
                return None
            updates, self._updates = self._updates, self._updates._replace(bindings={})
            return updates

    def _copy(self) -> None:
        database, name = self.database, self._name
        with self._lock:
            if database.live:
                self._copy_rows(database.tables, database.take_changes(), name)
            if database.settled:
                self._watch(name, database.take_selected())
            is_settled = database.settled and bool(name)
            heard_at = database.heard_at if database.live else 0
            self._updates = Updates(self._updates.bindings, self._chassis, is_settled, heard_at)
        self._on_change()

    def _copy_rows(self, tables: Tables, changes: Changes | None, name: str) -> None:
        ports, datapaths = tables["Port_Binding"].rows, tables["Datapath_Binding"].rows
        ours = (str(row.uuid) for row in tables["Chassis"].rows.values() if row.name == name)
        before, self._chassis = self._chassis, next(ours, "")
        if changes is None or before != self._chassis:
            changes = {"Port_Binding": {*ports, *self._bindings}, "Datapath_Binding": {*datapaths}}
            self._networks, self._watched = {}, None
        changed = set(changes.get("Port_Binding", ()))
        for uuid in changed:
            self._bindings.pop(uuid, None)
            if (row := ports.get(uuid)) and self._concerns_us(row):
                self._bindings[uuid] = binding_of(row)
        if renewed := {
            str(uuid): datapaths.get(uuid) for uuid in changes.get("Datapath_Binding", ())
        }:
            networks = {uuid: network_id_of(row) if row else "" for uuid, row in renewed.items()}
            self._networks = {uuid: id for uuid, id in (self._networks | networks).items() if id}
            changed.update(
                uuid for uuid, each in self._bindings.items() if each.datapath in renewed
            )
        for uuid in changed:
            binding = self._bindings.get(uuid)
            network = binding and self._networks.get(binding.datapath)
            local = LocalBinding(binding, network) if binding and network else None
            self._updates.bindings[str(uuid)] = local

    def _concerns_us(self, row: Any) -> bool:
        return row.type == "localport" or (
            row.type in GUEST_TYPES and self._chassis in holders_of(row)
        )

    def _watch(self, name: str, selected: dict[str, list[str]]) -> None:
        """Ask for the next stage. Call it only when the last one has arrived."""
        datapaths = {each.datapath for each in self._bindings.values() if each.type != "localport"}
        localports = {
            uuid: each for uuid, each in self._bindings.items() if each.type == "localport"
        }
        needs = (name, datapaths, self._networks, localports)
        if needs == self._watched and not selected:
            return
        self._watched = None if selected else needs  # what a select found may be gone by now
        for table in ("Chassis", "Chassis_Private"):
            self.database.watch(table, [["name", "==", name]])
        self.database.watch("Datapath_Binding", by_uuid("_uuid", sorted(datapaths - {""})))
        self._has_shared_ports |= bool(selected.pop(_SHARED, None))
        operators = ("==", "includes" if self._has_shared_ports else "==")
        clauses = [
            [column, operator, ["uuid", self._chassis]]
            for column, operator in zip(_CHASSIS_COLUMNS, operators, strict=True)
            if self._chassis and self.database.has_column("Port_Binding", column)
        ]
        for uuid, binding in localports.items():
            if binding.device_id == model.namespace_of(self._networks.get(binding.datapath, "")):
                selected.setdefault(binding.datapath, []).append(str(uuid))
        clauses += self._localport_clauses(datapaths & self._networks.keys(), selected)
        # A clause that is no longer needed costs next to nothing, and goes with the next change.
        if not (texts := set(map(str, clauses))) <= self._port_clauses:
            self._port_clauses = texts
            self.database.watch("Port_Binding", clauses)

    def _localport_clauses(self, datapaths: set[str], found: dict[str, list[str]]) -> list[Any]:
        """Return the clauses for these datapaths' localports, and look up those that are new."""
        missing = {
            each: by_localport(self._networks[each]) for each in datapaths if not found.get(each)
        }
        new, self._looked_up = missing.keys() - self._looked_up, set(missing)
        for datapath in new if len(new) <= MOST_SELECTS else ():
            where = [*by_uuid("datapath", [datapath]), ["type", "==", "localport"]]
            self.database.select(datapath, "Port_Binding", [*where, missing.pop(datapath)])
        known = {uuid for datapath in datapaths for uuid in found.get(datapath, ())}
        return [*by_uuid("_uuid", known), *missing.values()]
