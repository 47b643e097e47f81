"""Leaves a member of a cluster that has fallen silent, but only for one that answers.

The library's own probe leaves whoever is slow, so a short one would set every hypervisor hopping
between the members of a busy cluster, and make it busier.
"""

from __future__ import annotations

import contextlib
import logging
import random
import time

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs import session
from ovn_metadata.system import conditions

LOG = logging.getLogger(__name__)

# Together under 10 s.
IDLE_S = 4  # before a member is sent an echo
ANSWER_S = 3.5  # before the others are asked
GRACE_S = 1  # after one has answered, for members are often busy with the same transaction


def watch(idl: session.Idl, remote: Remote, schema: str) -> None:
    """Return when the IDL is retired."""

    def stays_silent(seconds: float) -> bool:
        return not idl.retired.wait(seconds) and idl.received_at == since

    while not idl.retired.is_set():
        since = idl.received_at
        if not stays_silent(since + IDLE_S - time.monotonic()):
            continue
        idl.probe()
        while stays_silent(ANSWER_S):
            if not (member := idl.member):  # the library is already trying one after the other
                continue
            if not (other := _answering(remote, schema, member)):
                detail = f"{schema} at {member} is silent, and no other member answers"
                conditions.set("database_silent", detail, schema)
            elif stays_silent(GRACE_S):
                LOG.warning("%s at %s is silent; changing to %s", schema, member, other)
                idl.move_to(other, since)
        conditions.clear("database_silent", schema)


def _answering(remote: Remote, schema: str, silent: str) -> str | None:
    """Return another member that answers, and has its cluster or, as a relay, its source."""
    others = [address for address in remote.addresses if address != silent]
    where = [["name", "==", schema], ["connected", "==", True]]
    select = {"op": "select", "table": "Database", "where": where, "columns": ["name"]}
    for address in random.sample(others, len(others)):
        with contextlib.suppress(DatabaseError):
            [result] = session.ask(
                remote, address, "transact", ["_Server", select], session.QUICK_S
            )
            if result.get("rows"):
                return address
    return None
