"""A replica of chosen rows and columns of an OVSDB database, kept by ovsdbapp.

Rows change in the connection's thread. Read them in `on_change`, which runs in that thread, or
inside `read()`, and copy what is needed into values of your own.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar
from uuid import UUID

from ovsdbapp import exceptions
from ovsdbapp.backend.ovs_idl import command, connection, idlutils, transaction

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs import failover, session
from ovn_metadata.system import compat

LOG = logging.getLogger(__name__)

# The IDL can be stuck for good: on a schema that lost a column, or on a rebuilt raft cluster,
# whose low log index it takes for stale data. After this long it is replaced by a new one.
START_AFRESH_AFTER_S = 15
CATCH_UP_S = 1

_NOT_YET = "not connected yet"

T = TypeVar("T")
Clauses = Sequence[Sequence[Any]]  # ORed, such as [["name", "==", "x"]]; [] matches nothing
Tables = Mapping[str, Any]  # tables[name].rows maps a UUID to its row
Changes = Mapping[str, set[UUID]]


class _Edit(command.BaseCommand):  # type: ignore[misc]
    def __init__(self, link: Any, edit: Callable[[Any, Tables], object]) -> None:
        super().__init__(link)
        self._edit = edit

    def run_idl(self, txn: Any) -> None:
        self.result = self._edit(txn, txn.idl.tables)


class Database:
    """Connects in the background, for as long as it takes, and again after every loss.

    `columns` names what to replicate; tables and columns that the server's schema lacks are left
    out. `conditions` limits the first dump; a table without one is replicated whole.
    `fails_over` is for a small replica: a member is silent while it composes a large dump, too.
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
    ) -> None:
        self.remote, self.schema = remote, schema
        self.problem = _NOT_YET  # empty while `live`
        self._columns, self._on_change, self._fails_over = columns, on_change, fails_over
        self._conditions = dict(conditions or {})
        self._link: Any = None
        self._state = threading.Condition()
        self._closed = self._interrupted = False
        self._reported: set[str] = set()  # each cause of one outage is logged once

    def __str__(self) -> str:
        return f"{self.schema} at {self.remote}"

    def start(self) -> None:
        threading.Thread(target=self._keep_connected, name=self.schema, daemon=True).start()

    def close(self) -> None:
        with self._state:
            self._closed = True
            self._state.notify_all()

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
        """Whether it is live, and has the rows of the latest conditions."""
        return self.live and self._link.idl.conditions_acked()

    @property
    def heard_at(self) -> float:
        """Nothing that the server knew before this moment, by `time.monotonic`, is missing."""
        return float(self._link.idl.heard_at) if self._link else 0.0

    def wait_until_settled(self, timeout_s: float) -> None:
        with self._state:
            if not self._state.wait_for(lambda: self.settled, timeout_s):
                raise DatabaseError(f"no answer from {self}: {self.problem or 'timed out'}")

    @property
    def tables(self) -> Tables:
        tables: Tables = self._link.idl.tables
        return tables

    @contextlib.contextmanager
    def read(self) -> Iterator[Tables]:
        """Hold the rows still. Waits for a running transaction."""
        if not self._link:
            raise DatabaseError(f"no answer from {self}: {self.problem}")
        link = self._link
        with link.lock:
            yield link.idl.tables

    def has_column(self, table: str, column: str) -> bool:
        return table in self.tables and column in self.tables[table].columns

    def take_changes(self) -> Changes | None:
        """In `on_change`: the rows that came, changed or went. None after a dump: any may have."""
        changes: Changes | None = self._link.idl.take_changes()
        return changes

    def watch(self, table: str, clauses: Clauses) -> None:
        """Replace a table's condition. `settled` is false until the server has followed."""
        self._conditions[table] = clauses
        if link := self._link:
            with link.lock:
                link.idl.watch(table, clauses)

    def ping(self) -> None:
        """Ask for a reply, which advances `heard_at` to now or later, and calls `on_change`."""
        if self._link:
            self._link.idl.ping()

    def catch_up(self) -> None:
        """Return once `on_change` has seen all that had reached us before this call."""
        if self.live:
            idl, asked_at = self._link.idl, time.monotonic()
            idl.wake()
            self._await(idl, lambda: idl.drained_at >= asked_at or not self.live)

    def catch_up_with_server(self) -> None:
        """Return once `on_change` has seen all that was committed before this call."""
        self.wait_until_settled(CATCH_UP_S)
        idl, asked_at = self._link.idl, time.monotonic()
        idl.ping()
        self._await(idl, lambda: idl.answered_at >= asked_at)

    def _await(self, idl: session.Idl, is_done: Callable[[], bool]) -> None:
        with idl.progress:
            if not idl.progress.wait_for(is_done, CATCH_UP_S):
                raise DatabaseError(f"no answer from {self}: {self.problem or 'timed out'}")

    def transact(self, edit: Callable[[Any, Tables], T]) -> T:
        """Run `edit(txn, tables)` on the rows, commit, and return its result.

        It runs again if a column on which it called `row.verify` has changed meanwhile.
        """
        if not self.live:
            raise DatabaseError(f"cannot write to {self}: {self.problem}")
        link = self._link
        pending = transaction.Transaction(link, link, check_error=True, log_errors=False)
        step = pending.add(_Edit(link, edit))
        link.idl.writers.add(pending)
        try:
            pending.commit()
        except (RuntimeError, exceptions.TimeoutException) as error:
            raise DatabaseError(f"a transaction on {self} failed: {error}") from None
        finally:
            link.idl.writers.discard(pending)
        result: T = step.result
        return result

    def _keep_connected(self) -> None:
        pause_s = 0.1
        while not self._closed:
            try:
                self._follow(*session.find_member(self.remote, self.schema))
                pause_s = 0.1
            except (DatabaseError, exceptions.TimeoutException, OSError) as error:
                self._set_problem(str(error) or "timed out")
                self._on_change()
                with self._state:
                    self._state.wait_for(lambda: self._closed, pause_s)
                pause_s = min(2 * pause_s, session.longest_pause_s(self.remote))

    def _columns_in(self, schema: Any) -> dict[str, list[str]]:
        return {
            table: [name for name in columns if name in schema["tables"][table]["columns"]]
            for table, columns in self._columns.items()
            if table in schema["tables"]
        }

    def _follow(self, member: str, schema: Any) -> None:
        helper = idlutils.create_schema_helper(schema)
        replicated = self._columns_in(schema)
        for table, columns in replicated.items():
            helper.register_columns(table, columns)
        idl = session.Idl(self.remote, member, helper, self._after_run)
        if self._fails_over and len(set(self.remote.addresses)) > 1:
            watched = [idl, self.remote, self.schema]
            threading.Thread(
                target=failover.watch, args=watched, name="failover", daemon=True
            ).start()
        link = connection.Connection(idl, self.remote.timeout_s)
        try:
            with link.lock:
                self._link = link
                for table, clauses in list(self._conditions.items()):
                    idl.watch(table, clauses)
                link.start()
            self._wait_until_unfit(replicated)
        finally:
            idl.retired.set()
            self._set_problem(self.problem or "its schema has changed")
            if link.thread:
                compat.stop_without_waiting(link)  # its thread closes the IDL
                idl.ping()
            else:
                idl.close()

    def _wait_until_unfit(self, columns: Mapping[str, list[str]]) -> None:
        """Return when the IDL seems stuck, or the schema has gained some of our columns."""
        while True:
            with self._state:
                self._state.wait_for(lambda: self._closed or self._interrupted)
                self._state.wait_for(lambda: self._closed or self.live, START_AFRESH_AFTER_S)
                self._interrupted = False
                if self._closed or not self.live:
                    return
            with contextlib.suppress(DatabaseError):  # then another interruption follows
                if self._columns_in(session.fetch_schema(self.remote, self.schema)) != columns:
                    return

    def _after_run(self, problem: str) -> None:
        self._interrupted |= bool(problem) and self.live
        self._set_problem(problem)
        try:
            self._on_change()
        finally:
            with self._state:
                self._state.notify_all()

    def _set_problem(self, problem: str) -> None:
        self.problem = problem
        if self._closed or problem == _NOT_YET:
            return
        if problem and problem not in self._reported:
            LOG.warning("waiting for %s: %s", self, problem)
        elif not problem and self._reported != {""}:
            LOG.info("connected to %s", self)
        self._reported = self._reported | {problem} if problem else {""}
