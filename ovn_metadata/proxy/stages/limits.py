"""Limits one guest's requests. haproxy limits its connections, sizes and times."""

from __future__ import annotations

import threading
import time
from collections import Counter, deque
from collections.abc import Container

from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Key
from ovn_metadata.proxy.stage import Exchange, Refusal

REQUESTS_IN_FLIGHT = 32  # for one instance, over all its addresses
SPARE_REQUESTS = 2  # that reading ahead leaves to the guest: cloud-init repeats its probe


class Limits:
    """Refuses with 429 past the rate limit of an address, or an instance's requests in flight."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_flight: Counter[str] = Counter()
        self._allowances: dict[tuple[Key, str], Allowance] = {}

    def prune(self, keys: Container[Key]) -> None:
        with self._lock:
            self._allowances = {by: each for by, each in self._allowances.items() if by[0] in keys}

    def enter(self, exchange: Exchange, limit: RateLimit | None) -> None:
        """Admit a request. Call `leave` once it is answered."""
        key, instance = exchange.key, exchange.guest.instance
        with self._lock:
            if limit and (6 if ":" in key.address else 4) in limit.ip_versions:
                allowance = self._allowances.get((key, instance))
                if not allowance or allowance.limit != limit:
                    allowance = self._allowances[key, instance] = Allowance(limit)
                exchange.prepay = allowance.prepay
                if not allowance.admit(time.monotonic(), exchange.target):
                    raise Refusal(429, "limit", f"instance {instance} is over its rate limit")
            if self._in_flight[instance] >= REQUESTS_IN_FLIGHT:
                cause = f"instance {instance} has more than {REQUESTS_IN_FLIGHT} requests in flight"
                raise Refusal(429, "limit", cause)
            self._in_flight[instance] += 1

    def leave(self, instance: str) -> None:
        with self._lock:
            if count := self._in_flight.pop(instance) - 1:
                self._in_flight[instance] = count


class Allowance:
    """Two sliding windows over the times of one address's requests. Safe in any thread."""

    def __init__(self, limit: RateLimit) -> None:
        self.limit, self._lock = limit, threading.Lock()
        self._times: deque[float] = deque(maxlen=max(limit.base_requests, limit.burst_requests))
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

    def prepay(self, target: str) -> bool:
        """Count a request that we make before the guest does, if there is room to spare."""
        with self._lock:
            if has_room := self._has_room(1 + SPARE_REQUESTS, now := time.monotonic()):
                self._times.append(now)
                self._prepaid.add(target)
            return has_room

    def _has_room(self, count: int, now: float) -> bool:
        limit, times = self.limit, self._times
        return all(
            others >= 0 and (len(times) <= others or times[~others] <= now - seconds)
            for seconds, others in [
                (limit.base_window_s, limit.base_requests - count),
                (limit.burst_window_s, limit.burst_requests - count),
            ]
        )
