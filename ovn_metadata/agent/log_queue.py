"""Writes the log in a thread of its own, so that a log which is not read stalls nobody else."""

from __future__ import annotations

import copy
import logging
import os
import queue
import sys
import threading
from collections.abc import Iterator

from ovn_metadata.system import conditions, threads

MOST_WAITING = 20000  # lines; beyond that the newest are dropped, and counted
FLUSH_S = 0.5

_CONTROLS = {code: repr(chr(code))[1:-1] for code in [*range(32), *range(127, 160)]}
_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4, logging.DEBUG: 7}


class LogQueue:
    def __init__(self) -> None:
        self.dropped = 0
        self._waiting: queue.SimpleQueue[
            tuple[logging.Handler, logging.LogRecord] | threading.Event
        ] = queue.SimpleQueue()
        self._failure = ""  # why the latest line could not be written
        self._taken = self._taken_before = self._waiting_before = 0
        threads.start("log", self._write)

    def take_over(self) -> None:
        """Put the queue before each handler that there now is."""
        for logger in loggers():
            logger.handlers = [
                each if isinstance(each, _Queued | logging.NullHandler) else _Queued(self, each)
                for each in logger.handlers
            ]

    def put(self, handler: logging.Handler, record: logging.LogRecord) -> None:
        if self._waiting.qsize() < MOST_WAITING:
            self._waiting.put((handler, record))
        else:
            self.dropped += 1

    def fail(self, record: logging.LogRecord) -> None:
        """Stands in for a handler's `handleError`, which prints a traceback for each line."""
        self.dropped += 1
        self._failure = str(sys.exc_info()[1])

    def flush(self) -> bool:
        """Return whether all that was logged is written, after a moment at most."""
        self._waiting.put(written := threading.Event())
        return written.wait(FLUSH_S)

    def check(self) -> None:
        """Raise or clear the condition `log_blocked`. Call it every few seconds."""
        is_stuck = self._waiting_before and self._taken == self._taken_before
        self._taken_before, self._waiting_before = self._taken, self._waiting.qsize()
        if cause := "nothing reads it" if is_stuck else self._failure:
            conditions.set("log_blocked", f"the log cannot be written: {cause}")
        else:
            conditions.clear("log_blocked")

    def _write(self) -> None:
        while True:
            item = self._waiting.get()
            self._taken += 1
            if isinstance(item, threading.Event):
                item.set()
                continue
            dropped = self.dropped
            try:
                item[0].handle(item[1])
            except OSError:  # one that opens its file again does not call `handleError`
                self.fail(item[1])
            if dropped == self.dropped:
                self._failure = ""


def loggers() -> Iterator[logging.Logger]:
    everyone = [logging.root, *logging.root.manager.loggerDict.values()]
    return (each for each in everyone if isinstance(each, logging.Logger))


class _Queued(logging.Handler):
    def __init__(self, log: LogQueue, handler: logging.Handler) -> None:
        super().__init__(handler.level)
        self._log, self._handler = log, handler
        handler.handleError = log.fail  # type: ignore[method-assign]
        if _writes_to_journal(handler):
            handler.setFormatter(_WithPriority(handler.formatter or logging.Formatter()))

    def handle(self, record: logging.LogRecord) -> bool:
        """Queue a record, escaped: a name must not forge a line, nor control a terminal."""
        record, message = copy.copy(record), record.getMessage()
        record.msg = message if message.isprintable() else message.translate(_CONTROLS)
        record.args = None
        self._log.put(self._handler, record)
        return True

    def flush(self) -> None:
        self._log.flush()


def _writes_to_journal(handler: logging.Handler) -> bool:
    if (stream := getattr(handler, "stream", None)) not in (sys.stdout, sys.stderr):
        return False
    status = os.fstat(stream.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{status.st_dev}:{status.st_ino}"


class _WithPriority(logging.Formatter):
    """Starts each line with its priority, which journald reads from there."""

    def __init__(self, formatter: logging.Formatter) -> None:
        self._formatter = formatter

    def format(self, record: logging.LogRecord) -> str:
        prefix = f"<{_PRIORITIES.get(record.levelno, 6)}>"
        return "\n".join(prefix + line for line in self._formatter.format(record).split("\n"))
