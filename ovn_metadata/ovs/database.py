"""A replica of chosen rows and columns of an OVSDB database, kept by ovsdbapp.

Rows change in the connection's thread, under a lock. Read them in `on_change`, which is called with
that lock held, or inside `read()`, and copy what is needed into values of your own.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from uuid import UUID

from ovsdbapp import exceptions
from ovsdbapp.backend.ovs_idl import command, connection, idlutils, transaction

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs import failover, session
from ovn_metadata.system import compat, watcher
from ovn_metadata.system.backoff import Backoff
from ovn_metadata.system.log_once import LogOnce

LOG = logging.getLogger(__name__)

# The IDL can be stuck for good: on a schema that lost a column, or on a rebuilt raft cluster,
# whose low log index it takes for stale data. After this long it is replaced by a new one.
START_AFRESH_AFTER_S = 15
CATCH_UP_S = 1
ASK_LEADER_S = 3

_NOT_YET = "not connected yet"

T = TypeVar("T")
Clauses = Sequence[Sequence[Any]]  # ORed, such as [["name", "==", "x"]]; [] matches nothing
Tables = Mapping[str, Any]  # tables[name].rows maps a UUID to its row
Changes = Mapping[str, set[UUID]]


class _Edit(command.BaseCommand):  # type: ignore[misc]
    """A function as one of ovsdbapp's commands."""

    def __init__(self, link: Any, edit: Callable[[Any, Tables], object]) -> None:
        super().__init__(link)
        self._edit = edit

    def run_idl(self, txn: Any) -> None:
        self.result = self._edit(txn, txn.idl.tables)


class Database:
    """A replica that connects in the background, for as long as it takes, and after every loss.

    `columns` names what to replicate; tables and columns that the server's schema lacks are left
    out. `conditions` limits the first dump; a table without one is replicated whole.
    `fails_over` is for a small replica: a member is silent while it composes a large dump, too.
    With `asks_leader`, a cluster's leader has to confirm each ping and `catch_up_with_server`.
    """

    def __init__(
        self,
        remote: Remote,
        schema: str,
        columns: Mapping[str, Sequence[str]],
        *,
        on_change: Callable[[], None] = lambda: None,
        conditions: Mapping[str, Clauses] | None = None,
        fails_over: bool = False,
        asks_leader: bool = False,
    ) -> None:
        self.remote, self.schema = remote, schema
        self.problem = _NOT_YET  # empty while `live`
        self._columns, self._on_change, self._fails_over = columns, on_change, fails_over
        self._conditions = dict(conditions or {})
        self.position = session.Position()  # no server that is behind it is believed
        self._link: Any = None
        self._failover: failover.Failover | None = None
        self._replicated: dict[str, list[str]] = {}
        self._lock, self._progress = threading.RLock(), threading.Condition()
        self._asks_leader, self._closed = asks_leader, False
        self._lost_at = math.inf  # the connection's first loss since the schema was fetched
        self._task = watcher.Task(self._maintain)
        self._backoff = Backoff(0.1, session.longest_pause_s(remote))
        self._log = LogOnce(LOG)

    def __str__(self) -> str:
        return f"{self.schema} at {self.remote}"

    def start(self) -> None:
        self._task.wake()

    def close(self) -> None:
        self._closed = True
        self._task.wake()

    @property
    def server(self) -> str:
        """The address of the server in use; empty unless `live`."""
        return str(self._link.idl.server) if self.live else ""

    @property
    def live(self) -> bool:
        """Whether the replica is loaded, and follows the server."""
        return not self.problem

    @property
    def has_failed(self) -> bool:
        """Whether it is not live for a known cause, rather than just not yet."""
        return self.problem not in ("", _NOT_YET)

    @property
    def settled(self) -> bool:
        """Whether it is live, has the rows of the latest conditions, and awaits no `select`."""
        return self.live and self._link.idl.conditions_acked() and not self._link.idl.selects

    @property
    def heard_at(self) -> float:
        """Nothing that the server knew before this moment, by `time.monotonic`, is missing."""
        return float(self._link.idl.heard_at) if self._link else 0.0

    def wait_until_settled(self, timeout_s: float) -> None:
        self._await(lambda: self.settled, timeout_s)

    @property
    def tables(self) -> Tables:
        tables: Tables = self._link.idl.tables
        return tables

    @contextlib.contextmanager
    def read(self) -> Iterator[Tables]:
        """Hold the rows still. Waits for a running transaction."""
        if not self._link:
            raise DatabaseError(f"no answer from {self}: {self.problem}")
        with self._lock:
            yield self.tables

    def has_column(self, table: str, column: str) -> bool:
        return table in self.tables and column in self.tables[table].columns

    def take_changes(self) -> Changes | None:
        """In `on_change`: the rows that came, changed or went. None after a dump: any may have."""
        idl: session.Idl = self._link.idl
        changes, idl.changes = idl.changes, defaultdict(set)
        return changes

    def watch(self, table: str, clauses: Clauses) -> None:
        """Replace a table's condition. `settled` is false until the server has followed."""
        self._conditions[table] = clauses
        with self._lock:
            if self._link and table in self.tables:
                self._link.idl.cond_change(table, [list(clause) for clause in clauses])
                if self._link.idl.cond_changed:
                    self._link.idl.wake()

    def select(self, key: str, table: str, where: Clauses) -> None:
        """Ask once which rows match all the clauses. A lost connection drops the question."""
        if self.live:
            operation = {"op": "select", "table": table, "where": where, "columns": ["_uuid"]}
            self._link.idl.selects.setdefault(key, operation)
            self._link.idl.wake()

    def take_selected(self) -> dict[str, list[str]]:
        """In `on_change`: the UUIDs that each `select` has found since the last call, by key."""
        idl: session.Idl = self._link.idl
        selected, idl.selected = idl.selected, {}
        return selected

    def ping(self) -> None:
        """Ask for a reply, which advances `heard_at` to now or later, and calls `on_change`."""
        if self._link:
            self._link.idl.ping()
            self._expect_reply()

    def compare_servers(self) -> None:
        """Change to another member if it is ahead of ours. For when an expected row is late."""
        if self._failover:
            self._failover.compare()

    def catch_up(self) -> None:
        """Return once `on_change` has seen all that had reached us before this call."""
        if self.live:
            idl, asked_at = self._link.idl, time.monotonic()
            idl.wake()
            self._await(lambda: idl.drained_at >= asked_at or not self.live, CATCH_UP_S)

    def catch_up_with_server(self) -> None:
        """Return once `on_change` has seen all that was committed before this call."""
        self.wait_until_settled(CATCH_UP_S)
        idl, asked_at = self._link.idl, time.monotonic()
        idl.ping()
        timeout_s = ASK_LEADER_S if self._asks_leader else CATCH_UP_S
        self._await(lambda: idl.answered_at >= asked_at and self.live, timeout_s)

    def _await(self, is_done: Callable[[], bool], timeout_s: float) -> None:
        with self._progress:
            if not self._progress.wait_for(is_done, timeout_s):
                cause = self.problem or self._link.idl.unconfirmed or "timed out"
                raise DatabaseError(f"no answer from {self}: {cause}")

    def transact(self, edit: Callable[[Any, Tables], T]) -> T:
        """Run `edit(txn, tables)` on the rows, commit, and return its result.

        It runs again if a column on which it called `row.verify` has changed meanwhile.
        """
        if not self.live:
            raise DatabaseError(f"cannot write to {self}: {self.problem}")
        link = self._link
        pending = transaction.Transaction(link, link, check_error=True, log_errors=False)
        step = pending.add(_Edit(link, edit))
        link.idl.writers[pending] = time.monotonic()
        self._expect_reply()
        try:
            pending.commit()
        except (RuntimeError, exceptions.TimeoutException) as error:
            raise DatabaseError(f"a transaction on {self} failed: {error}") from None
        finally:
            del link.idl.writers[pending]
        result: T = step.result
        return result

    def _expect_reply(self) -> None:
        if self._failover:
            self._failover.task.wake(failover.ANSWER_S)

    def _maintain(self) -> float | None:
        """Make an IDL, and replace it once it is stuck or the schema has gained our columns."""
        if self._closed:
            self._retire()
            return None
        try:
            if not self._link or self._link.idl.is_retired:
                self._connect(*session.find_member(self.remote, self.schema))
                self._backoff.reset()
            if self._link.idl.is_monitoring:
                if self._lost_at == math.inf or not self._has_new_columns():
                    return None
            elif (left_s := self._lost_at + START_AFRESH_AFTER_S - time.monotonic()) > 0:
                return min(left_s, START_AFRESH_AFTER_S)
            self._retire()
            return 0
        except (DatabaseError, exceptions.TimeoutException, OSError) as error:
            self._retire()
            self._after_run(str(error) or "timed out")
            return self._backoff.next_s()

    def _has_new_columns(self) -> bool:
        self._lost_at = math.inf
        with contextlib.suppress(DatabaseError):  # then another loss follows
            schema = session.fetch_schema(self.remote, self.schema)
            return self._columns_in(schema) != self._replicated
        return False

    def _columns_in(self, schema: Any) -> dict[str, list[str]]:
        return {
            table: [name for name in columns if name in schema["tables"][table]["columns"]]
            for table, columns in self._columns.items()
            if table in schema["tables"]
        }

    def _connect(self, member: str, schema: Any) -> None:
        helper = idlutils.create_schema_helper(schema)
        self._replicated, self._lost_at = self._columns_in(schema), math.inf
        for table, columns in self._replicated.items():
            helper.register_columns(table, columns)
        idl = session.Idl(self.remote, member, helper, self._after_run, self._progress)
        idl.position, idl.asks_leader = self.position, self._asks_leader
        link = connection.Connection(idl, self.remote.timeout_s)
        link.lock = self._lock
        if self._fails_over:
            self._failover = failover.Failover(idl)
            self._expect_reply()
        with self._lock:
            self._link = link
            for table, clauses in list(self._conditions.items()):
                self.watch(table, clauses)
            link.start()

    def _retire(self) -> None:
        if not (link := self._link) or link.idl.is_retired:
            return
        link.idl.is_retired = True
        if self._failover:
            self._failover.task.close()
        if link.thread:
            compat.stop_without_waiting(link)  # its thread closes the IDL
            link.idl.wake()
        else:
            link.idl.close()
        with self._lock:
            self._set_problem(self.problem or "its schema has changed")

    def _after_run(self, problem: str | None) -> None:
        with self._lock:
            if self._link and not self._link.idl.is_retired:
                self.position = self._link.idl.position
                if problem and self._lost_at == math.inf:
                    self._lost_at = time.monotonic()
                if self._lost_at < math.inf and problem != self.problem:
                    self._task.wake()
            self._set_problem((self.problem or _NOT_YET) if problem is None else problem)
            self._on_change()

    def _set_problem(self, problem: str) -> None:
        was_live, self.problem = self.live, problem
        if self._closed or problem == _NOT_YET:
            return
        if problem:
            self._log.warn("outage", f"waiting for {self}: {problem}")
        elif not was_live:
            self._log.forget("outage")
            LOG.info("connected to %s", self)
