"""Keeps the northbound in step: start-up, a change and a reconnect all take one path."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovn.northbound import plan
from ovn_metadata.ovn.northbound.apply import Northbound
from ovn_metadata.ovn.northbound.changes import Change, Plan, Problem

LOG = logging.getLogger(__name__)

_FIRST_RETRY_S, _LAST_RETRY_S = 0.5, 30.0
# Another writer that undoes our changes must not make the two of us flood the database.
_SHORTEST_REST_S = 0.02
_LONGEST_REST_S = 2.0


def log_changes(news: Plan) -> None:
    for change in news.changes:
        LOG.info("northbound: %s", change)
    for problem in news.problems:
        LOG.log(
            logging.ERROR if problem.level == "error" else logging.WARNING,
            "northbound: %s",
            problem,
        )


class Watcher:
    """Hands `report` each change and each problem once. A dry run only reports."""

    def __init__(
        self, remote: Remote, *, dry_run: bool = False, report: Callable[[Plan], None] = log_changes
    ) -> None:
        self._dirty, self._stopped = threading.Event(), threading.Event()
        self._northbound = Northbound(remote, self._dirty.set)
        self._dry_run, self._report = dry_run, report
        self._problems: list[Problem] = []
        self._previewed: set[Change] = set()
        self._failure = ""

    def start(self) -> None:
        """Run in a daemon thread."""
        threading.Thread(target=self.run, name="northbound", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()
        self._dirty.set()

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

    def run(self) -> None:
        """Run in this thread, until `stop`."""
        database = self._northbound.database
        database.start()
        retry_s: float | None = None
        while not self._stopped.is_set():
            self._dirty.wait(retry_s)
            # Clear before reading, so that a change during this pass causes another.
            self._dirty.clear()
            if self._stopped.is_set() or not database.live:
                continue
            started = time.monotonic()
            retry_s = (
                None
                if self._try_pass()
                else min(2 * retry_s if retry_s else _FIRST_RETRY_S, _LAST_RETRY_S)
            )
            # Rest as long as the pass took: a busy database gets half a core at most.
            took_s = time.monotonic() - started
            self._stopped.wait(min(max(took_s, _SHORTEST_REST_S), _LONGEST_REST_S))
        database.close()

    def _try_pass(self) -> bool:
        try:
            self._pass()
        except Exception as error:  # this thread ending would go unnoticed
            if str(error) != self._failure:
                LOG.error(
                    "northbound: sync failed, and will be retried: %s",
                    error,
                    exc_info=not isinstance(error, DatabaseError),
                )
            self._failure = str(error) or repr(error)
            return False
        self._failure = ""
        return True

    def _pass(self) -> None:
        done = (self._northbound.preview if self._dry_run else self._northbound.commit)(plan.sync)
        known = set(self._problems)
        news = Plan(
            [change for change in done.changes if change not in self._previewed],
            [problem for problem in done.problems if problem not in known],
        )
        self._problems = done.problems
        if self._dry_run:
            self._previewed = set(done.changes)
        if news.changes or news.problems:
            self._report(news)
