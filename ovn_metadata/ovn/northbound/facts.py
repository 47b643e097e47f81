"""Plans a row at a time, and plans a row again only when something that it looked at has changed.

Planning is a list of steps, each for one type of row. A step may `state` facts, which later steps
`get`. What each run of a step got is recorded, so a change costs work only for the rows that it
concerns, however large the database is.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from types import UnionType
from typing import Any, Generic, TypeVar

from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.rows import Row

V = TypeVar("V")


class Kind(Generic[V]):
    """A kind of fact, whose values are of type V."""


Step = Callable[[Any, "Facts", Plan], None]
Steps = Sequence[tuple[type[Row] | UnionType, Step]]
_Key = tuple[Kind[Any], Hashable]
_Run = tuple[int, str]  # a step's place in the list, and a row's UUID

_ROW: Kind[Any] = Kind()
_GIVEN = -1  # in place of a step, for what comes from outside


class Facts:
    """The rows, the facts that steps have stated, and which runs have read each."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._rows: dict[str, Row] = {}
        self._values: dict[_Key, dict[_Run, Any]] = defaultdict(dict)
        self._readers: dict[_Key, set[_Run]] = defaultdict(set)
        self._stated: dict[_Run, dict[_Key, Any]] = {}
        self._read: dict[_Run, set[_Key]] = {}
        self._plans: dict[_Run, Plan] = {}  # but for the empty ones
        self._due: list[set[str]] = [set() for _ in steps]
        self._stating: dict[_Key, Any] = {}
        self._reading: set[_Key] = set()

    def get(self, kind: Kind[V], key: Hashable = ()) -> list[V]:
        """In a step: return what each earlier run has stated under a key, in no order."""
        self._reading.add((kind, key))
        return list(self._values.get((kind, key), {}).values())

    def row(self, uuid: str) -> Any:
        """In a step: return another row, or None."""
        return next(iter(self.get(_ROW, uuid)), None)

    def state(self, kind: Kind[V], key: Hashable, value: V) -> None:
        self._stating[kind, key] = value

    def give(self, kind: Kind[V], value: V) -> None:
        """Set a fact that has no key, from outside."""
        self._restate((_GIVEN, repr(kind)), {(kind, ()): value})

    def put(self, uuid: str, row: Row | None) -> None:
        """Take in a row that may have come, changed or gone."""
        before = self._rows.pop(uuid, None)
        if row:
            self._rows[uuid] = row
        if row != before:
            self._restate((_GIVEN, uuid), {(_ROW, uuid): row} if row else {})
            for (row_type, _), due in zip(self._steps, self._due, strict=True):
                if isinstance(row or before, row_type):
                    due.add(uuid)

    def plan(self) -> Plan:
        """Return the plan for the whole database."""
        for place, due in enumerate(self._due):
            for uuid in due:
                self._run((place, uuid))
            due.clear()
        whole = Plan()
        for run in sorted(self._plans, key=lambda run: (run[0], self._rows[run[1]].name, run[1])):
            whole.extend(self._plans[run])
        return whole

    def _run(self, run: _Run) -> None:
        self._stating, self._reading, plan = {}, set(), Plan()
        if row := self._rows.get(run[1]):
            self._steps[run[0]][1](row, self, plan)
        for key in self._read.pop(run, set()) - self._reading:
            self._readers[key].remove(run)
            if not self._readers[key]:
                del self._readers[key]
        for key in self._reading:
            self._readers[key].add(run)
        if self._reading:
            self._read[run] = self._reading
        self._restate(run, self._stating)
        self._plans.pop(run, None)
        if plan.changes or plan.problems:
            self._plans[run] = plan

    def _restate(self, run: _Run, stated: dict[_Key, Any]) -> None:
        before = self._stated.pop(run, {})
        if stated:
            self._stated[run] = stated
        for key in before.keys() | stated.keys():
            if key not in stated:
                del self._values[key][run]
                if not self._values[key]:
                    del self._values[key]
            elif key in before and before[key] == stated[key]:
                continue
            else:
                self._values[key][run] = stated[key]
            for place, uuid in self._readers.get(key, ()):
                self._due[place].add(uuid)
