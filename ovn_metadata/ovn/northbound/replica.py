"""Turns the IDL's rows, which change under a reader, into frozen values."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from ovn_metadata.ovn.northbound import rows
from ovn_metadata.ovn.northbound.rows import Row
from ovn_metadata.ovs.database import Changes, Tables
from ovn_metadata.system.compat import atoms, references, string_map

_SWITCH, _PORT, _ROUTER = "Logical_Switch", "Logical_Switch_Port", "Logical_Router"
_ROUTES, _POLICIES = "Logical_Router_Static_Route", "Logical_Router_Policy"
_TYPES: dict[str, type[Row]] = {
    _SWITCH: rows.Switch,
    _PORT: rows.SwitchPort,
    "DHCP_Options": rows.DhcpOptions,
    _ROUTER: rows.Router,
    "Logical_Router_Port": rows.RouterPort,
    _ROUTES: rows.StaticRoute,
    _POLICIES: rows.Policy,
    "NAT": rows.Nat,
    "Load_Balancer": rows.Balancer,
    "Load_Balancer_Group": Row,
}
# By table and column, the table of a row's children.
_CHILDREN = {
    _SWITCH: {"ports": _PORT, "load_balancer": "Load_Balancer"},
    _ROUTER: {
        "ports": "Logical_Router_Port",
        "static_routes": _ROUTES,
        "policies": _POLICIES,
        "nat": "NAT",
        "load_balancer": "Load_Balancer",
    },
    "Load_Balancer_Group": {"load_balancer": "Load_Balancer"},
}
# The database skips those that are no columns, or that its version of the schema lacks.
COLUMNS = {
    table: sorted({*(field.name for field in dataclasses.fields(kind)), *_CHILDREN.get(table, ())})
    for table, kind in _TYPES.items()
}


class Replica:
    """Follows one dump of the database. It looks only at the rows that have changed."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._changed = defaultdict(set, {name: set(each.rows) for name, each in tables.items()})
        self._children: dict[tuple[UUID, str], set[Any]] = {}  # by row and column
        self._parents: dict[UUID, set[UUID]] = defaultdict(set)
        self._ports: dict[UUID, Row] = {}

    def note(self, changes: Changes) -> None:
        for table, uuids in changes.items():
            self._changed[table] |= uuids

    def take(self) -> Iterator[tuple[str, Row | None]]:
        """Yield by UUID each row that may differ, or None if it has gone."""
        for table, columns in _CHILDREN.items():
            for uuid in self._changed[table]:
                for column, child_table in columns.items():
                    self._changed[child_table] |= self._follow_children(table, uuid, column)
        for uuid in self._changed.pop(_PORT, ()):  # a switch's value holds its ports
            self._ports.pop(uuid, None)
            self._changed[_SWITCH].update(self._parents.get(uuid, ()))
        for table, uuids in self._changed.items():
            for uuid in uuids:
                yield (
                    str(uuid),
                    self._freeze(table, uuid) if uuid in self._tables[table].rows else None,
                )
        self._changed.clear()

    def _follow_children(self, table: str, uuid: UUID, column: str) -> set[UUID]:
        """Return the children that came or went."""
        row, before = self._tables[table].rows.get(uuid), self._children.pop((uuid, column), set())
        if now := atoms(row, column) if row else set():
            self._children[uuid, column] = now
        moved = {atom.value for atom in now ^ before}
        for child in moved:
            self._parents[child] ^= {uuid}
            if not self._parents[child]:
                del self._parents[child]
        return moved

    def _freeze(self, table: str, uuid: UUID) -> Row:
        row, columns = self._tables[table].rows[uuid], self._tables[table].columns
        fields = [field for field in dataclasses.fields(_TYPES[table]) if field.name in columns]
        values = {field.name: _value(row, field) for field in fields if field.name != "ports"}
        if table == _SWITCH:
            ports = references(row, "ports")
            self._ports |= {it: self._freeze(_PORT, it) for it in ports if it not in self._ports}
            values["ports"] = tuple(
                sorted(map(self._ports.__getitem__, ports), key=lambda it: it.name)
            )
        elif table == _ROUTER:
            values["has_nexthops"] = "nexthops" in self._tables[_POLICIES].columns
            values["has_route_tables"] = "route_table" in self._tables[_ROUTES].columns
        parents = tuple(sorted(map(str, self._parents.get(uuid, ()))))
        return _TYPES[table](uuid=str(uuid), parents=parents, **values)


def _value(row: Any, field: dataclasses.Field[Any]) -> Any:
    """Return a column as its field's type: a map, a tuple of texts, or one value."""
    if field.default_factory is dict:
        return string_map(row, field.name)
    members = references(row, field.name)
    if field.default == ():
        return tuple(sorted(map(str, members)))
    return members[0] if members else field.default
