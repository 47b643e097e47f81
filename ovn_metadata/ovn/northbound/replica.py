"""Turns the IDL's rows, which change under a reader, into frozen values."""

from __future__ import annotations

import dataclasses
import itertools
from collections import defaultdict
from typing import Any
from uuid import UUID

from ovn_metadata.ovn.northbound import rows
from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.facts import Facts, Steps
from ovn_metadata.ovn.northbound.rows import Row
from ovn_metadata.ovs.database import Tables
from ovn_metadata.system.compat import atoms, references, string_map

_CHILDREN: dict[type[Row], list[type[Row]]] = {
    rows.Switch: [rows.SwitchPort, rows.Balancer],
    rows.Router: [rows.RouterPort, rows.StaticRoute, rows.Policy, rows.Nat, rows.Balancer],
    rows.BalancerGroup: [rows.Balancer],
}
# The database skips those that are no columns, or that its version of the schema lacks.
COLUMNS = {
    kind.table: sorted({*vars(kind()), *(child.column for child in _CHILDREN.get(kind, ()))})
    for kind in Row.__subclasses__()
}


class Replica:
    """Follows one dump of the database. It looks only at the rows that have `changed`."""

    def __init__(self, tables: Tables, steps: Steps) -> None:
        self._tables, self._facts = tables, Facts(steps)
        self.changed = defaultdict(set, {name: set(each.rows) for name, each in tables.items()})
        self._children: dict[tuple[UUID, str], set[Any]] = {}  # by row and column
        self._parents: dict[UUID, set[UUID]] = defaultdict(set)

    def plan(self) -> Plan:
        for kind, children in _CHILDREN.items():
            for uuid, child in itertools.product(self.changed[kind.table], children):
                self.changed[child.table] |= self._follow_children(kind.table, uuid, child.column)
        for uuid in self.changed[rows.SwitchPort.table]:  # a switch's value holds its ports
            self.changed[rows.Switch.table].update(self._parents.get(uuid, ()))
        for kind in Row.__subclasses__():  # ports come before switches
            for uuid in self.changed[kind.table]:
                self._facts.put(str(uuid), self._freeze(kind, uuid))
        self.changed.clear()
        return self._facts.plan()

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

    def _freeze(self, kind: type[Row], uuid: UUID) -> Row | None:
        table = self._tables[kind.table]
        if not (row := table.rows.get(uuid)):
            return None
        fields = [field for field in dataclasses.fields(kind) if field.name in table.columns]
        values = {field.name: _value(row, field) for field in fields}
        if kind is rows.Switch:
            ports = map(self._facts.rows.__getitem__, values["ports"])
            values["ports"] = tuple(sorted(ports, key=lambda port: port.name))
        elif kind is rows.Router:
            values["has_nexthops"] = "nexthops" in self._tables[rows.Policy.table].columns
            values["has_tables"] = "route_table" in self._tables[rows.StaticRoute.table].columns
        parents = tuple(sorted(map(str, self._parents.get(uuid, ()))))
        return kind(uuid=str(uuid), parents=parents, **values)


def _value(row: Any, field: dataclasses.Field[Any]) -> Any:
    """Return a column as its field's type: a map, a tuple of texts, or one value."""
    if field.default_factory is dict:
        return string_map(row, field.name)
    members = references(row, field.name)
    if field.default == ():
        return tuple(sorted(map(str, members)))
    return members[0] if members else field.default
