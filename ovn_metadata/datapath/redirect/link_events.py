"""Hears of changes to the host's links and their tc filters. Anyone may listen."""

from __future__ import annotations

import errno
import select
import socket
import threading
from collections.abc import Callable

from ovn_metadata.host.kernel import netlink

LINKS, TC = 0x1, 0x8

Event = tuple[int, bytes]  # a netlink message's type and body


class Listener:
    """Calls `wake`, in a thread, when there is something new to `take`."""

    def __init__(self, groups: int, wake: Callable[[], object]) -> None:
        self._socket, self._wake = netlink.Socket(), wake
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self._socket.setblocking(False)
        self._socket.bind((0, groups))

    def start(self) -> None:
        threading.Thread(target=self._run, name="link-events", daemon=True).start()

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

    def _run(self) -> None:
        poller = select.epoll()
        poller.register(self._socket, select.EPOLLIN | select.EPOLLET)
        while poller.poll():
            self._wake()
