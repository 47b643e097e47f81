"""The sync loop. Events only wake it: start-up, changes, reconnects and timers share one path."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from ovn_metadata import guest_table
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Barrier, SyncState
from ovn_metadata.sync.reconciler import Reconciler
from ovn_metadata.system import threads

TICK_S = 1  # sources count time in polls no further apart than this
STALLED_AFTER_S = 3


class Loop:
    def __init__(
        self, table: guest_table.Writer, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.table = table
        self.reconcilers: list[Reconciler] = []
        self._lock = threading.Lock()  # held during a pass
        self._passed_at = clock()
        self._clock = clock
        self._woken = threading.Event()

    def start(self, catch_up: Callable[[Barrier], None]) -> None:
        """Run for good. `catch_up` returns once a pass would see all that a barrier covers."""
        threads.start("sync", self._run)
        for barrier in Barrier:
            threads.start("barrier", self._mark_synced, barrier, catch_up)

    def wake(self) -> None:
        self._woken.set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Hold the reconcilers still, to read them."""
        if not self._lock.acquire(timeout=STALLED_AFTER_S):
            raise Error("the sync loop has stalled, so no guest is answered")
        try:
            yield
        finally:
            self._lock.release()

    def has_stalled(self) -> bool:
        return self._clock() > self._passed_at + TICK_S + STALLED_AFTER_S

    def step(self) -> float:
        """Make one pass, and return the seconds until the next is due."""
        self._passed_at = now = self._observe()
        return min(TICK_S, *(reconciler.act(now) - now for reconciler in self.reconcilers))

    def _observe(self) -> float:
        now = self._clock()
        sync_states = [reconciler.observe(now) for reconciler in self.reconcilers]
        self.table.flush(min(sync_states, key=list(SyncState).index))
        return now

    def _run(self) -> NoReturn:
        while True:
            self._woken.clear()  # before reading, so that a change during the pass causes another
            with self._lock:
                pause_s = self.step()
            self._woken.wait(pause_s)

    def _mark_synced(self, barrier: Barrier, catch_up: Callable[[Barrier], None]) -> NoReturn:
        """Bring the table up to date whenever the proxy asks.

        A pass alone is not enough: an agent that has been frozen wakes up with events unread.
        """
        while True:
            self.table.wait_until_asked(barrier)
            began = self._clock()
            with contextlib.suppress(Error):  # the proxy asks again, and says why it refuses
                catch_up(barrier)
                with self._lock:
                    self._observe()
                    self.table.mark_synced(barrier, began)
