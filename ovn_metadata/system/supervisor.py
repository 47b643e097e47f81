"""Keeps processes running: the proxy, the helper and the haproxies.

A process is replaced when it ends, or when it has missed several pings in a row. Pings are
counted, not seconds, or an agent that was frozen itself would blame the others.
"""

from __future__ import annotations

import logging
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from ovn_metadata.system import conditions, watcher
from ovn_metadata.system.backoff import Backoff

LOG = logging.getLogger(__name__)

STEADY_AFTER_S = 2  # a process that ends sooner is replaced only after a pause


@dataclass
class _Process:
    pid: int
    label: str
    pidfd: int
    misses: int
    since: float = field(default_factory=time.monotonic)


class Supervisor:
    """Supervises the processes of one kind, which names the condition `KIND_hung`.

    `ping(pids)` returns those that do not answer in time; an exception means that it cannot tell.
    `replace(pid, is_hung)` is called once a process is no longer followed, and again after a pause
    if it raises. It kills a hung process, and starts the successor or has that done. Both may
    block. `misses` says after how many pings a process is reported, and after how many replaced.
    """

    def __init__(
        self,
        kind: str,
        ping: Callable[[list[int]], Collection[int]],
        replace: Callable[[int, bool], None],
        every_s: float = 2,
        misses: tuple[int, int] = (2, 4),
    ) -> None:
        self._kind, self._ping, self._replace = kind, ping, replace
        self._every_s, (self._report_after, self._replace_after) = every_s, misses
        self._lock = threading.RLock()
        self._processes: dict[int, _Process] = {}
        self._to_replace: dict[int, tuple[float, bool]] = {}  # by pid: when, and whether it hangs
        self._backoff = Backoff(0.05, 5)
        self._exits = select.epoll()
        self._replacer, self._pinger = watcher.Task(self._replace_due), watcher.Task(self._ping_all)
        self._replacer.follow(self._exits.fileno())
        self._pinger.wake(every_s)

    def start(self) -> None:
        """Have the first process started, by `replace(0, False)`."""
        self._schedule(0, 0, False)

    def follow(self, pid: int, label: str = "", extra_misses: int = 0) -> None:
        """Supervise a process, which may miss more pings at first. It need not be our child."""
        with self._lock:
            if pid not in self._processes:
                label = label or f"the {self._kind}"
                process = _Process(pid, label, os.pidfd_open(pid), -extra_misses)
                self._processes[pid] = process
                self._exits.register(process.pidfd, select.EPOLLIN)

    def forget(self, pid: int) -> None:
        """Stop supervising a process, as before it is stopped on purpose."""
        with self._lock:
            if process := self._processes.pop(pid, None):
                self._exits.unregister(process.pidfd)
                os.close(process.pidfd)
        conditions.clear(f"{self._kind}_hung", str(pid))

    def retire(self, pid: int, *, is_hung: bool = False) -> None:
        """Have a process replaced, if it is still followed."""
        with self._lock:
            if not (process := self._processes.pop(pid, None)):
                return
            self._exits.unregister(process.pidfd)
            os.close(process.pidfd)
            if is_steady := time.monotonic() > process.since + STEADY_AFTER_S:
                self._backoff.reset()
            self._schedule(pid, 0 if is_steady else self._backoff.next_s(), is_hung)

    def close(self) -> None:
        self._replacer.close()
        self._pinger.close()

    def _schedule(self, pid: int, pause_s: float, is_hung: bool) -> None:
        with self._lock:
            self._to_replace[pid] = time.monotonic() + pause_s, is_hung
        self._replacer.wake()

    def _replace_due(self) -> float | None:
        with self._lock:
            ended = dict(self._exits.poll(0))
            for process in [each for each in self._processes.values() if each.pidfd in ended]:
                self.retire(process.pid)
            now = time.monotonic()
            due = [pid for pid, (at, _) in self._to_replace.items() if at <= now]
            hung = {pid: self._to_replace.pop(pid)[1] for pid in due}
        for pid, is_hung in hung.items():
            try:
                self._replace(pid, is_hung)
            except Exception as error:  # whatever it is, the next try may get past it
                detail = f"the {self._kind} cannot be started again: {error}"
                conditions.set(f"{self._kind}_hung", detail, str(pid))
                self._schedule(pid, self._backoff.next_s(), is_hung)
            else:
                conditions.clear(f"{self._kind}_hung", str(pid))
        with self._lock:
            times = [at - time.monotonic() for at, _ in self._to_replace.values()]
        return min(times, default=None)

    def _ping_all(self) -> float:
        began, processes = time.monotonic(), list(self._processes.copy().values())
        try:
            silent = self._ping([process.pid for process in processes]) if processes else ()
        except Exception as error:  # such as a helper that is being replaced
            LOG.debug("cannot ping the %s: %s", self._kind, error)
            return self._every_s
        with self._lock:
            for process in processes:
                if self._processes.get(process.pid) is process:
                    self._count(process, process.pid in silent)
        return began + self._every_s - time.monotonic()

    def _count(self, process: _Process, is_silent: bool) -> None:
        process.misses = process.misses + 1 if is_silent else 0
        if process.misses < self._report_after:
            conditions.clear(f"{self._kind}_hung", str(process.pid))
            return
        detail = f"{process.label} does not answer, and will be replaced"
        conditions.set(f"{self._kind}_hung", detail, str(process.pid))
        if process.misses >= self._replace_after:
            self.retire(process.pid, is_hung=True)
