"""What one guest may ask of the proxy. haproxy limits its connections, sizes and times."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Container, Mapping

import webob

from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage

REQUESTS_IN_FLIGHT = 32  # for one instance, over all its addresses


class Limits(Stage):
    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._in_flight = InFlight()
        self._rates: Rates | None = None

    def configure(self, settings: Settings) -> None:
        if (limit := settings.rate_limit) != (self._rates and self._rates.limit):
            self._rates = Rates(limit) if limit else None

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        if self._rates:
            self._rates.keep_only(guests)

    def answer(self, exchange: Exchange) -> webob.Response:
        instance = exchange.guest.instance
        if self._rates and not self._rates.admit(exchange.key, instance, exchange.began):
            raise Refusal(429, "limit", f"instance {instance} is over its rate limit")
        if not self._in_flight.enter(instance):
            raise Refusal(
                429,
                "limit",
                f"instance {instance} has more than {REQUESTS_IN_FLIGHT} requests in flight",
            )
        try:
            return self.next_stage(exchange)
        finally:
            self._in_flight.leave(instance)


class InFlight:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def enter(self, instance: str) -> bool:
        with self._lock:
            if self._counts[instance] >= REQUESTS_IN_FLIGHT:
                return False
            self._counts[instance] += 1
            return True

    def leave(self, instance: str) -> None:
        with self._lock:
            self._counts[instance] -= 1
            if not self._counts[instance]:
                del self._counts[instance]


class Rates:
    """Two sliding windows for each address. A refused request counts too."""

    def __init__(self, limit: RateLimit) -> None:
        self.limit = limit
        self._windows = [
            (limit.base_window_s, limit.base_requests),
            (limit.burst_window_s, limit.burst_requests),
        ]
        self._remembered = max(limit.base_requests, limit.burst_requests) + 1
        self._lock = threading.Lock()
        self._times: dict[tuple[Key, str], deque[float]] = {}

    def admit(self, key: Key, instance: str, now: float) -> bool:
        if (6 if ":" in key.address else 4) not in self.limit.ip_versions:
            return True
        with self._lock:
            times = self._times.setdefault((key, instance), deque(maxlen=self._remembered))
            times.append(now)
            return not any(
                len(times) > allowed and times[-allowed - 1] > now - seconds
                for seconds, allowed in self._windows
            )

    def keep_only(self, keys: Container[Key]) -> None:
        with self._lock:
            self._times = {owner: times for owner, times in self._times.items() if owner[0] in keys}
