"""Hears of changes to the host's links and their tc filters. Anyone may listen."""

from __future__ import annotations

import errno
import socket
from collections.abc import Callable

from ovn_metadata.host.kernel import netlink
from ovn_metadata.system import watcher

LINKS, TC = 0x1, 0x8

Event = tuple[int, bytes]  # a netlink message's type and body


class Listener:
    """Runs `job` while there is something to `take`. Safe in any thread."""

    def __init__(self, groups: int, job: Callable[[], None]) -> None:
        self._socket, self._task = netlink.Socket(), watcher.Task(job)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._socket.setblocking(False)
        self._socket.bind((0, groups))

    def start(self) -> None:
        self._task.follow(self._socket.fileno())

    def take(self) -> list[Event] | None:
        """Return all that has happened up to now, or None if some of it was lost."""
        events: list[Event] = []
        is_whole = True
        while True:
            try:
                messages = netlink.messages(self._socket.recv(1 << 16))
            except BlockingIOError:
                return events if is_whole else None
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                is_whole = False
            else:
                # A bridge announces its ports' coming and going in a family of its own.
                events += [(kind, body) for kind, body in messages if body[0] == socket.AF_UNSPEC]
