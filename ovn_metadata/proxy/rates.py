"""The rate limit of one address of a guest."""

from __future__ import annotations

import threading
from collections import deque

from ovn_metadata.config import RateLimit

SPARE_REQUESTS = 2  # that reading ahead leaves to the guest: cloud-init repeats its probe


class Allowance:
    """Two sliding windows over the times of requests. Safe in any thread."""

    def __init__(self, limit: RateLimit) -> None:
        self._windows = [
            (limit.base_window_s, limit.base_requests),
            (limit.burst_window_s, limit.burst_requests),
        ]
        self._lock = threading.Lock()
        self._times: deque[float] = deque(maxlen=max(limit.base_requests, limit.burst_requests) + 1)
        self._prepaid: set[str] = set()

    def admit(self, now: float, target: str = "") -> bool:
        """Count a request, and return whether it is within the limit. A refused one counts too."""
        with self._lock:
            if target in self._prepaid:
                self._prepaid.remove(target)
                return True
            has_room = self._has_room(1, now)
            self._times.append(now)
            return has_room

    def prepay(self, now: float, target: str) -> bool:
        """Count a request that we make before the guest does, if there is room to spare."""
        with self._lock:
            if has_room := self._has_room(1 + SPARE_REQUESTS, now):
                self._times.append(now)
                self._prepaid.add(target)
            return has_room

    def _has_room(self, count: int, now: float) -> bool:
        for seconds, allowed in self._windows:
            others = allowed - count
            if others < 0 or (len(self._times) > others and self._times[~others] > now - seconds):
                return False
        return True
