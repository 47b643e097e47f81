"""Notices when something inside one of our namespaces, or the namespace itself, is changed.

One netlink socket, which the helper opens for the agent, hears all of them. Only the type and the
origin of an event are read: it says "look again", no more.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import struct
import threading
from collections.abc import Callable, Iterator

from ovn_metadata.host import root_sockets
from ovn_metadata.host.kernel import netlink, netns
from ovn_metadata.system import watcher

GATHER_S = 0.5  # for the rest of a change

_DELETIONS = {17, 21, 25, 29, 33, 37, 45}  # link, address, route, neighbour, rule, qdisc, filter


def may_be_drift(kind: int, neighbour_state: int) -> bool:
    """Judge an event by its netlink type and, if it is about a neighbour, that one's state."""
    if kind == netlink.NEW_NEIGHBOUR:
        return bool(neighbour_state & netlink.NUD_PERMANENT)
    if kind == netlink.DELETE_NEIGHBOUR:
        # The kernel expires its own loopback and multicast entries, in all namespaces at once.
        return neighbour_state != netlink.NUD_NOARP
    return kind == netlink.NEW_LINK or kind in _DELETIONS


class Watch:
    """Tells each subscriber the name of a changed namespace, or None if any may have changed."""

    def __init__(self) -> None:
        self._subscribers: list[Callable[[str | None], None]] = []
        self._lock = threading.Lock()
        self._events: socket.socket | None = None
        self._followed: dict[str, tuple[int, int | None]] = {}  # by name: nsid and identity
        self._changing: set[str] = set()
        self._heard: dict[int, set[int]] = {}  # by nsid: types of event
        self._has_lost_events = self._is_remounted = False
        self._reporter = watcher.Task(self._report)
        self._listener, self._mounts = watcher.Task(self._gather), watcher.Task(self._remounted)

    def subscribe(self, callback: Callable[[str | None], None]) -> None:
        self._subscribers.append(callback)

    def start(self) -> None:
        self._events = root_sockets.fetch(root_sockets.EVENTS)
        self._listener.follow(self._events.fileno())
        # This signals any change of the mounts, and a named namespace is one.
        self._mounts.follow(os.open("/proc/self/mountinfo", os.O_RDONLY), select.EPOLLPRI)

    @contextlib.contextmanager
    def changing(self, namespace: str) -> Iterator[None]:
        """Take what the block adds to a namespace for our own work, and follow it from then on."""
        self._changing.add(namespace)
        try:
            yield
        finally:
            with self._lock, netlink.Socket() as kernel:
                self._changing.discard(namespace)
                self._read()
                with contextlib.suppress(OSError):  # it could not be made
                    nsid = kernel.namespace_id(namespace)
                    self._followed[namespace] = nsid, netns.identity(namespace)
                    if deletions := self._heard.pop(nsid, set()) & _DELETIONS:
                        self._heard[nsid] = deletions
                        self._reporter.wake(GATHER_S)

    def forget(self, namespace: str) -> None:
        """Stop following a namespace, before it is removed."""
        with self._lock:
            self._followed.pop(namespace, None)

    def _gather(self) -> None:
        """Let events queue up for a while: a busy host has many that are none of our business."""
        assert self._events
        self._listener.unfollow(self._events.fileno())
        self._reporter.wake(GATHER_S)

    def _remounted(self) -> None:
        self._is_remounted = True
        self._reporter.wake(GATHER_S)

    def _read(self) -> None:
        while self._events:
            try:
                header, origins, _, _ = self._events.recvmsg(26, 64)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    return
                self._has_lost_events = True
                continue
            kind, neighbour_state = struct.unpack("=4xH18xH", header.ljust(26))
            if origins and may_be_drift(kind, neighbour_state):
                self._heard.setdefault(struct.unpack("=i", origins[0][2])[0], set()).add(kind)
                self._reporter.wake(GATHER_S)

    def _report(self) -> None:
        assert self._events
        with self._lock:
            self._read()
            is_remounted, self._is_remounted = self._is_remounted, False
            heard, self._heard = self._heard, {}
            changed: list[str | None] = []
            for name, (nsid, identity) in self._followed.items():
                if name in self._changing:
                    self._heard[nsid] = heard.get(nsid, set())
                elif heard.get(nsid) or (is_remounted and netns.identity(name) != identity):
                    changed.append(name)
            if self._has_lost_events:
                self._has_lost_events, changed = False, [None]
        self._listener.follow(self._events.fileno())
        for each in changed:
            for callback in self._subscribers:
                callback(each)
