"""What a plan consists of: changes, with their OVSDB operations (RFC 7047), and problems."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal

from ovn_metadata.ovn.northbound.rows import Row

Operation = dict[str, Any]
Level = Literal["error", "warning"]

_row_numbers = itertools.count()  # plans are joined, so each new row has a name of its own


@dataclass(frozen=True)
class Subject:
    """The operator's row that a change or a problem is about."""

    kind: str
    name: str
    uuid: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


@dataclass(frozen=True)
class Change:
    subject: Subject
    action: str  # add, update or remove
    item: str  # localport, addresses, route or policy
    detail: str

    def __str__(self) -> str:
        return f"{self.subject}: {self.action} {self.item} {self.detail}"


@dataclass(frozen=True)
class Problem:
    """An error, which needs the operator, or a warning about a limit or a choice of theirs."""

    subject: Subject
    level: Level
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

    def error(self, row: Row, message: str, level: Level = "error") -> None:
        self.problems.append(Problem(Subject(row.kind, row.label, row.uuid), level, message))

    def warn(self, row: Row, message: str) -> None:
        self.error(row, message, "warning")

    def change(self, row: Row, found: object, wanted: object, item: str, detail: str) -> None:
        """Record a change from `found` to `wanted`, of which either may be None."""
        action = "add" if found is None else "remove" if wanted is None else "update"
        self.changes.append(Change(Subject(row.kind, row.label, row.uuid), action, item, detail))

    def require(self, row: Row, **columns: Any) -> None:
        """Fail the transaction unless the row still has these values."""
        self.require_rows(_on(row), list(columns), [columns])

    def require_rows(self, selection: Operation, columns: list[str], rows: list[Any]) -> None:
        """Fail the transaction unless these rows, and no others, are selected."""
        wait = {"op": "wait", "timeout": 0, "until": "==", "columns": columns}
        self.guards.append(selection | wait | {"rows": list(map(_encode_all, rows))})

    def insert(self, parent: Row, row: Row) -> None:
        """Add a child, with the columns that are not at their defaults."""
        name = f"row{next(_row_numbers)}"
        columns = {key: it for key, it in vars(row).items() if it != getattr(type(row), key, {})}
        self.writes.append(
            {"op": "insert", "table": row.table, "uuid-name": name, "row": _encode_all(columns)}
        )
        self._mutate(parent, row.column, "insert", ["named-uuid", name])

    def detach(self, parent: Row, child: Row) -> None:
        """Drop a reference; the server deletes a row that nothing refers to."""
        self._mutate(parent, child.column, "delete", child)

    def update(self, row: Row, **columns: Any) -> None:
        """Set columns, unless they have changed meanwhile. Of a map, set keys; None deletes one."""
        self.require(row, **{name: getattr(row, name) for name in columns})
        for name, value in columns.items():
            if isinstance(value, dict):
                self._mutate(row, name, "delete", tuple(value))
                self._mutate(row, name, "insert", value)
            else:
                self.writes.append(_on(row) | {"op": "update", "row": {name: _encode(value)}})

    def _mutate(self, row: Row, column: str, how: str, value: Any) -> None:
        mutation = [column, how, _encode(value)]
        self.writes.append(_on(row) | {"op": "mutate", "mutations": [mutation]})


def _on(row: Row) -> Operation:
    return {"table": row.table, "where": [["_uuid", "==", _encode(row)]]}


def _encode_all(columns: dict[str, Any]) -> dict[str, Any]:
    return {name: _encode(value) for name, value in columns.items()}


def _encode(value: Any) -> Any:
    if isinstance(value, Row):
        return ["uuid", value.uuid]
    if isinstance(value, dict):
        return ["map", [[key, text] for key, text in value.items() if text is not None]]
    return ["set", list(map(_encode, value))] if isinstance(value, tuple) else value
