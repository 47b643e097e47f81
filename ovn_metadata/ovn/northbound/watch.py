"""Keeps the northbound in step: start-up, a change and a reconnect all take one path."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from typing import Any

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovn.northbound import plan
from ovn_metadata.ovn.northbound.apply import Northbound
from ovn_metadata.ovn.northbound.changes import Change, Plan, Problem
from ovn_metadata.system import watcher
from ovn_metadata.system.backoff import Backoff

LOG = logging.getLogger(__name__)

# Another writer that undoes our changes must not make the two of us flood the database.
_SHORTEST_REST_S = 0.02
_LONGEST_REST_S = 2.0


def log_changes(fresh: Plan) -> None:
    for change in fresh.changes:
        LOG.info("northbound: %s", change)
    for problem in fresh.problems:
        log = LOG.error if problem.level == "error" else LOG.warning
        log("northbound: %s", problem)


class Watcher:
    """Syncs whenever a row changes, and hands `report` each change and each problem once."""

    def __init__(
        self, remote: Remote, *, dry_run: bool = False, report: Callable[[Plan], None] = log_changes
    ) -> None:
        self._task, self._backoff = watcher.Task(self._sync), Backoff(0.5, 30)
        self._northbound, self._rests_until = Northbound(remote, plan.SYNC, self._task.wake), 0.0
        self._dry_run, self._report = dry_run, report
        self._problems: list[Problem] = []
        self._reported: set[Change | Problem] = set()
        self._failure, self._is_stopped = "", False

    def start(self) -> None:
        self._northbound.database.start()

    def stop(self) -> None:
        self._is_stopped = True  # a transaction that this cuts short is no failure
        self._task.close()
        self._northbound.database.close()

    def status(self) -> dict[str, Any]:
        database = self._northbound.database
        troubles = [
            f"{database}: {database.problem}" if database.problem else self._failure,
            *(str(problem) for problem in self._problems if problem.level == "error"),
        ]
        return {
            "connected": database.live,
            "problems": [trouble for trouble in troubles if trouble],
            "warnings": [str(problem) for problem in self._problems if problem.level == "warning"],
        }

    def _sync(self) -> float | None:
        if (started := time.monotonic()) < self._rests_until:
            return self._rests_until - started
        if not (northbound := self._northbound).database.live:
            return None
        try:
            self._report_fresh(northbound.preview() if self._dry_run else northbound.commit())
        except Exception as error:
            if str(error) != self._failure and not self._is_stopped:
                bug = None if isinstance(error, DatabaseError) else error
                LOG.error("northbound: sync failed, and will be retried: %s", error, exc_info=bug)
            self._failure = str(error) or repr(error)
        else:
            self._failure = ""
            self._backoff.reset()
        # Rest as long as the pass took: a busy database gets half a core at most.
        now = time.monotonic()
        self._rests_until = now + min(max(now - started, _SHORTEST_REST_S), _LONGEST_REST_S)
        return self._backoff.next_s() if self._failure else None

    def _report_fresh(self, done: Plan) -> None:
        fresh = Plan(
            [change for change in done.changes if change not in self._reported],
            [problem for problem in done.problems if problem not in self._reported],
        )
        self._problems = done.problems
        self._reported = {*done.problems, *(done.changes if self._dry_run else ())}
        if fresh.changes or fresh.problems:
            self._report(fresh)
