"""Time-outs that cost a read or write nothing. Python's own poll the socket before each."""

from __future__ import annotations

import socket
import struct

EXPIRED = (TimeoutError, BlockingIOError)  # what a read or write then raises


def set_on(connected: socket.socket, seconds: float) -> None:
    if type(connected) is not socket.socket:  # TLS takes the kernel's for a reason to try again
        connected.settimeout(seconds)
        return
    connected.setblocking(True)
    timeval = struct.pack("ll", *divmod(int(seconds * 1_000_000) + 1, 1_000_000))
    for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
        connected.setsockopt(socket.SOL_SOCKET, option, timeval)
