"""Leaves a server that is silent or behind, but only for one that is better.

The library's own probe leaves whoever is slow, so a short one would set every hypervisor hopping
between the members of a busy cluster, and make it busier.
"""

from __future__ import annotations

import contextlib
import logging
import math
import random
import time

from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs import session
from ovn_metadata.system import conditions, watcher

LOG = logging.getLogger(__name__)

# Together under 10 s.
IDLE_S = 4  # before a server is sent an echo, if there are others
ANSWER_S = 3.5  # before the others are asked
GRACE_S = 1  # after one has answered, for members are often busy with the same transaction


class Failover:
    """Watches one IDL's server. At rest that costs an echo, and only if there are others."""

    def __init__(self, idl: session.Idl) -> None:
        self._idl, self._schema = idl, idl.schema_name
        self._has_others = len(set(idl.remote.addresses)) > 1
        self._compares = False
        self._better: tuple[str, int] | None = None  # an address, and its log index
        self.task = watcher.Task(self._check)

    def compare(self) -> None:
        """Look whether another member of the cluster is ahead of ours."""
        self._compares = self._has_others
        self.task.wake()

    def _check(self) -> float | None:
        idl, now = self._idl, time.monotonic()
        better, self._better = self._better, None
        if not (server := idl.server):  # the library is already trying one after the other
            conditions.clear("database_silent", self._schema)
            return IDLE_S
        is_silent = now >= idl.silent_since + ANSWER_S
        if better and (is_silent or idl.index < better[1]):
            state = "silent" if is_silent else "behind"
            LOG.warning("%s at %s is %s; changing to %s", self._schema, server, state, better[0])
            idl.move_to(better[0])
            return ANSWER_S
        is_writing = any(now >= since + ANSWER_S for since in idl.writers.copy().values())
        if is_writing:
            idl.ping()  # which a relay without its source does not answer
        compares, self._compares = self._compares, False
        if is_silent or (idl.index and (is_writing or compares)):
            self._better = self._find(server, 0 if is_silent else idl.index + 1)
            if self._better:
                return GRACE_S
        if is_silent:
            detail = f"{self._schema} at {server} is silent, and no other server answers"
            conditions.set("database_silent", detail, self._schema)
            return ANSWER_S
        conditions.clear("database_silent", self._schema)
        if self._has_others and now >= idl.received_at + IDLE_S:
            idl.probe()
            return ANSWER_S
        if not (self._has_others or idl.writers or idl.silent_since < math.inf):
            return None  # until the next request
        due_at = idl.silent_since + ANSWER_S, idl.received_at + IDLE_S, now + ANSWER_S
        return min(at for at in due_at if at > now) - now

    def _find(self, ours: str, least_index: int) -> tuple[str, int] | None:
        others = [address for address in self._idl.remote.addresses if address != ours]
        for address in random.sample(others, len(others)):
            with contextlib.suppress(DatabaseError):
                index = session.check_server(self._idl.remote, address, self._schema)
                if index >= least_index:
                    return address, index
        return None
