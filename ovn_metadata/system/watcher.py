"""Runs jobs when a descriptor is ready, a timer is due, or another thread asks.

One thread waits for all descriptors and timers. An event only says "look again": a job is not told
what woke it, events that arrive together cause one run, and an event during a run causes another.
Jobs run in a shared pool, so one may block, but no job runs twice at once.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import select
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, NoReturn, TypeVar

from ovn_metadata.system import threads

T = TypeVar("T")


class Task:
    """A job that does nothing until it is woken. It may return the seconds until its next run.

    Every method is safe in any thread. In the agent, an exception from the job ends the process.
    """

    def __init__(self, job: Callable[[], float | None]) -> None:
        self._job = job
        self._events: dict[int, int] = {}  # by descriptor
        self._fired: list[int] = []  # descriptors that are disarmed until the job has run
        self._is_running = self._is_woken = self._is_closed = False

    @functools.cached_property
    def _watcher(self) -> _Watcher:
        """The one that it first used, even once a sandbox has given the process another."""
        with _creating:
            return _create()

    def wake(self, after_s: float = 0) -> None:
        """Run the job after that long. Of several pending times, the earliest alone counts."""
        watcher = self._watcher
        with watcher.lock:
            if after_s <= 0:
                self._start()
            elif (at := time.monotonic() + after_s) < watcher.timers.get(self, math.inf):
                watcher.set_timer(self, at)

    def follow(self, descriptor: int, events: int = select.EPOLLIN) -> None:
        """Run the job while `descriptor` is ready. `unfollow` it before closing it.

        Either may be repeated.
        """
        watcher = self._watcher
        with watcher.lock:
            self.unfollow(descriptor)
            watcher.epoll.register(descriptor, events | select.EPOLLONESHOT)
            self._events[descriptor], watcher.tasks[descriptor] = events, self

    def unfollow(self, descriptor: int) -> None:
        watcher = self._watcher
        with watcher.lock:
            if self._events.pop(descriptor, None) is not None:
                del watcher.tasks[descriptor]
                watcher.epoll.unregister(descriptor)

    def close(self) -> None:
        """Start no further run. One that has begun goes on."""
        with self._watcher.lock:
            self._is_closed = True
            for descriptor in list(self._events):
                self.unfollow(descriptor)

    def _start(self) -> None:
        if self._is_running:
            self._is_woken = True
        elif not self._is_closed:
            self._is_running = True
            self._watcher.submit(self._run)

    def _run(self) -> None:
        watcher = self._watcher
        with watcher.lock:
            self._is_woken, fired, self._fired = False, self._fired, []
        pause_s = self._job()
        with watcher.lock:
            self._is_running = False
            watcher.idle += 1
            for descriptor in self._events.keys() & fired:
                watcher.epoll.modify(descriptor, self._events[descriptor] | select.EPOLLONESHOT)
            if self._is_woken:
                self._start()
            if pause_s is not None:
                self.wake(pause_s)


class Pool(Executor):
    """Runs each function that is submitted at once, in the shared pool."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future: Future[T] = Future()

        def run() -> None:
            try:
                future.set_result(function(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        Task(run).wake()
        return future


class _Watcher:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.epoll = select.epoll()
        self.tasks: dict[int, Task] = {}  # by descriptor
        self.timers: dict[Task, float] = {}
        self.idle = 0  # threads of the pool, less the jobs that wait for one
        self._jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._wakes_at = math.inf
        self._interrupt = os.eventfd(0)
        self.epoll.register(self._interrupt, select.EPOLLIN)
        self.submit(self._wait)

    def set_timer(self, task: Task, at: float) -> None:
        self.timers[task] = at
        if at < self._wakes_at:
            os.eventfd_write(self._interrupt, 1)

    def submit(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)
        self.idle -= 1
        if self.idle < 0:
            with contextlib.suppress(RuntimeError):  # out of threads: it waits for a busy one
                threads.start("watcher", self._work)
                self.idle += 1

    def _work(self) -> NoReturn:
        while True:
            self._jobs.get()()

    def _wait(self) -> NoReturn:
        while True:
            with self.lock:
                now = time.monotonic()
                for task in [task for task, at in self.timers.items() if at <= now]:
                    del self.timers[task]
                    task._start()
                self._wakes_at = min(self.timers.values(), default=now + 3600)
            for descriptor, _ in self.epoll.poll(min(self._wakes_at - now, 3600)):
                with self.lock:
                    if descriptor == self._interrupt:
                        os.eventfd_read(descriptor)
                    elif ready := self.tasks.get(descriptor):
                        ready._fired.append(descriptor)
                        ready._start()


_creating = threading.Lock()
_create = functools.cache(_Watcher)
os.register_at_fork(after_in_child=_create.cache_clear)  # a child has none of our threads
