"""One source and its datapath: what is wanted, what is built, and the work between the two.

A lane does no I/O of its own. `observe` takes in changes and finished work and edits the guest
table; once the loop has written that, `act` starts new work. So an identity is always withdrawn
before the host is touched, and added only after.

A site is in at most one of three jobs, each with a worker of its own, so that set-up never
queues behind teardown: setting up, checking readiness, and tearing down.
"""

from __future__ import annotations

import functools
import itertools
import logging
import queue
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from ovn_metadata import guest_table
from ovn_metadata.datapath.base import Datapath, Provisioned
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Certainty, Entry, Key, Owner
from ovn_metadata.model import Site, Unservable, newcomers
from ovn_metadata.sources.base import Publisher, Source, View

LOG = logging.getLogger(__name__)

SURVEY_INTERVAL_S = 900  # a safety net: drift that we know how to notice is repaired at once
ROUTINE_BATCH_SIZE = 8  # a guest that arrives during a survey waits for one such batch
FIRST_RETRY_S, LONGEST_RETRY_S = 0.25, 15
FIRST_READY_CHECK_S, LONGEST_READY_CHECK_S = 0.05, 2
LONGEST_START_S = 120  # cloud-init retries a 503 without end, so doubt must end


@dataclass
class Progress:
    """How far one site has got."""

    site: Site | None = None  # as the source last described it
    built: Site | None = None  # what the host was last made to match
    on_host: bool = False
    ready: bool | None = None  # None: not checked yet
    error: str = ""
    failures: int = 0
    waiting_since: float | None = None  # when a port arrived that is not served yet
    reported: frozenset[str] = frozenset()

    @property
    def wanted(self) -> Site | None:
        return None if isinstance(self.site, Unservable) else self.site


class Lane:
    def __init__(
        self,
        name: str,
        source: Source,
        datapath: Datapath[Any],
        table: guest_table.Writer,
        wake: Callable[[], None],
        *,
        publisher: Publisher | None = None,
        new_worker: Callable[[], Executor] = lambda: ThreadPoolExecutor(1),
    ) -> None:
        self.name, self.datapath = name, datapath
        self.sites: dict[str, Progress] = {}
        self.view = View({}, loaded=False, complete=False)
        self.repairs = 0
        self.on_served: Callable[[float], None] = lambda seconds: None
        self._source, self._table, self._wake, self._publisher = source, table, wake, publisher
        self._workers = {job: new_worker() for job in ("set up", "check", "tear down")}
        self._jobs: dict[str, tuple[Future[Any], Callable[[Any, float], None]]] = {}
        self._busy: set[str] = set()
        self._drifted: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._dirty: dict[str, float] = {}  # by id, when work on it is due
        self._routine: set[str] = set()  # to be verified when nothing is more urgent
        self._unchecked: dict[str, tuple[float, float]] = {}  # by id: when, and the next pause
        self._unreported: set[str] = set()
        self._survey_at, self._surveyed, self._survey_error = 0.0, False, ""
        self._started_at: float | None = None
        self._starting = True
        self._served: set[str] = set()
        self._undecided: set[str] = set()  # not checked since we started

    def look_again(self, site: str | None = None) -> None:
        """Verify one site, or survey everything. Safe in any thread."""
        self._drifted.put(site)
        self._wake()

    def entries(self, site: str) -> Mapping[Key, Entry]:
        return self._table.entries(Owner(self.name, site))

    def observe(self, now: float) -> Certainty:
        """Take in what has happened, and return what a missing table entry now means."""
        self.view = self._source.poll()
        for site_id, site in self.view.changed.items():
            self._want(site_id, site, now)
        for job, (future, finish) in list(self._jobs.items()):
            if future.done():
                del self._jobs[job]
                finish(future.exception() or future.result(), now)
        while not self._drifted.empty():
            if (drifted := self._drifted.get()) is None:
                self._survey_at = 0
            elif drifted in self.sites:
                self._dirty.setdefault(drifted, now)
        if self.view.complete:
            self._report_problems()
        return self._certainty(now)

    def act(self, now: float) -> float:
        """Start the work that is due, and return when more will be."""
        if self._publisher:
            undecided = frozenset(self._undecided) if self.view.complete else None
            self._publisher.publish(frozenset(self._served), undecided)
        due = [
            site_id
            for site_id, at in self._dirty.items()
            if at <= now and site_id not in self._busy
        ]
        if "set up" not in self._jobs:
            self._start_set_up([site_id for site_id in due if self.sites[site_id].wanted], now)
        if "check" not in self._jobs:
            self._start_check(now)
        # In a partial view, a missing site may just not have arrived yet.
        if "tear down" not in self._jobs and self.view.complete and self._surveyed:
            self._start_teardown(site_id for site_id in due if not self.sites[site_id].wanted)
        times = [
            self._survey_at,
            *self._dirty.values(),
            *(at for at, _ in self._unchecked.values()),
        ]
        return min((at for at in times if at > now), default=now + SURVEY_INTERVAL_S)

    def _want(self, site_id: str, site: Site | None, now: float) -> None:
        progress = self.sites.get(site_id, Progress())
        if progress.site == site:
            return
        has_only_grown = site and newcomers(progress.site, site)
        if progress.waiting_since is None and (
            has_only_grown or _names(site) - _names(progress.site)
        ):
            progress.waiting_since = now
        progress.site, progress.failures = site, 0
        if not progress.wanted:
            progress.ready = False
            self._unchecked.pop(site_id, None)
        self.sites[site_id], self._dirty[site_id] = progress, now
        if not has_only_grown:
            self._admit(site_id, self.entries(site_id))
        self._unreported.add(site_id)
        self._note_readiness(site_id)

    def _admit(self, site_id: str, entries: Mapping[Key, Entry]) -> None:
        """Put in the table those of `entries` whose ports are still exactly what is wanted."""
        wanted = self.sites[site_id].wanted
        ports = {port.name: (port,) for port in wanted.ports} if wanted else {}
        self._table.put(
            Owner(self.name, site_id),
            {
                key: entry
                for key, entry in entries.items()
                if entry.port in ports.get(entry.port.name, ())
            },
        )

    def _certainty(self, now: float) -> Certainty:
        if self._started_at is None:
            self._started_at = now
        arriving = any(
            (progress := self.sites[site_id]).wanted
            and progress.wanted != progress.built
            and not progress.failures
            for site_id in itertools.chain(self._dirty, self._busy)
        )
        if (self.view.loaded and not arriving) or now > self._started_at + LONGEST_START_S:
            self._starting = False
        if self._starting:
            return Certainty.STARTING
        return Certainty.EXPECTING if arriving or self.view.expecting else Certainty.SETTLED

    def _report_problems(self) -> None:
        for site_id in self._unreported & self.sites.keys():
            progress = self.sites[site_id]
            problems = frozenset(_problems(progress.site) if progress.site else ())
            for problem in sorted(problems - progress.reported):
                LOG.warning("%s %s: %s", self.name, site_id, problem)
            progress.reported = problems
        self._unreported.clear()

    def _note_readiness(self, site_id: str) -> None:
        progress = self.sites[site_id]
        counts = progress.wanted and any(not port.refusal for port in progress.wanted.ports)
        for sites, ready in [(self._served, True), (self._undecided, None)]:
            if counts and progress.ready is ready:
                sites.add(site_id)
            else:
                sites.discard(site_id)

    def _start(
        self, job: str, work: Callable[[], Any], finish: Callable[[Any, float], None]
    ) -> None:
        future = self._workers[job].submit(work)
        self._jobs[job] = (future, finish)
        future.add_done_callback(lambda _: self._wake())

    def _claim(self, site_id: str) -> None:
        self._busy.add(site_id)
        self._dirty.pop(site_id, None)
        self._routine.discard(site_id)
        self._unchecked.pop(site_id, None)

    def _start_set_up(self, urgent: list[str], now: float) -> None:
        if now >= self._survey_at and not (urgent and self._surveyed):
            self._survey_at = now + SURVEY_INTERVAL_S
            LOG.debug("%s: surveying the host", self.name)
            self._start("set up", self.datapath.survey, self._finish_survey)
            return
        ids: Iterable[str] = urgent or (self._routine - self._busy - self._dirty.keys())
        wanted = (self.sites[site_id].wanted for site_id in ids)
        size = self.datapath.batch_size if urgent else ROUTINE_BATCH_SIZE
        batch = list(itertools.islice(filter(None, wanted), size))
        if not batch or not self._surveyed:
            return
        for site in batch:
            LOG.debug("%s %s: making the host match", self.name, site.id)
            self._claim(site.id)
            self.sites[site.id].on_host = True

        def finish(results: Mapping[str, Provisioned | Exception] | Exception, now: float) -> None:
            for site in batch:
                self._finish_set_up(
                    site, results if isinstance(results, Exception) else results[site.id], now
                )

        self._start("set up", lambda: self.datapath.provision(batch), finish)

    def _finish_survey(self, found: set[str] | Exception, now: float) -> None:
        if isinstance(found, Exception):
            if str(found) != self._survey_error:
                _log_failure(f"{self.name}: cannot survey the host", found)
            self._survey_at, self._survey_error = now + 1, str(found)
            return
        self._surveyed, self._survey_error = True, ""
        for site_id in found:
            self.sites.setdefault(site_id, Progress()).on_host = True
        for site_id, progress in self.sites.items():
            if progress.wanted:
                self._routine.add(site_id)
            else:
                self._dirty.setdefault(site_id, now)

    def _finish_set_up(self, site: Site, result: Provisioned | Exception, now: float) -> None:
        self._busy.discard(site.id)
        progress = self.sites[site.id]
        if isinstance(result, Exception):
            self._fail(site.id, "cannot be set up", result, now)
            return
        if progress.built == site and result.changes:
            self.repairs += 1
            LOG.warning("%s %s: repaired %s", self.name, site.id, ", ".join(result.changes))
        elif progress.built != site or progress.error:
            LOG.info("%s %s: set up for %d port(s)", self.name, site.id, len(site.ports))
        progress.built, progress.error, progress.failures = site, "", 0
        if site is progress.wanted:
            self._table.put(Owner(self.name, site.id), result.entries)
        else:
            self._admit(site.id, result.entries)
        if progress.wanted:
            pause_s = FIRST_READY_CHECK_S
            self._unchecked[site.id] = (now + (pause_s if result.changes else 0), pause_s)

    def _fail(self, site_id: str, what: str, error: Exception, now: float) -> None:
        progress = self.sites[site_id]
        if str(error) != progress.error:
            _log_failure(f"{self.name} {site_id} {what}, and will be retried", error)
        pause_s = min(FIRST_RETRY_S * 2 ** min(progress.failures, 16), LONGEST_RETRY_S)
        progress.error, progress.ready = str(error), False
        progress.failures += 1
        self._note_readiness(site_id)
        self._dirty[site_id] = now + pause_s

    def _start_check(self, now: float) -> None:
        batch = {site_id: check for site_id, check in self._unchecked.items() if check[0] <= now}
        if not batch:
            return

        def finish(ready: set[str] | Exception, now: float) -> None:
            for site_id, check in batch.items():
                if self._unchecked.get(site_id) is check:  # else the site has changed meanwhile
                    self._finish_check(site_id, ready, now)

        self._start("check", lambda: self.datapath.ready(batch.keys()), finish)

    def _finish_check(self, site_id: str, ready: set[str] | Exception, now: float) -> None:
        progress = self.sites[site_id]
        _, pause_s = self._unchecked.pop(site_id)
        error = str(ready) if isinstance(ready, Exception) else ""
        if isinstance(ready, Exception) and error != progress.error:
            _log_failure(f"{self.name} {site_id}: cannot tell whether it is served", ready)
        progress.error = error
        progress.ready = not isinstance(ready, Exception) and site_id in ready
        self._note_readiness(site_id)
        if not progress.ready:
            self._unchecked[site_id] = (now + pause_s, min(1.5 * pause_s, LONGEST_READY_CHECK_S))
        elif progress.waiting_since is not None and progress.built == progress.site:
            self.on_served(now - progress.waiting_since)
            progress.waiting_since = None

    def _start_teardown(self, unwanted: Iterable[str]) -> None:
        for site_id in unwanted:
            if self._publisher and self._publisher.is_published(site_id):
                continue
            self._claim(site_id)
            if not self.sites[site_id].on_host:
                self._forget(site_id)
                continue
            self._start(
                "tear down",
                functools.partial(self.datapath.remove, site_id),
                functools.partial(self._finish_teardown, site_id),
            )
            return

    def _finish_teardown(self, site_id: str, error: Exception | None, now: float) -> None:
        self.sites[site_id].built = None
        if error:
            self._busy.discard(site_id)
            self._fail(site_id, "cannot be removed", error, now)
        else:
            LOG.info("%s %s: removed", self.name, site_id)
            self._forget(site_id)

    def _forget(self, site_id: str) -> None:
        """Note that nothing of a site is on the host."""
        self._busy.discard(site_id)
        progress = self.sites[site_id]
        progress.on_host, progress.error, progress.failures = False, "", 0
        if not progress.site:
            del self.sites[site_id]
            self._dirty.pop(site_id, None)
            self._routine.discard(site_id)


def _names(site: Site | None) -> set[str]:
    return {port.name for port in site.ports} if site else set()


def _problems(site: Site) -> Iterable[str]:
    if isinstance(site, Unservable):
        yield site.problem
    for port in site.ports:
        if port.refusal:
            yield f"port {port.name!r} is not answered: {port.refusal}"
        for address in port.disputed:
            yield f"port {port.name!r} is not answered at {address}, which another port claims too"


def _log_failure(what: str, error: Exception) -> None:
    # Anything but our own errors is a bug, and deserves its traceback.
    LOG.warning(
        "%s: %s", what, error, exc_info=None if isinstance(error, Error | OSError) else error
    )
