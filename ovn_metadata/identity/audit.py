"""The issuer's record of what it was asked: a log line and a count for each token and refusal."""

from __future__ import annotations

import logging
import threading
from collections import Counter

import prometheus_client

from ovn_metadata.system import watcher

LOG = logging.getLogger(__name__)

PERIOD_S = 60
LINES_A_HOST = 60  # refusals in a period, after which they are only counted


class Audit:
    """Safe in any thread. Tokens need no limit here: each instance has one."""

    def __init__(self, registry: prometheus_client.CollectorRegistry) -> None:
        name, meaning = "ovn_metadata_issuer_requests", "Requests for a token, by HTTP status."
        counter = prometheus_client.Counter(name, meaning, ["status"], registry=registry)
        self._requests = {status: counter.labels(status) for status in (200, 400, 403, 429, 503)}
        self._lock = threading.Lock()
        self._logged: Counter[str] = Counter()  # refusals in this period, by host
        self._unlogged: Counter[tuple[str, int]] = Counter()  # by host and status
        self._summary = watcher.Task(self.summarize)

    def signed(self, address: str, what: str) -> None:
        self._requests[200].inc()
        LOG.info("signed token %s, from %s", what, address)

    def refused(self, host: str, address: str, status: int, why: str) -> None:
        """`host` is empty if the client has no good certificate."""
        self._requests[status].inc()
        with self._lock:
            self._logged[host] += 1
            if is_too_many := self._logged[host] > LINES_A_HOST:
                self._unlogged[host, status] += 1
        self._summary.wake(PERIOD_S)
        if not is_too_many:
            LOG.warning("refused host %r, from %s, with %d: %s", host, address, status, why)

    def summarize(self) -> None:
        """End the period, and log how many refusals had no line of their own."""
        with self._lock:
            unlogged, self._unlogged, self._logged = self._unlogged, Counter(), Counter()
        for (host, status), count in unlogged.items():
            LOG.warning("refused host %r %d more times with %d", host, count, status)
