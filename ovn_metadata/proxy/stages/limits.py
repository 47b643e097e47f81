"""Limits one guest's requests. haproxy limits its connections, sizes and times."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Mapping

import webob

from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.proxy.rates import Allowance
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage

REQUESTS_IN_FLIGHT = 32  # for one instance, over all its addresses


class Limits(Stage):
    """Answers 429 past the rate limit of an address, or an instance's requests in flight."""

    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._lock = threading.Lock()
        self._in_flight: Counter[str] = Counter()
        self._allowances: dict[tuple[Key, str, RateLimit | None], Allowance] = {}

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        with self._lock:
            for key, instance, limit in list(self._allowances):
                if key not in guests or limit != self.context.settings.rate_limit:
                    del self._allowances[key, instance, limit]

    def answer(self, exchange: Exchange) -> webob.Response:
        key, instance = exchange.key, exchange.guest.instance
        limit, target = self.context.settings.rate_limit, exchange.request.environ["REQUEST_URI"]
        with self._lock:
            if limit and (6 if ":" in key.address else 4) in limit.ip_versions:
                exchange.allowance = self._allowances.get(owner := (key, instance, limit))
                if not exchange.allowance:
                    exchange.allowance = self._allowances[owner] = Allowance(limit)
                if not exchange.allowance.admit(time.monotonic(), target):
                    raise Refusal(429, "limit", f"instance {instance} is over its rate limit")
            if self._in_flight[instance] >= REQUESTS_IN_FLIGHT:
                cause = f"instance {instance} has more than {REQUESTS_IN_FLIGHT} requests in flight"
                raise Refusal(429, "limit", cause)
            self._in_flight[instance] += 1
        try:
            return self.next_stage(exchange)
        finally:
            with self._lock:
                if count := self._in_flight.pop(instance) - 1:
                    self._in_flight[instance] = count
