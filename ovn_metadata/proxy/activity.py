"""What the proxy has done: the access log, counts for metrics, and each guest's last request."""

from __future__ import annotations

import bisect
import threading
import time
from collections import Counter
from collections.abc import Callable, Container
from typing import Any

from ovn_metadata.guest_table import Guest, Key

LATENCY_BUCKETS_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
LONGEST_LOGGED_PATH = 200


class Activity:
    """Counts and logs requests. Safe in any thread."""

    def __init__(self, log_access: Callable[[str], None]) -> None:
        self._log_access = log_access
        self._lock = threading.Lock()
        self._statuses: Counter[int] = Counter()
        self._latencies = [0] * (len(LATENCY_BUCKETS_S) + 1)
        self._latency_sum_s = 0.0
        self._last: dict[str, dict[str, Any]] = {}  # by port
        self._last_errors: dict[str, dict[str, Any]] = {}

    def backend_took(self, seconds: float) -> None:
        with self._lock:
            self._latencies[bisect.bisect_left(LATENCY_BUCKETS_S, seconds)] += 1
            self._latency_sum_s += seconds

    def answered(
        self, key: Key, guest: Guest | None, environ: Any, outcome: tuple[int, float, str]
    ) -> None:
        """`outcome` is the status, the seconds that it took, and what went wrong."""
        (status, seconds, error), method = outcome, environ["REQUEST_METHOD"]
        path, now = environ["REQUEST_URI"].partition("?")[0][:LONGEST_LOGGED_PATH], time.time()
        with self._lock:
            self._statuses[status] += 1
            if guest:
                self._last[guest.port] = {"time": now, "path": path, "status": status}
                if error:
                    self._last_errors[guest.port] = {"time": now, "error": error}
        instance = guest.instance if guest and not guest.refusal else "-"
        self._log_access(
            f"instance={instance} network={guest.attachment if guest else key.scope} "
            f"source={key.address} method={method} path={path!a} status={status} "
            f"time={seconds * 1000:.1f}ms"
        )

    def keep_only(self, ports: Container[str]) -> None:
        with self._lock:
            for by_port in (self._last, self._last_errors):
                for port in [port for port in by_port if port not in ports]:
                    del by_port[port]

    def status(self) -> dict[str, Any]:
        with self._lock:
            return {
                "requests": {str(status): count for status, count in self._statuses.items()},
                "backend_latency": {
                    "bounds_s": LATENCY_BUCKETS_S,
                    "counts": list(self._latencies),
                    "sum_s": self._latency_sum_s,
                },
                "last_requests": dict(self._last),
                "last_errors": dict(self._last_errors),
            }
