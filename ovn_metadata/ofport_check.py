"""How the proxy makes sure of a guest that is known by its OpenFlow port alone.

Flows outlive their port, so a guest that is given the same ofport travels under its predecessor's
Meta IP until the agent has followed. But Open vSwitch moves no port before its database says so.
For each such request the agent therefore catches up with that database, and looks again.
"""

from __future__ import annotations

import contextlib
import re
import threading
import time
from collections.abc import Callable
from pathlib import Path

from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.system import control, unix_socket

SOCKET = "witness.sock"  # in the shared state directory
PATIENCE_S = 8  # for an agent that is restarting; cloud-init gives up after 10 s
RETRY_S = 0.1

_ATTACHMENT = re.compile(r"(.+):(\d{1,5})", re.ASCII)


def attachment_id(bridge: str, ofport: int) -> str:
    return f"{bridge}:{ofport}"


def place_of(attachment: str) -> tuple[str, int] | None:
    """Return the bridge and the ofport of an attachment, if it is a port of a plain bridge."""
    found = _ATTACHMENT.fullmatch(attachment)
    return (found[1], int(found[2])) if found else None


def serve(shared: Path, doubt_about: Callable[[str, str], str]) -> None:
    """In the agent: answer with `doubt_about(attachment, address)`."""
    path = shared / SOCKET
    handlers = {"doubt": lambda attachment, address: doubt_about(str(attachment), str(address))}

    def listen() -> None:
        control.serve(unix_socket.listen(path, 0o666, 1024), handlers)

    def replace_if_deleted() -> None:
        while True:
            time.sleep(1)
            with contextlib.suppress(OSError):  # its directory is not back yet
                if not path.exists():
                    listen()

    listen()
    threading.Thread(target=replace_if_deleted, name="witness", daemon=True).start()


def doubt(key: Key, guest: Guest, shared: Path = Path()) -> str:
    """In the proxy: return why `guest` may not be who is asking, or nothing if it is sure to be."""
    if not place_of(guest.attachment):
        return ""
    deadline = time.monotonic() + PATIENCE_S
    while True:
        try:
            return str(
                control.ask(
                    shared / SOCKET, "doubt", attachment=guest.attachment, address=key.address
                )
            )
        except Error as error:
            if time.monotonic() > deadline:
                return f"the agent cannot vouch for port {guest.attachment}: {error}"
        time.sleep(RETRY_S)
