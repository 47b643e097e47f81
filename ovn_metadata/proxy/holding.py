"""Keeps a client waiting for longer than it would bear silence."""

from __future__ import annotations

import threading
import time

from ovn_metadata.proxy import documents
from ovn_metadata.proxy.stage import Context, Exchange

BORNE_SILENCE_S = 8.0  # cloud-init gives up after 10
CONTINUE_EVERY_S = 4.0
HAS_SPOKEN = "proxy.has_spoken"  # in the environment of a request that got an interim reply


class Hold:
    """An interim reply resets the timers of haproxy and the client, so cloud-init can wait until
    `deadline`. Other clients may not take several, and wait no longer than haproxy does.
    """

    def __init__(self, context: Context, exchange: Exchange, deadline: float, timeout_s: float):
        self._context, self._environ = context, exchange.request.environ
        self._spoke_at, self._every_s = exchange.began, min(CONTINUE_EVERY_S, timeout_s / 2)
        self._speaks = (
            deadline > exchange.began
            and self._environ["SERVER_PROTOCOL"] == "HTTP/1.1"
            and bool(documents.cloud_init(self._environ))
        )
        self.ends_at = exchange.began + timeout_s
        if self._speaks:
            self.ends_at = max(deadline, exchange.began + min(BORNE_SILENCE_S, timeout_s))
        self.deadline = min(deadline, self.ends_at)  # after which nothing is asked again

    def wait(self, seconds: float, done: threading.Event | None = None) -> bool:
        """Return whether `done` was set in that time, and before `ends_at`."""
        done, until = done or threading.Event(), min(time.monotonic() + seconds, self.ends_at)
        while not done.wait(min(until - time.monotonic(), self._every_s / 8)):
            if not self._context.has_agent:  # haproxy or the guest then asks the next proxy
                raise ConnectionAbortedError
            now = time.monotonic()
            if self._speaks and now > self._spoke_at + self._every_s:
                self.speak()
            if now >= until:
                return False
        return True

    def speak(self) -> None:
        if self._speaks:
            self._spoke_at, self._environ[HAS_SPOKEN] = time.monotonic(), True
            try:
                self._environ["server.send_continue"]()
            except OSError:
                raise ConnectionAbortedError from None
