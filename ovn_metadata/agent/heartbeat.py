"""Tells a process that hangs from one that works."""

from __future__ import annotations

from ovn_metadata.system import conditions

PERIOD_S = 2
# Periods are counted, not seconds, or an agent that was frozen itself would blame the others.
ALARM_AFTER, GIVE_UP_AFTER = 3, 5


class Heartbeat:
    def __init__(self, process: str) -> None:
        self._process, self._missed = process, 0

    def beat(self) -> None:
        self._missed = 0
        conditions.clear(f"{self._process}_hung")

    def allow(self, seconds: float) -> None:
        """Give a process that is starting that much longer."""
        self._missed = -int(seconds / PERIOD_S)

    def is_lost(self) -> bool:
        """Call once a period. True: replace the process."""
        self._missed += 1
        if self._missed >= ALARM_AFTER:
            conditions.set(
                f"{self._process}_hung",
                f"the {self._process} does not answer, and will be replaced",
            )
        return self._missed > 0 and self._missed % GIVE_UP_AFTER == 0
