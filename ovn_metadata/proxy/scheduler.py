"""Decides which request goes to the backend next, and sends it.

The backend has `backend_concurrency` places, and one instance holds at most half of them. A call
keeps its place until the backend has answered, whether or not a guest still waits for it.

Boots and other requests take turns at a free place. Among boots the one that began first wins, so
a storm ends boot by boot. Among the others the instance with the fewest places wins. What is read
ahead gets only a place that nobody waits for.
"""

from __future__ import annotations

import enum
import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from typing import Any

import webob

from ovn_metadata.model import Caller
from ovn_metadata.proxy import backend, memory
from ovn_metadata.proxy.stage import Context
from ovn_metadata.system import watcher

LOG = logging.getLogger(__name__)

# A call that has no answer after this long is taken for lost. A boot's wait has room for three.
LOST_AFTER_S = 50
AGENT_GONE = "the agent, which has the instance files, has stopped"


class Lane(enum.IntEnum):
    """The queue in which a call waits."""

    OTHER = enum.auto()
    BOOT = enum.auto()
    READ_AHEAD = enum.auto()


def _closed_gate() -> threading.Lock:
    """Return a lock that is held, for another thread to release. An Event costs far more."""
    gate = threading.Lock()
    gate.acquire()
    return gate


class Call:
    """One request to the backend, sent at most once. Times are by `time.monotonic`."""

    status = 0  # until it has ended
    response: webob.Response | None = None
    error = "the backend has not answered yet"  # why there is no response
    started_at = ended_at = 0.0
    lane, boot_began = Lane.OTHER, 0.0
    turn: threading.Lock | None = None  # while its own thread waits to run it

    def __init__(
        self, request: webob.Request, caller: Caller, on_response: Callable[[Call, int], object]
    ) -> None:
        """`on_response` gets the status, before the call's place is given to another."""
        self.request, self.caller, self.on_response = request, caller, on_response
        self.target: str = request.environ["REQUEST_URI"]
        self.due_since = time.monotonic()  # moves on while it is queued and the backend answers
        self._ended = _closed_gate()

    @property
    def is_answered(self) -> bool:
        """Whether the backend has given its word. Nova says 403 only to a wrong signature."""
        return 0 < self.status < 500 and self.status not in (403, 408, 429)

    @property
    def cause(self) -> str:
        """What went wrong, for the operator."""
        if self.status == 403:
            return "the backend refused our signature; compare metadata_proxy_shared_secret"
        return f"the backend answers {self.status}" if self.response else self.error

    def wait(self, seconds: float) -> bool:
        """Return whether it has ended, after at most that long."""
        if has_ended := self._ended.acquire(timeout=max(seconds, 0)):
            self._ended.release()
        return has_ended

    def end(self, status: int, error: str = "") -> None:
        self.ended_at, self.error, self.status = time.monotonic(), error, status
        self._ended.release()


class Scheduler:
    """The places at the backend, and the calls that wait for one. Safe in any thread."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._queues: dict[Lane, dict[Call, None]] = {lane: {} for lane in Lane}  # ordered sets
        self._turns = [Lane.OTHER, Lane.BOOT]
        self._held: dict[str, int] = {}  # places, by instance
        self._busy = 0
        self._answered_at = 0.0

    def status(self) -> dict[str, Any]:
        waiting = sum(len(self._queues[lane]) for lane in (Lane.OTHER, Lane.BOOT))
        places = self._context.settings.outages.concurrency
        return {"places": places, "busy": self._busy, "waiting": waiting}

    def is_full(self) -> bool:
        return self._busy >= (self._context.settings.outages.concurrency or math.inf)

    def silent_since(self, call: Call) -> float:
        """Return since when the backend has owed `call` an answer. Our own queue does not count."""
        return call.due_since if call.started_at else max(call.due_since, self._answered_at)

    def send(self, call: Call) -> None:
        """Like `queue`, but a call that takes a moment runs in this thread, which is cheaper."""
        with self._lock:
            if self.is_full() or self._held.get(call.caller.instance, 0) >= self._share():
                call.turn = _closed_gate()
                self._queues[call.lane][call] = None
            else:
                self._take_place(call)
        if call.turn and not call.turn.acquire(timeout=backend.MOMENT_S):
            with self._lock:
                call.turn = None
                if not call.started_at:
                    return
        call.request.environ[backend.IS_URGENT] = True
        self._run(call)

    def queue(self, call: Call, lane: Lane) -> None:
        """Send `call` in its turn. One that waits in another lane moves to this one."""
        with self._lock:
            if not (call.started_at or call.status or call in self._queues[lane]):
                self._queues[call.lane].pop(call, None)
                call.lane, call.due_since = lane, time.monotonic()
                self._queues[lane][call] = None
                self._fill_places()

    def cancel(self, call: Call) -> None:
        """End a call that has not been sent. One that has been runs on."""
        with self._lock:
            if call in self._queues[call.lane]:
                del self._queues[call.lane][call]
                call.end(504, "the backend is slow, and all of its places are taken")

    def _share(self) -> float:
        """Return how many places one instance may hold."""
        places = self._context.settings.outages.concurrency
        return max(places // 2, 1) if places else math.inf

    def _take_place(self, call: Call) -> None:
        instance = call.caller.instance
        call.due_since, call.started_at = self.silent_since(call), time.monotonic()
        self._held[instance] = self._held.get(instance, 0) + 1
        self._busy += 1

    def _fill_places(self) -> None:
        while any(self._queues.values()) and not self.is_full() and (call := self._pop_next()):
            self._take_place(call)
            if call.turn:
                call.turn.release()
            else:
                watcher.Task(functools.partial(self._run, call)).wake()

    def _pop_next(self) -> Call | None:
        share = self._share()
        for lane in (*self._turns, Lane.READ_AHEAD):
            queue, best, best_rank = self._queues[lane], None, math.inf
            for call in queue:
                held = self._held.get(call.caller.instance, 0)
                if held < share and (rank := call.boot_began or held) < best_rank:
                    best, best_rank = call, rank
            if best:
                if lane is self._turns[0]:
                    self._turns.reverse()
                del queue[best]
                own = [call for call in queue if call.caller.instance == best.caller.instance]
                if len(own) < len(queue):  # whoever was served last is last
                    for call in own:
                        queue[call] = queue.pop(call)
                return best
        return None

    def _run(self, call: Call, finish: Callable[[], webob.Response] | None = None) -> None:
        context, request = self._context, call.request
        request.environ[backend.TIMEOUT_S] = max(context.settings.timeout_s, LOST_AFTER_S)
        try:
            response = finish() if finish else context.backend.answer(request, call.caller)
            free = memory.SMALL_DOCUMENT_BYTES if call.boot_began else memory.SMALL_BYTES
            memory.count(response, call.caller.instance, free)
            call.response, status = response, response.status_code
            call.on_response(call, status)
            call.end(status)
        except backend.Slow as slow:
            watcher.Task(functools.partial(self._run, call, slow.finish)).wake()
            return
        except backend.BackendError as error:
            if isinstance(error, backend.Unreachable):  # or each would wait out the connect time
                self._end_queued(error)
            call.end(error.status, str(error))
        except ConnectionAbortedError:
            call.end(503, AGENT_GONE)
        except Exception:
            LOG.exception("failed to ask the backend for %r", call.target)
            call.response = None
            call.end(500, "the proxy could not ask the backend")
        context.activity.backend_took(call.ended_at - call.started_at)
        with self._lock:
            if call.is_answered:
                self._answered_at = call.ended_at
            if held := self._held.pop(call.caller.instance) - 1:
                self._held[call.caller.instance] = held
            self._busy -= 1
            self._fill_places()

    def _end_queued(self, error: backend.BackendError) -> None:
        with self._lock:
            for queue in self._queues.values():
                while queue:
                    queue.popitem()[0].end(error.status, str(error))
