"""The loop. Events only say "look again"; start-up, changes, reconnects and timers share a path."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ovn_metadata import guest_table
from ovn_metadata.guest_table import Certainty
from ovn_metadata.sync.reconciler import Reconciler

LOG = logging.getLogger(__name__)

TICK_S = 1  # sources count time in polls no further apart than this


class Loop:
    def __init__(
        self, table: guest_table.Writer, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.table = table
        self.reconcilers: list[Reconciler] = []
        self.lock = threading.Lock()  # held during a pass; take it to read the reconcilers
        self._clock = clock
        self._woken = threading.Event()
        self._write_error = ""

    def wake(self) -> None:
        self._woken.set()

    def run(self) -> NoReturn:
        while True:
            self._woken.clear()  # before reading, so that a change during the pass causes another
            with self.lock:
                pause_s = self.step()
            self._woken.wait(pause_s)

    def step(self) -> float:
        """Make one pass, and return the seconds until the next is due."""
        now = self._clock()
        certainties = [reconciler.observe(now) for reconciler in self.reconcilers]
        try:
            self.table.flush(min(certainties, key=list(Certainty).index))
        except OSError as error:
            if error.strerror != self._write_error:
                LOG.error("cannot write the guest table, so no guest is answered: %s", error)
            self._write_error = error.strerror or ""
            return TICK_S
        self._write_error = ""
        return min(TICK_S, *(reconciler.act(now) - now for reconciler in self.reconcilers))
