"""Plans a row at a time, and plans a row again only when something that it looked at has changed.

Planning is a list of steps, each for one type of row. A step may `state` facts, which later steps
`get`. What each run of a step got is recorded, so a change costs work only for the rows that it
concerns, however large the database is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from types import UnionType
from typing import Any, Generic, TypeVar

from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.rows import Row

V = TypeVar("V")


class Kind(Generic[V]):
    """A kind of fact, whose values are of type V."""


Steps = Sequence[tuple[type[Row] | UnionType, Callable[[Any, "Run"], None]]]
_Key = tuple[Kind[Any], Hashable]
_RunId = tuple[int, str]  # a step's place in the list, and a row's UUID

_ROW: Kind[Row] = Kind()
_READ: Kind[bool] = Kind()  # by a kind and a key: to have read a fact is itself a fact


@dataclass(kw_only=True)
class Run(Plan):
    """One step's plan for one row, with the facts that it has stated. No value is None."""

    facts: Facts
    stated: dict[_Key, Any] = field(default_factory=dict)

    def get(self, kind: Kind[V], key: Hashable) -> list[V]:
        """Return what each earlier run has stated under a key, in no order."""
        self.state(_READ, (kind, key), True)
        return list(self.facts.values.get((kind, key), {}).values())

    def row(self, uuid: str) -> Any:
        """Return another row, or None."""
        self.state(_READ, (_ROW, uuid), True)
        return self.facts.rows.get(uuid)

    def state(self, kind: Kind[V], key: Hashable, value: V) -> None:
        self.stated[kind, key] = value


class Facts:
    """The rows, the facts that steps have stated, and which runs have read each."""

    def __init__(self, steps: Steps) -> None:
        self.rows: dict[str, Row] = {}
        self.values: dict[_Key, dict[_RunId, Any]] = defaultdict(dict)
        self._steps = steps
        self._stated: dict[_RunId, dict[_Key, Any]] = {}
        self._plans: dict[_RunId, Plan] = {}  # but for the empty ones
        self._due: list[set[str]] = [set() for _ in steps]

    def put(self, uuid: str, row: Row | None) -> None:
        """Take in a row that may have come, changed or gone."""
        before = self.rows.pop(uuid, None)
        if row:
            self.rows[uuid] = row
        if row != before:
            self._rerun_readers((_ROW, uuid))
            for (row_type, _), due in zip(self._steps, self._due, strict=True):
                if isinstance(row or before, row_type):
                    due.add(uuid)

    def plan(self) -> Plan:
        """Return the plan for the whole database."""
        for place, due in enumerate(self._due):
            for uuid in due:
                self._run(place, uuid)
            due.clear()
        whole = Plan()
        for run in sorted(self._plans, key=lambda run: (run[0], self.rows[run[1]].name, run[1])):
            for name, joined in vars(whole).items():
                joined.extend(getattr(self._plans[run], name))
        return whole

    def _run(self, place: int, uuid: str) -> None:
        run, name = Run(facts=self), (place, uuid)
        before = self._stated.get(name, {})
        if row := self.rows.get(uuid):
            self._steps[place][1](row, run)
            self._stated[name] = run.stated
        else:
            self._stated.pop(name, None)
        self._plans.pop(name, None)
        if run.changes or run.problems:
            self._plans[name] = run
        for key in before | run.stated:
            if key in run.stated:
                self.values[key][name] = run.stated[key]
            elif len(self.values[key]) > 1:
                del self.values[key][name]
            else:
                del self.values[key]
            if before.get(key) != run.stated.get(key):
                self._rerun_readers(key)

    def _rerun_readers(self, key: _Key) -> None:
        for place, uuid in self.values.get((_READ, key), ()):
            self._due[place].add(uuid)
