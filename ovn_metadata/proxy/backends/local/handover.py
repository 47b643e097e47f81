"""How the agent hands instances to the proxy, which opens no instance file.

The proxy asks on the agent's socket, and keeps the answer until the guest table says that an
instance may have changed. So a request normally costs no round trip, and yet sees every edit that
was complete before it.
"""

from __future__ import annotations

import base64
import pickle
import threading
import time
from pathlib import Path
from typing import NamedTuple

from ovn_metadata import guest_table
from ovn_metadata.config import State
from ovn_metadata.errors import Error
from ovn_metadata.store.instance import Instance
from ovn_metadata.system import control

FRESH_S = 1  # inotify does not see another host's writes to a shared file system
AGENT_TIMEOUT_S = 8  # the agent waits up to 7 s for a file; cloud-init gives up after 10 s
MAX_KEPT_BYTES = 32 * 2**20

_SOCKET = Path(State(Path()).agent_socket.name)  # in the proxy's working directory


class _Kept(NamedTuple):
    instance: Instance
    size: int
    as_of: float  # by `time.monotonic`


class Handover:
    """The proxy's side. Safe in any thread."""

    def __init__(self, table: guest_table.Reader, socket: Path = _SOCKET) -> None:
        self._table, self._socket = table, socket
        self._lock = threading.Lock()
        self._kept: dict[str, _Kept] = {}  # by id, the oldest first

    def look_up(self, id: str) -> Instance | str:
        """Like `InstanceDirectory.latest`."""
        kept, now = self._kept.get(id), time.monotonic()
        if kept and now < kept.as_of + FRESH_S and not self._table.may_instances_differ(kept.as_of):
            return kept.instance
        try:
            answer = self._ask(id, kept.as_of if kept else None)
        except Error as error:
            return f"cannot ask the agent: {error}"
        if "refusal" in answer:
            self._keep(id, None)
            return answer["refusal"]
        if "instance" in answer or not kept:
            # The agent is more trusted than we are. Nothing is ever unpickled the other way.
            content = base64.b64decode(answer["instance"])
            kept = _Kept(pickle.loads(content), len(content), now)
        self._keep(id, kept._replace(as_of=now))
        return kept.instance

    def _ask(self, id: str, since: float | None) -> dict[str, str]:
        deadline = time.monotonic() + AGENT_TIMEOUT_S
        try:
            return dict(control.ask(self._socket, "instance", AGENT_TIMEOUT_S, id=id, since=since))
        except Error:
            if time.monotonic() < deadline:  # the agent has ended; haproxy asks the next proxy
                raise ConnectionAbortedError from None
            raise

    def _keep(self, id: str, kept: _Kept | None) -> None:
        with self._lock:
            self._kept.pop(id, None)
            if kept:
                size = kept.size + sum(each.size for each in self._kept.values())
                while self._kept and size > MAX_KEPT_BYTES:
                    size -= self._kept.pop(next(iter(self._kept))).size
                self._kept[id] = kept
