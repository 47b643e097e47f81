"""The addresses of Nova's name. A slow or failing name server leaves us with the last ones."""

from __future__ import annotations

import socket
import threading
import time
from typing import Any

from ovn_metadata.proxy.backend import Unreachable
from ovn_metadata.system import watcher

GOOD_FOR_S = 1.0
WAIT_FOR_NEWER_S = 0.25


class Addresses:
    """Resolves one name, at most once a second. Safe in any thread."""

    def __init__(self, host: str, port: int) -> None:
        self._host, self._port = host, port
        self._lock = threading.Lock()
        self._found: list[tuple[int, Any]] = []
        self._problem = ""
        self._asked_at = -GOOD_FOR_S
        self._answered = threading.Event()
        self._answered.set()

    def get(self, deadline: float) -> list[tuple[int, Any]]:
        """Return each with its family. getaddrinfo has no time-out, so it runs beside us."""
        with self._lock:
            now = time.monotonic()
            if self._answered.is_set() and (now > self._asked_at + GOOD_FOR_S or not self._found):
                answered = threading.Event()
                watcher.Task(lambda: self._look_up(answered)).wake()
                self._asked_at, self._answered = now, answered
            answered = self._answered
            until = self._asked_at + WAIT_FOR_NEWER_S if self._found else deadline
        is_answered = answered.wait(until - now)
        if not self._found:
            raise Unreachable(503, self._problem if is_answered else "no name server answers")
        return self._found

    def _look_up(self, answered: threading.Event) -> None:
        try:
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            self._found = [(family, address) for family, *_, address in found]
        except (OSError, UnicodeError) as error:
            self._problem = getattr(error, "strerror", None) or str(error)
        finally:
            answered.set()
