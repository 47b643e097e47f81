"""Notices when something inside one of our namespaces, or the namespace itself, is changed.

One netlink socket in the helper hears all of them. Only the type and the origin of an event are
read: it says "look again", no more. The agent's call for the news waits until there is some.
"""

from __future__ import annotations

import contextlib
import errno
import functools
import logging
import os
import select
import socket
import struct
import threading
import time
from collections.abc import Callable, Sequence

from ovn_metadata.errors import Error
from ovn_metadata.host import helper
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import netns
from ovn_metadata.host.kernel.rtnetlink import NUD_NOARP, NUD_PERMANENT

LOG = logging.getLogger(__name__)

LONGEST_WAIT_S = 10
GATHER_S = 0.5  # for the rest of a change, and for our own work to be known as such
RETRY_S = 1

_SOL_NETLINK, _LISTEN_ALL_NSID, _SO_RCVBUFFORCE = 270, 8, 33
# Links, neighbours, tc, IPv4 addresses, routes and rules, IPv6 addresses, routes and rules.
_GROUPS = 0x1 | 0x4 | 0x8 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x40000
_NEWLINK, _NEWNEIGH, _DELNEIGH = 16, 28, 29
_DELETIONS = {17, 21, 25, 29, 33, 37, 45}  # link, address, route, neighbour, rule, qdisc, filter


def may_be_drift(kind: int, neighbour_state: int) -> bool:
    """Judge an event by its netlink type and, if it is about a neighbour, that one's state."""
    if kind == _NEWNEIGH:
        return bool(neighbour_state & NUD_PERMANENT)
    if kind == _DELNEIGH:
        # The kernel expires its own loopback and multicast entries, in all namespaces at once.
        return neighbour_state != NUD_NOARP
    return kind == _NEWLINK or kind in _DELETIONS


class _Events:
    """The helper's side."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.followed: dict[str, tuple[int | None, int | None]] = {}  # name: nsid, identity
        self.heard: dict[int, set[int]] = {}  # nsid: types of event
        self.lost = True  # a new helper knows nothing of what its predecessor followed

    @functools.cached_property
    def _socket(self) -> socket.socket:
        events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK)
        events.setsockopt(_SOL_NETLINK, _LISTEN_ALL_NSID, 1)
        events.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
        events.bind((0, _GROUPS))
        return events

    @functools.cached_property
    def _mounts(self) -> int:
        """Signals any change of the mounts, and a named namespace is one."""
        return os.open("/proc/self/mountinfo", os.O_RDONLY)

    def wait(self, timeout_s: float) -> bool:
        """Wait for an event of either kind, and return whether a mount has changed."""
        waiting = select.poll()
        waiting.register(self._mounts, select.POLLPRI)
        waiting.register(self._socket, select.POLLIN)
        return self._mounts in dict(waiting.poll(max(0, timeout_s) * 1000))

    def read(self) -> None:
        while True:
            try:
                header, origins, _, _ = self._socket.recvmsg(26, 64)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    return
                self.lost = True
                continue
            kind, neighbour_state = struct.unpack("=4xH18xH", header.ljust(26))
            if origins and may_be_drift(kind, neighbour_state):
                self.heard.setdefault(struct.unpack("=i", origins[0][2])[0], set()).add(kind)


_events = _Events()


def follow(namespace: str, nsid: int | None) -> None:
    """In the helper, after a namespace was made to match: report what happens to it from now on."""
    with _events.lock:
        _events.followed[namespace] = (nsid, netns.identity(namespace))
    ignore_echo(namespace)


def ignore_echo(namespace: str) -> None:
    """In the helper: what was just added to a namespace is our own work."""
    with _events.lock:
        _events.read()
        nsid, _ = _events.followed.get(namespace, (None, None))
        if nsid in _events.heard:
            _events.heard[nsid] &= _DELETIONS


def unfollow(namespace: str) -> None:
    with _events.lock:
        _events.followed.pop(namespace, None)


@privileged
def changed_namespaces() -> Sequence[str] | None:
    """Return those that were touched since the last call, or None if any may have been."""
    deadline = time.monotonic() + LONGEST_WAIT_S
    remounted = _events.wait(0)
    while True:
        with _events.lock:
            _events.read()
            heard, lost, _events.heard, _events.lost = _events.heard, _events.lost, {}, False
            changed = [
                name
                for name, (nsid, identity) in _events.followed.items()
                if (nsid is not None and heard.get(nsid))
                or (remounted and netns.identity(name) != identity)
            ]
        if lost or changed or time.monotonic() >= deadline:
            return None if lost else changed
        remounted = _events.wait(deadline - time.monotonic())
        if time.monotonic() < deadline:
            time.sleep(GATHER_S)


class Watch:
    """The agent's side: tells each subscriber the name of a changed namespace, or None."""

    def __init__(self) -> None:
        self._subscribers: list[Callable[[str | None], None]] = []

    def subscribe(self, callback: Callable[[str | None], None]) -> None:
        self._subscribers.append(callback)

    def start(self) -> None:
        changed_namespaces()  # the first answer is always None
        threading.Thread(target=self._run, name="drift", daemon=True).start()

    def _run(self) -> None:
        with contextlib.suppress(Error, OSError):
            helper.warm_up()  # while the databases' first rows arrive
        while True:
            try:
                changed = changed_namespaces()
            except Exception as error:
                LOG.debug("cannot ask the helper for drift: %s", error)
                time.sleep(RETRY_S)
                continue
            for name in [None] if changed is None else changed:
                for callback in self._subscribers:
                    callback(name)
            if changed:
                time.sleep(GATHER_S)
