"""A quick check that no port has changed in Open vSwitch's database.

Each reply on a plain bridge waits for a round trip to that database, which through the IDL costs
more than the request itself. This is a second connection that monitors the ports. The server sends
pending updates before it answers an echo, so an echo's reply alone means that nothing has changed.
"""

from __future__ import annotations

import contextlib
import json
from typing import Any

from ovs import stream

from ovn_metadata.ovs.database import CATCH_UP_S, Database

_COLUMNS = {
    "Bridge": ["ports"],
    "Port": ["interfaces"],
    "Interface": ["ofport", "ofport_request", "external_ids"],
}


class PortProbe:
    """Catches up with the server as `Database` does, for one thread at a time."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._stream: Any = None  # open only while the replica has all that it has announced

    def catch_up(self) -> None:
        """Return once the replica has every change to a port from before this call."""
        if self._stream and self._database.live and self._is_all(self._stream, "echo"):
            return
        if self._stream:
            self._stream.close()
        self._stream, opened = None, self._open()
        with contextlib.ExitStack() as on_failure:
            if opened:
                on_failure.callback(opened.close)
            self._database.catch_up_with_server()
            on_failure.pop_all()
        self._stream = opened

    def _open(self) -> Any:
        if not (address := self._database.server):
            return None
        error, opened = stream.Stream.open_block(stream.Stream.open(address), 1000 * CATCH_UP_S)
        tables = {
            name: {"columns": _COLUMNS[name], "select": {"initial": False}} for name in _COLUMNS
        }
        if not error and not self._is_all(opened, "monitor", self._database.schema, None, tables):
            opened.close()
            return None
        return opened

    @staticmethod
    def _is_all(opened: Any, method: str, *params: object) -> bool:
        """Send a request, and return whether an empty reply is all that the server then sends."""
        try:
            opened.socket.settimeout(CATCH_UP_S)
            opened.socket.sendall(
                json.dumps({"id": 0, "method": method, "params": params}).encode()
            )
            reply = json.loads(opened.socket.recv(256))
        except (OSError, ValueError):
            return False
        return reply.get("id") == 0 and reply.get("result") in ([], {})
