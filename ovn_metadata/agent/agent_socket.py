"""The socket on which the proxy asks the agent for instances and for identity tokens."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
import pickle
import threading
from collections.abc import Callable
from typing import Any

from ovn_metadata import guest_table
from ovn_metadata.config import Config
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.source import guards
from ovn_metadata.system import conditions, control, unix_socket


class AgentSocket:
    """Make it before `parts` starts. It listens only while the proxy has something to ask for."""

    def __init__(self, parts: Parts, table: guest_table.Writer) -> None:
        self._path, self._backlog = parts.config.state.agent_socket, parts.config.backlog
        self._parts, self._table = parts, table
        self._handlers: dict[str, Callable[..., object]] = {}
        self._lock = threading.Lock()
        self._path.unlink(missing_ok=True)  # an earlier agent's
        if not parts.config.has_remote_backend:
            parts.instances.on_change = table.invalidate_instances
            for descriptor in parts.instances.watches.descriptors:
                table.instance_events.register(descriptor)
            self._handlers["instance"] = self._instance
        self.reconfigure(parts.config)

    def reconfigure(self, config: Config) -> None:
        if not config.identity:
            self._handlers.pop("token", None)
            conditions.clear("issuer")
            return
        from ovn_metadata.identity.client import Client

        reader = guest_table.Reader(self._table.descriptors)
        client = Client(config.identity, lambda key: reader.look_up(key)[0])
        hop_limits = self._parts.shared(guards.hop_limits)

        def token(**request: Any) -> tuple[int, str]:
            if hop_limits.lacks_last_hop():
                return 503, "the rule that keeps tokens from a guest's containers is not in place"
            return client.token(**request)

        self._handlers["token"] = token

    def ensure(self) -> None:
        """Listen, also again if the socket was deleted."""
        with self._lock, contextlib.suppress(OSError):
            if self._handlers and not os.path.lexists(self._path):
                # Only those who were handed the shared directory can reach it.
                control.serve(unix_socket.listen(self._path, 0o666, self._backlog), self._handlers)

    def _instance(self, id: str, since: float | None) -> dict[str, str]:
        """Answer `proxy.backends.local.handover`; with nothing, if its copy of `since` is good."""
        directory = self._parts.instances
        if isinstance(instance := directory.latest(id), str):
            return {"refusal": instance}
        if since is not None and directory.changed_at < since:
            return {}
        content = pickle.dumps(dataclasses.replace(instance, layers=()))
        return {"instance": base64.b64encode(content).decode()}
