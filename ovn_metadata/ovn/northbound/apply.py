"""Commits plans to the northbound database."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovn.northbound import replica
from ovn_metadata.ovn.northbound.changes import Change, Plan
from ovn_metadata.ovn.northbound.facts import Steps
from ovn_metadata.ovs import session
from ovn_metadata.ovs.database import Database, Tables

SCHEMA = "OVN_Northbound"

# A copy that loses the race to insert a localport is refused by the index on port names. It
# sees the winner's row at once, or on a cluster's follower a moment later.
_RETRY_PAUSES_S = (0, 0.1, 0.5)
_MAX_PASSES = 5  # more are needed only while others keep writing


class Northbound:
    """A connection to the northbound, with a replica to plan on."""

    def __init__(self, remote: Remote, steps: Steps, on_change: Callable[[], None] = lambda: None):
        self._steps, self._on_change = steps, on_change
        self.replica = replica.Replica({}, steps)
        self.database = Database(remote, SCHEMA, replica.COLUMNS, on_change=self._note_changes)

    def connect(self) -> None:
        """Load the database. A server that is away is an error at once; a large one takes time."""
        remote = self.database.remote
        try:
            session.fetch_schema(remote, SCHEMA)
        except DatabaseError as error:
            raise DatabaseError(
                f"cannot reach {self.database}: {error}; check [ovn] ovn_nb_connection"
            ) from None
        self.database.start()
        self.database.wait_until_settled(remote.timeout_s)

    def preview(self) -> Plan:
        with self.database.read():
            return self.replica.plan()

    def commit(self) -> Plan:
        """Plan and commit once, and return the plan that went through."""

        def edit(transaction: Any, tables: Tables) -> Plan:
            # This runs again, on newer rows, whenever one of the plan's guards fails.
            if not self.database.live:
                raise DatabaseError(f"cannot write to {self.database}: {self.database.problem}")
            plan = self.replica.plan()
            transaction.add_comment("ovn-metadata northbound")
            for operation in plan.guards + plan.writes:
                transaction.add_op(operation)
            return plan

        for pause_s in _RETRY_PAUSES_S:
            try:
                return self.database.transact(edit)
            except DatabaseError as error:
                if "constraint violation" not in str(error):
                    raise
                time.sleep(pause_s)
        return self.database.transact(edit)

    def converge(self) -> Plan:
        """Commit until nothing is left to do. Return all the changes and the last problems."""
        changes: list[Change] = []
        for _ in range(_MAX_PASSES):
            plan = self.commit()
            changes += plan.changes
            if not plan.changes:
                break
        return Plan(changes, plan.problems)

    def _note_changes(self) -> None:
        if not self.database.live:
            return
        if (changes := self.database.take_changes()) is None:
            self.replica = replica.Replica(self.database.tables, self._steps)
        for table, uuids in (changes or {}).items():
            self.replica.changed[table] |= uuids
        if changes is None or changes:
            self._on_change()
