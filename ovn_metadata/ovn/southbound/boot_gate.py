"""Waits until the chassis that hold some ports have published their networks."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES
from ovn_metadata.ovn.southbound.lookup import Bound, Lookup

FIRST_LOOK_S = 2.0  # however short the time-out, the rows get this long to arrive


@dataclass(frozen=True)
class Readiness:
    port: str
    missing: str = ""  # empty once the port can be answered
    network: str | None = None
    chassis: tuple[str, ...] = ()


def wait(remote: Remote, ports: Sequence[str], timeout_s: float) -> list[Readiness]:
    """Return each port's state as soon as all are ready, or else after `timeout_s`."""
    ports, deadline = list(dict.fromkeys(ports)), time.monotonic() + timeout_s
    by_name = [["logical_port", "==", port] for port in ports]
    with contextlib.closing(Lookup(remote, timeout_s)) as southbound:
        try:
            while True:
                southbound.timeout_s = max(deadline - time.monotonic(), FIRST_LOOK_S)
                southbound.changed.clear()
                found = {bound.binding.name: bound for bound in southbound.ports(by_name)}
                is_ready = all(port in found and not _missing(found[port]) for port in ports)
                left_s = deadline - time.monotonic()
                if is_ready or left_s <= 0 or not southbound.changed.wait(left_s):
                    return [_readiness(southbound, port, found.get(port)) for port in ports]
        except DatabaseError as error:
            return [Readiness(port, str(error)) for port in ports]


def _readiness(southbound: Lookup, port: str, bound: Bound | None) -> Readiness:
    if not bound:
        return Readiness(
            port,
            "no such port in the southbound; check its name with "
            "'ovn-nbctl show', and that ovn-northd runs",
        )
    missing = _missing(bound)
    if missing:  # only now is the localport worth a question
        missing = _missing(bound, has_localport=bool(southbound.localport(bound)))
    return Readiness(port, missing, bound.network, tuple(each.name for each in bound.chassis))


def _missing(bound: Bound, *, has_localport: bool = True) -> str:
    binding, network = bound.binding, bound.network
    if binding.type not in GUEST_TYPES:
        return f"its type is {binding.type!r}, so it is not a guest's port"
    if not bound.chassis:
        return (
            "no chassis holds it; plug it into the integration bridge with its name as "
            "external_ids:iface-id, and check that ovn-controller runs"
        )
    if silent := [each for each in bound.chassis if network not in each.networks]:
        if not has_localport:
            advice = (
                "it has no metadata localport; without Neutron, run 'ovn-metadata northbound sync'"
            )
        elif not any(each.has_agent for each in silent):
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
