"""Hears of changes to the host's links and their tc filters. Anyone may listen."""

from __future__ import annotations

import errno
import socket
import struct
import threading
from collections.abc import Callable
from typing import NamedTuple

LINKS, TC = 0x1, 0x8
NEW_LINK, DELETED_LINK, DELETED_QDISC, DELETED_FILTER = 16, 17, 37, 45

# The type from the netlink header; then what messages about links and about tc have in common.
_START = struct.Struct("=4xH10x4xiI")


class Event(NamedTuple):
    kind: int
    ifindex: int
    flags: int  # a link's
    may_be_macvtap: bool


def listen(groups: int, callback: Callable[[Event | None], None]) -> None:
    """From now on, call `callback` in a thread: with each event, or None if some were lost."""
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    events.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
    events.bind((0, groups))

    def run() -> None:
        while True:
            try:
                message = events.recv(8192)
            except OSError as error:
                if error.errno != errno.ENOBUFS:
                    raise
                callback(None)
            else:
                kind, ifindex, flags = _START.unpack_from(message)
                callback(Event(kind, ifindex, flags, b"macvtap\0" in message))

    threading.Thread(target=run, name="link-events", daemon=True).start()
