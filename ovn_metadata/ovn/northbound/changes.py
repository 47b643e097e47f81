"""What a plan consists of: changes, with their OVSDB operations (RFC 7047), and problems."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ovn_metadata.ovn.northbound.rows import Row

Operation = dict[str, Any]
Action = Literal["add", "update", "remove"]
Item = Literal["localport", "addresses", "route", "policy"]
Kind = Literal["switch", "port", "dhcp-options", "router"]

_row_numbers = itertools.count()  # plans are joined, so each new row has a name of its own


@dataclass(frozen=True)
class Subject:
    """The operator's row that a change or a problem is about."""

    kind: Kind
    name: str
    uuid: str

    @classmethod
    def of(cls, kind: Kind, row: Row) -> Subject:
        return cls(kind, row.label, row.uuid)

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Change:
    subject: Subject
    action: Action
    item: Item
    detail: str

    @staticmethod
    def action_for(found: object, wanted: object) -> Action:
        return "add" if found is None else "remove" if wanted is None else "update"

    def __str__(self) -> str:
        return f"{self.subject}: {self.action} {self.item} {self.detail}"


@dataclass(frozen=True)
class Problem:
    """An error, which needs the operator, or a warning about a limit or a choice of theirs."""

    subject: Subject
    level: Literal["error", "warning"]
    message: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.message}"


@dataclass
class Plan:
    """Changes, and the one transaction that makes them all.

    Being one transaction, it never leaves a route that leads to an address we do not hold.
    """

    changes: list[Change] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    guards: list[Operation] = field(default_factory=list)
    writes: list[Operation] = field(default_factory=list)

    def extend(self, other: Plan) -> None:
        self.changes += other.changes
        self.problems += other.problems
        self.guards += other.guards
        self.writes += other.writes

    def error(self, subject: Subject, message: str) -> None:
        self.problems.append(Problem(subject, "error", message))

    def warn(self, subject: Subject, message: str) -> None:
        self.problems.append(Problem(subject, "warning", message))

    def require(self, table: str, row: Row, **columns: Any) -> None:
        """Fail the transaction unless the row still has these values."""
        self._wait(_on(table, row), list(columns), [_encode_all(columns)])

    def require_children(self, table: str, row: Row, **columns: Iterable[Row]) -> None:
        """Fail the transaction unless the row still refers to these rows and no others."""
        self.require(
            table,
            row,
            **{
                name: tuple(["uuid", child.uuid] for child in children)
                for name, children in columns.items()
            },
        )

    def require_only(self, table: str, rows: Iterable[Row], column: str, value: str) -> None:
        """Fail the transaction unless these rows, and no others, have that value."""
        expected = [{"_uuid": ["uuid", row.uuid]} for row in rows]
        self._wait({"table": table, "where": [[column, "==", value]]}, ["_uuid"], expected)

    def _wait(self, selection: Operation, columns: list[str], rows: list[Any]) -> None:
        wait = {"op": "wait", "timeout": 0, "until": "==", "columns": columns, "rows": rows}
        self.guards.append(selection | wait)

    def insert(self, table: str, parent: Row, column: str, child_table: str, **row: Any) -> None:
        name = f"row{next(_row_numbers)}"
        self.writes.append(
            {"op": "insert", "table": child_table, "uuid-name": name, "row": _encode_all(row)}
        )
        self._mutate(table, parent, [column, "insert", ["named-uuid", name]])

    def detach(self, table: str, parent: Row, column: str, child: Row) -> None:
        """Drop a reference; the server deletes a row that nothing refers to."""
        self._mutate(table, parent, [column, "delete", ["uuid", child.uuid]])

    def update(self, table: str, row: Row, **columns: Any) -> None:
        self.writes.append({**_on(table, row), "op": "update", "row": _encode_all(columns)})

    def set_keys(self, table: str, row: Row, column: str, keys: Mapping[str, str | None]) -> None:
        """Set some keys of a map and leave the others; None deletes one."""
        values = {key: value for key, value in keys.items() if value is not None}
        self._mutate(
            table,
            row,
            [column, "delete", _encode(tuple(keys))],
            [column, "insert", _encode(values)],
        )

    def _mutate(self, table: str, row: Row, *mutations: list[Any]) -> None:
        self.writes.append({**_on(table, row), "op": "mutate", "mutations": list(mutations)})


def _on(table: str, row: Row) -> Operation:
    return {"table": table, "where": [["_uuid", "==", ["uuid", row.uuid]]]}


def _encode_all(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode(value) for name, value in columns.items()}


def _encode(value: Any) -> Any:
    if isinstance(value, Mapping):
        return ["map", [list(pair) for pair in value.items()]]
    return ["set", list(value)] if isinstance(value, tuple) else value
