"""Warnings that a guest can cause without end."""

from __future__ import annotations

import logging
import threading
import time
from collections import defaultdict

QUIET_S = 300
MOST_OF_A_KIND = 100  # in that time: a guest can invent addresses


class Limiter:
    """Logs a warning once in a while. A flood of one kind hides none of another."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._lock = threading.Lock()
        self._said: dict[str, set[str]] = defaultdict(set)
        self._forget_at = 0.0

    def warn(self, kind: str, message: str) -> None:
        with self._lock:
            if (now := time.monotonic()) > self._forget_at:
                self._said.clear()
                self._forget_at = now + QUIET_S
            said = self._said[kind]
            if message in said or len(said) >= MOST_OF_A_KIND:
                return
            said.add(message)
        self._log.warning("%s", message)
