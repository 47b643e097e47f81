"""Waits until the chassis that hold some ports have published their networks, and are alive.

A published network outlasts its agent. So the gate pings that agent: it sets a key in the chassis's
row, which an agent that runs removes.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovn.southbound import chassis
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES
from ovn_metadata.ovn.southbound.lookup import Bound, Chassis, Lookup

FIRST_LOOK_S = 2.0  # however short the time-out, the rows get this long, and so does a ping


@dataclass(frozen=True)
class Readiness:
    """Whether a guest's port would be answered."""

    port: str
    missing: str = ""  # empty once it would
    network: str | None = None
    chassis: tuple[str, ...] = ()


def wait(remote: Remote, ports: Sequence[str], timeout_s: float) -> list[Readiness]:
    """Return each port's state as soon as all are ready, or else after `timeout_s`."""
    deadline = time.monotonic() + timeout_s
    by_name = [["logical_port", "==", port] for port in ports]
    remote = replace(remote, timeout_s=math.ceil(max(timeout_s, FIRST_LOOK_S)))  # for a write
    with contextlib.closing(Lookup(remote, timeout_s)) as southbound:
        pings = _Pings(southbound)
        try:
            while True:
                southbound.timeout_s = max(deadline - time.monotonic(), FIRST_LOOK_S)
                southbound.changed.clear()
                found = {bound.binding.name: bound for bound in southbound.ports(by_name)}
                missing = {
                    port: _missing(found[port]) or pings.missing(found[port].chassis)
                    for port in found
                }
                is_ready = len(found) == len(set(ports)) and not any(missing.values())
                left_s = max(deadline, pings.due_at) - time.monotonic()
                if is_ready or left_s <= 0 or not southbound.changed.wait(left_s):
                    break
            return [_readiness(southbound, port, found.get(port), missing) for port in ports]
        except DatabaseError as error:
            return [Readiness(port, str(error)) for port in ports]


class _Pings:
    """Pings each chassis's agent once."""

    def __init__(self, southbound: Lookup) -> None:
        self.due_at = 0.0  # when the last answer should be here
        self._database = southbound.database
        self._errors: dict[str, str] = {}  # by chassis: why it was not pinged; empty if it was

    def missing(self, holders: Sequence[Chassis]) -> str:
        """Return why the agents there do not count as alive. One before 2.0 knows no ping."""
        ours = [each for each in holders if each.agent.version]
        for each in ours:
            is_unasked = each.name not in self._errors
            if is_unasked:
                self._ping(each.name)
            if not self._errors[each.name] and (is_unasked or each.agent.is_pinged):
                return f"the agent on chassis {each.name} does not answer; check that it runs"
        # Under RBAC we may write one host's row, and a port that migrates has two.
        if ours and all(self._errors[each.name] for each in ours):
            return (
                f"cannot ask the agent on chassis {ours[0].name}; run this with that host's "
                f"certificate, or on a connection without RBAC: {self._errors[ours[0].name]}"
            )
        return ""

    def _ping(self, name: str) -> None:
        table = "Chassis_Private" if "Chassis_Private" in self._database.tables else "Chassis"
        try:
            chassis.edit_external_ids(self._database, name, {table: {chassis.PING_KEY: "1"}})
            self._errors[name], self.due_at = "", time.monotonic() + FIRST_LOOK_S
        except DatabaseError as error:
            self._errors[name] = str(error)


def _readiness(
    southbound: Lookup, port: str, bound: Bound | None, missing: Mapping[str, str]
) -> Readiness:
    if not bound:
        advice = "check its name with 'ovn-nbctl show', and that ovn-northd runs"
        return Readiness(port, f"no such port in the southbound; {advice}")
    # Only now is the localport worth a question.
    cause = _missing(bound) and _missing(bound, has_localport=bool(southbound.localport(bound)))
    names = tuple(each.name for each in bound.chassis)
    return Readiness(port, cause or missing[port], bound.network, names)


def _missing(bound: Bound, *, has_localport: bool = True) -> str:
    binding, network = bound.binding, bound.network
    if binding.type not in GUEST_TYPES:
        return f"its type is {binding.type!r}, so it is not a guest's port"
    if not bound.chassis:
        return (
            "no chassis holds it; plug it into the integration bridge with its name as "
            "external_ids:iface-id, and check that ovn-controller runs"
        )
    for each in bound.chassis:
        if each.agent.state == chassis.STOPPED:
            return f"the agent on chassis {each.name} has been stopped; start it"
        if "loop_stalled" in each.agent.state:  # it would still answer a ping
            return f"the agent on chassis {each.name} has stalled; run 'ovn-metadata status' there"
    if silent := [each for each in bound.chassis if network not in each.networks]:
        if not has_localport:
            advice = (
                "it has no metadata localport; without Neutron, run 'ovn-metadata northbound sync'"
            )
        elif all(each.agent.heartbeat is None for each in silent):
            advice = "check there that the agent runs, for none has registered"
        else:
            advice = (
                f"check there that the agent runs, with [metadata] publish_networks on; "
                f"'ovn-metadata explain {binding.name}' there names the cause"
            )
        names = ", ".join(each.name for each in silent)
        return f"chassis {names} has not published network {network}: {advice}"
    if any("dynamic" in entry.split() for entry in binding.macs) and not binding.dynamic:
        return (
            "its dynamic address has not reached the southbound; check that it has one, "
            "and run 'ovn-metadata northbound sync'"
        )
    return ""
