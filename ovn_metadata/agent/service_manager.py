"""What systemd is told besides readiness, which is all that oslo.service can tell it."""

from __future__ import annotations

import contextlib
import os
import socket


class ServiceManager:
    """Make it before the service starts: oslo.service then takes the address out of sight."""

    def __init__(self) -> None:
        address = os.environ.get("NOTIFY_SOCKET", "")
        self._address = f"\0{address[1:]}" if address.startswith("@") else address

    def __bool__(self) -> bool:
        return bool(self._address)

    def still_alive(self, status: str) -> None:
        message = f"WATCHDOG=1\nSTATUS={' '.join(status.split())}".encode(errors="replace")
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as end:
            end.sendto(message, socket.MSG_DONTWAIT, self._address)
