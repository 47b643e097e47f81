"""Logs a warning once, however often its cause recurs."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections import defaultdict
from collections.abc import Hashable

FLOOD_S = 300  # for what a guest can cause without end, and nobody calls `forget` for
MOST_OF_A_KIND = 100  # in that time: a guest can invent addresses


class LogOnce:
    """Safe in any thread. A flood of one kind hides none of another."""

    def __init__(self, log: logging.Logger, again_after_s: float = math.inf) -> None:
        self._log, self._again_after_s = log, again_after_s
        self._lock = threading.Lock()
        self._logged: dict[Hashable, set[str]] = defaultdict(set)
        self._since = time.monotonic()

    def warn(self, kind: Hashable, message: str, bug: BaseException | None = None) -> None:
        """Log `message`, with the traceback of `bug`, unless this kind has had it already."""
        with self._lock:
            if (now := time.monotonic()) > self._since + self._again_after_s:
                self._logged.clear()
                self._since = now
            logged = self._logged[kind]
            if message in logged or len(logged) >= MOST_OF_A_KIND:
                return
            logged.add(message)
        self._log.warning("%s", message, exc_info=bug)

    def forget(self, kind: Hashable) -> bool:
        """Note that the cause has passed. Return whether anything was logged for it."""
        with self._lock:
            return bool(self._logged.pop(kind, None))
