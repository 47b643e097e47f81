"""The socket on which the proxy asks the agent for identity tokens, while identity is on."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

from ovn_metadata import guest_table
from ovn_metadata.config import Config
from ovn_metadata.system import conditions, control, unix_socket


class IdentitySocket:
    def __init__(self, config: Config, table: guest_table.Writer) -> None:
        self._path, self._table = config.state.identity_socket, table
        self._handlers: dict[str, Callable[..., object]] = {}
        self._lock = threading.Lock()
        self._path.unlink(missing_ok=True)  # an earlier agent's
        self.reconfigure(config)

    def reconfigure(self, config: Config) -> None:
        if not config.identity:
            self._handlers.clear()
            conditions.clear("issuer")
            return
        from ovn_metadata.identity.client import Client

        reader = guest_table.Reader(self._table.descriptors)
        self._handlers["token"] = Client(config.identity, lambda key: reader.look_up(key)[0]).token

    def ensure(self) -> None:
        """Listen, also again if the socket was deleted. The proxy reports it if this fails."""
        with self._lock, contextlib.suppress(OSError):
            if self._handlers and not os.path.lexists(self._path):
                # Only those who were handed the shared directory can reach it.
                control.serve(unix_socket.listen(self._path, 0o666), self._handlers)
