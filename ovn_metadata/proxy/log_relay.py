"""Sends the proxy's log to the agent, whose oslo.log writes it.

So the proxy needs no access to a log file, and a slow log never holds up a request. Each line on
the channel is a JSON array of [logger, level, time, message] records.
"""

from __future__ import annotations

import contextlib
import json
import logging
import socket
import threading
import time
from collections import deque

from ovn_metadata.system import watcher

ACCESS_LOGGER = "ovn_metadata.access"
MOST_WAITING = 20000  # records; beyond that the newest are dropped, and counted
GATHER_S = 0.05
RETIRING = b"\n"  # a line that says: this proxy takes no more connections
PING = b"?\n"  # a line that the agent sends
PONG = b"!"  # starts the line that answers it, which goes on with the kinds of its conditions


class Relay(logging.Handler):
    def __init__(self, channel: socket.socket) -> None:
        super().__init__()
        self._channel = channel
        self._waiting: deque[tuple[str, int, float, str]] = deque()
        self._dropped, self._is_due = 0, False
        self._sending = threading.Lock()
        self._sender = watcher.Task(self._send_soon)

    def emit(self, record: logging.LogRecord) -> None:
        self._add(record.name, record.levelno, self.format(record))

    def access(self, message: str) -> None:
        """Log a request, at a tenth of the cost of going through `logging`."""
        self._add(ACCESS_LOGGER, logging.INFO, message)

    def _add(self, logger: str, level: int, message: str) -> None:
        if len(self._waiting) >= MOST_WAITING:
            self._dropped += 1
            return
        self._waiting.append((logger, level, time.time(), message))
        if not self._is_due:
            self._is_due = True
            self._sender.wake(GATHER_S)

    def send(self, line: bytes) -> None:
        self.flush()
        with self._sending, contextlib.suppress(OSError):
            self._channel.sendall(line)

    def flush(self) -> None:
        with self._sending, contextlib.suppress(OSError):  # the agent has gone
            records = [self._waiting.popleft() for _ in range(len(self._waiting))]
            dropped, self._dropped = self._dropped, 0
            if dropped:
                records.append(
                    (
                        __name__,
                        logging.WARNING,
                        time.time(),
                        f"the log cannot keep up: {dropped} lines were dropped",
                    )
                )
            if records:
                self._channel.sendall(json.dumps(records).encode() + b"\n")

    def _send_soon(self) -> None:
        self._is_due = False
        self.flush()


def replay(line: bytes, pid: int) -> None:
    """In the agent: log the records of one line as the proxy's."""
    for name, level, created, message in json.loads(line):
        logger = logging.getLogger(name if name.startswith("ovn_metadata.") else __package__)
        if logger.isEnabledFor(level):
            record = logger.makeRecord(logger.name, level, "proxy", 0, "%s", (message,), None)
            record.created, record.msecs, record.process = created, created % 1 * 1000, pid
            logger.handle(record)
