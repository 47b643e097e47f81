"""Stands in for systemd-python, which oslo.log's `use_journal` needs and PyPI has no wheel of."""

from __future__ import annotations

import socket
import struct
import sys

SOCKET = "/run/systemd/journal/socket"


def send(message: str, **fields: object) -> None:
    """Send one entry in journald's native protocol; without journald, to standard error."""
    datagram = b"".join(_field(*each) for each in {"MESSAGE": message, **fields}.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
            journald.sendto(datagram, SOCKET)
    except OSError:
        print(message, file=sys.stderr, flush=True)


def _field(name: str, value: object) -> bytes:
    """The form with a length, in which a newline is just text."""
    text = str(value).encode(errors="backslashreplace")
    return b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(text)), text)
