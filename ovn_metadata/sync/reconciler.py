"""One source and its datapath: what is wanted, what is built, and the work between the two.

A reconciler does no I/O of its own. `observe` takes in changes and finished work and edits the
guest table; once the loop has written that, `act` starts new work. So an identity is withdrawn
before the host is touched, and added only after.

Setting up, checking readiness and tearing down each have a worker, so that set-up never queues
behind teardown. progress.py lists an attachment's states, and what moves it between them.
"""

from __future__ import annotations

import itertools
import logging
import queue
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, Future
from typing import Any

from ovn_metadata import guest_table
from ovn_metadata.datapath.base import Datapath, Provisioned
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Entry, Key, Owner, SyncState
from ovn_metadata.model import Attachment, Unservable, added_ports
from ovn_metadata.source.base import Publisher, Source, View
from ovn_metadata.sync.progress import Attachments, Progress, State
from ovn_metadata.system import watcher

LOG = logging.getLogger(__name__)

RESYNC_INTERVAL_S = 900  # a safety net: drift that we know how to notice is repaired at once
ROUTINE_BATCH_SIZE = 8  # a guest that arrives during a resync waits for one such batch
PENDING_FAILURES = 13  # about two minutes, for which its guests get 503 and no final 404
LONGEST_START_S = 120  # a new cloud-init repeats its probe at every 503, so the wait must end
BRIEF_WAIT_S = 2  # not logged: an instance file is being read, say, and its guest just waits


class Reconciler:
    def __init__(
        self,
        name: str,
        source: Source,
        datapath: Datapath[Any],
        table: guest_table.Writer,
        wake: Callable[[], None],
        *,
        publisher: Publisher | None = None,
        new_worker: Callable[[], Executor] = watcher.Pool,
    ) -> None:
        self.name, self.datapath, self.publisher = name, datapath, publisher
        self.attachments = Attachments()
        self.view = View({}, loaded=False, complete=False)
        self.repairs = 0
        self.on_served: Callable[[float], None] = lambda seconds: None
        self._source, self._table, self._wake = source, table, wake
        self._workers = {job: new_worker() for job in ("set up", "check", "tear down")}
        self._jobs: dict[str, tuple[Future[Any], Callable[[Any, float], None]]] = {}
        self._drifted: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        self._unreported: dict[str, float] = {}  # by attachment: when it changed
        self._resync_at, self._resynced, self._resync_error = 0.0, False, ""
        self._started_at: float | None = None
        self._starting = True
        self._served: set[str] = set()
        self._undecided: set[str] = set()  # not checked since we started

    def request_resync(self, attachment: str | None = None) -> None:
        """Verify one attachment, or resync everything. Safe in any thread."""
        self._drifted.put(attachment)
        self._wake()

    def is_failing(self) -> bool:
        """Whether guests here are not served because their attachment cannot be built."""
        return any(
            each.attachment and (each.error or not each.wanted)
            for each in list(self.attachments.values())
        )

    def entries(self, attachment: str) -> Mapping[Key, Entry]:
        return self._table.entries(Owner(self.name, attachment))

    def observe(self, now: float) -> SyncState:
        """Take in what has happened, and return what a missing table entry now means."""
        self.view = self._source.poll()
        for attachment_id, attachment in self.view.changed.items():
            self._want(attachment_id, attachment, now)
        for job, (future, finish) in list(self._jobs.items()):
            if future.done():
                del self._jobs[job]
                finish(future.exception() or future.result(), now)
        while not self._drifted.empty():
            if (drifted := self._drifted.get()) is None:
                self._resync_at = 0
            elif drifted in self.attachments:
                self.attachments.outdate(drifted, keeps_back_off=True)
        if self.view.complete:
            self._report_problems(now)
        return self._sync_state(now)

    def act(self, now: float) -> float:
        """Start the work that is due, and return when more will be."""
        if self.publisher:
            undecided = frozenset(self._undecided) if self.view.complete else None
            self.publisher.publish(frozenset(self._served), undecided)
        pending = self.attachments.due(State.PENDING, now)
        if "set up" not in self._jobs:
            self._start_set_up([each for each in pending if self.attachments[each].wanted], now)
        if "check" not in self._jobs:
            self._start_check(now)
        # In a partial view, a missing attachment may just not have arrived yet.
        if "tear down" not in self._jobs and self.view.complete and self._resynced:
            self._start_teardown(each for each in pending if not self.attachments[each].wanted)
        due_at = self.attachments.due_at
        times = [
            self._resync_at,
            *due_at[State.PENDING].values(),
            *due_at[State.UNCHECKED].values(),
        ]
        return min((at for at in times if at > now), default=now + RESYNC_INTERVAL_S)

    def _want(self, attachment_id: str, attachment: Attachment | None, now: float) -> None:
        if self.attachments.get(attachment_id, Progress()).attachment == attachment:
            return
        progress = self.attachments.outdate(attachment_id)
        has_only_grown = attachment and added_ports(progress.attachment, attachment)
        if progress.waiting_since is None and (
            has_only_grown or _names(attachment) - _names(progress.attachment)
        ):
            progress.waiting_since = now
        progress.attachment = attachment
        progress.retries.reset()
        if not progress.wanted:
            progress.ready = False
        if not has_only_grown:
            self._admit(attachment_id, self.entries(attachment_id))
        self._unreported[attachment_id] = now
        self._note_readiness(attachment_id)

    def _admit(self, attachment_id: str, entries: Mapping[Key, Entry]) -> None:
        """Put in the table those of `entries` whose ports are still exactly what is wanted."""
        wanted = self.attachments[attachment_id].wanted
        ports = {port.name: (port,) for port in wanted.ports} if wanted else {}
        self._table.put(
            Owner(self.name, attachment_id),
            {
                key: entry
                for key, entry in entries.items()
                if entry.port in ports.get(entry.port.name, ())
            },
        )

    def _sync_state(self, now: float) -> SyncState:
        if self._started_at is None:
            self._started_at = now
        arriving = any(
            (progress := self.attachments[attachment_id]).wanted
            and progress.wanted != progress.built
            and progress.retries.failures < PENDING_FAILURES
            for state in (State.PENDING, State.SETTING_UP, State.TEARING_DOWN)
            for attachment_id in self.attachments.due_at[state]
        )
        if (self.view.loaded and not arriving) or now > self._started_at + LONGEST_START_S:
            self._starting = False
        if self._starting:
            return SyncState.STARTING
        return SyncState.EXPECTING if arriving or self.view.expecting else SyncState.SETTLED

    def _report_problems(self, now: float) -> None:
        for attachment_id, changed_at in list(self._unreported.items()):
            progress = self.attachments.get(attachment_id, Progress())
            ports = progress.attachment.ports if progress.attachment else ()
            if now < changed_at + BRIEF_WAIT_S and any(port.is_pending for port in ports):
                continue
            del self._unreported[attachment_id]
            problems = frozenset(_problems(progress.attachment) if progress.attachment else ())
            for problem in sorted(problems - progress.reported):
                LOG.warning("%s %s: %s", self.name, attachment_id, problem)
            progress.reported = problems

    def _note_readiness(self, attachment_id: str) -> None:
        progress = self.attachments[attachment_id]
        ports = progress.wanted.ports if progress.wanted else ()
        counts = any(port.is_pending or not port.refusal for port in ports)  # 503 is an answer
        for attachments, ready in [(self._served, True), (self._undecided, None)]:
            if counts and progress.ready is ready:
                attachments.add(attachment_id)
            else:
                attachments.discard(attachment_id)

    def _start(
        self, job: str, work: Callable[[], Any], finish: Callable[[Any, float], None]
    ) -> None:
        future = self._workers[job].submit(work)
        self._jobs[job] = (future, finish)
        future.add_done_callback(lambda _: self._wake())

    def _start_set_up(self, urgent: list[str], now: float) -> None:
        if now >= self._resync_at and not (urgent and self._resynced):
            self._resync_at = now + RESYNC_INTERVAL_S
            LOG.debug("%s: resyncing", self.name)
            self._start("set up", self.datapath.resync, self._finish_resync)
            return
        ids: Iterable[str] = urgent or self.attachments.due_at[State.UNVERIFIED]
        wanted = (self.attachments[attachment_id].wanted for attachment_id in ids)
        size = self.datapath.batch_size if urgent else ROUTINE_BATCH_SIZE
        batch = list(itertools.islice(filter(None, wanted), size))
        if not batch or not self._resynced:
            return
        for attachment in batch:
            LOG.debug("%s %s: making the host match", self.name, attachment.id)
            self.attachments.move(attachment.id, State.SETTING_UP)
            self.attachments[attachment.id].on_host = True

        def finish(results: Mapping[str, Provisioned | Exception] | Exception, now: float) -> None:
            for attachment in batch:
                self._finish_set_up(
                    attachment,
                    results if isinstance(results, Exception) else results[attachment.id],
                    now,
                )

        self._start("set up", lambda: self.datapath.provision(batch), finish)

    def _finish_resync(self, found: set[str] | Exception, now: float) -> None:
        if isinstance(found, Exception):
            if str(found) != self._resync_error:
                _log_failure(f"{self.name}: cannot read the host", found)
            self._resync_at, self._resync_error = now + 1, str(found)
            return
        self._resynced, self._resync_error = True, ""
        for attachment_id, progress in self.attachments.items():
            if progress.wanted and progress.state is State.IDLE:
                self.attachments.move(attachment_id, State.UNVERIFIED)
            elif progress.state is not State.UNVERIFIED:
                self.attachments.outdate(attachment_id, keeps_back_off=True)
        for attachment_id in found:
            progress = self.attachments.get(attachment_id) or self.attachments.outdate(
                attachment_id
            )
            progress.on_host = True

    def _finish_set_up(
        self, attachment: Attachment, result: Provisioned | Exception, now: float
    ) -> None:
        progress = self.attachments[attachment.id]
        if isinstance(result, Exception):
            self._fail(attachment.id, "cannot be set up", result, now)
            return
        if attachment is progress.wanted:
            self._table.put(Owner(self.name, attachment.id), result.entries)
        else:
            self._admit(attachment.id, result.entries)
        if result.failure:
            progress.built = None
            self._fail(attachment.id, "is only partly set up", result.failure, now)
            return
        if progress.built == attachment and result.changes:
            self.repairs += 1
            LOG.warning("%s %s: repaired %s", self.name, attachment.id, ", ".join(result.changes))
        elif progress.built != attachment or progress.error:
            LOG.info(
                "%s %s: set up for %d port(s)", self.name, attachment.id, len(attachment.ports)
            )
        progress.built, progress.error = attachment, ""
        progress.retries.reset()
        progress.checks.reset()
        due_at = now + (progress.checks.first_s if result.changes else 0)
        self.attachments.move(attachment.id, State.UNCHECKED, due_at)

    def _fail(self, attachment_id: str, what: str, error: Exception, now: float) -> None:
        progress = self.attachments[attachment_id]
        if str(error) != progress.error:
            _log_failure(f"{self.name} {attachment_id} {what}, and will be retried", error)
        progress.error, progress.ready = str(error), False
        self._note_readiness(attachment_id)
        progress.is_outdated = False  # the next try sees whatever has changed
        self.attachments.move(attachment_id, State.PENDING, now + progress.retries.next_s())

    def _start_check(self, now: float) -> None:
        if not (batch := self.attachments.due(State.UNCHECKED, now)):
            return
        for attachment_id in batch:
            self.attachments.move(attachment_id, State.CHECKING)

        def finish(ready: set[str] | Exception, now: float) -> None:
            for attachment_id in list(self.attachments.due_at[State.CHECKING]):  # the unchanged
                self._finish_check(attachment_id, ready, now)

        self._start("check", lambda: self.datapath.ready(batch), finish)

    def _finish_check(self, attachment_id: str, ready: set[str] | Exception, now: float) -> None:
        progress = self.attachments[attachment_id]
        error = str(ready) if isinstance(ready, Exception) else ""
        if isinstance(ready, Exception) and error != progress.error:
            _log_failure(f"{self.name} {attachment_id}: cannot tell whether it is served", ready)
        progress.error = error
        progress.ready = not isinstance(ready, Exception) and attachment_id in ready
        self._note_readiness(attachment_id)
        if not progress.ready:
            self.attachments.move(attachment_id, State.UNCHECKED, now + progress.checks.next_s())
            return
        self.attachments.move(attachment_id, State.IDLE)
        if progress.waiting_since is not None:
            self.on_served(now - progress.waiting_since)
            progress.waiting_since = None

    def _start_teardown(self, unwanted: Iterable[str]) -> None:
        batch = []
        for attachment_id in unwanted:
            if self.publisher and self.publisher.is_published(attachment_id):
                continue
            if self.attachments[attachment_id].on_host:
                batch.append(attachment_id)
            else:
                self._forget(attachment_id)
        # An error fails a whole batch, so each of those is tried again alone.
        failed = [each for each in batch if self.attachments[each].retries.failures]
        batch = failed[:1] or batch[: self.datapath.batch_size]
        for attachment_id in batch:
            self.attachments.move(attachment_id, State.TEARING_DOWN)

        def finish(error: Exception | None, now: float) -> None:
            for attachment_id in batch:
                self.attachments[attachment_id].built = None
                if error:
                    self._fail(attachment_id, "cannot be removed", error, now)
                else:
                    LOG.info("%s %s: removed", self.name, attachment_id)
                    self._forget(attachment_id)

        if batch:
            self._start("tear down", lambda: self.datapath.remove(*batch), finish)

    def _forget(self, attachment_id: str) -> None:
        """Note that nothing of an attachment is on the host."""
        progress = self.attachments[attachment_id]
        progress.on_host, progress.error = False, ""
        progress.retries.reset()
        self.attachments.move(attachment_id, State.IDLE)


def _names(attachment: Attachment | None) -> set[str]:
    return {port.name for port in attachment.ports} if attachment else set()


def _problems(attachment: Attachment) -> Iterable[str]:
    if isinstance(attachment, Unservable):
        yield attachment.problem
    for port in (port for port in attachment.ports if not port.is_unused):
        if port.refusal:
            yield f"port {port.name!r} is not answered: {port.refusal}"
        for address in port.disputed:
            yield f"port {port.name!r} is not answered at {address}, which another port claims too"


def _log_failure(what: str, error: Exception) -> None:
    # Anything but our own errors is a bug, and deserves its traceback.
    LOG.warning(
        "%s: %s", what, error, exc_info=None if isinstance(error, Error | OSError) else error
    )
