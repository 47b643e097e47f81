"""The metadata route in DHCP replies.

The row is the operator's, and so is the rest of the option. A record in its external_ids holds
the value that we found and the one we wrote, which tells their later edits from ours.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address
from typing import NamedTuple

from ovn_metadata.ovn.northbound import addresses, classless_routes, switches
from ovn_metadata.ovn.northbound.changes import Change, Plan, Subject
from ovn_metadata.ovn.northbound.classless_routes import (
    EVERYWHERE,
    METADATA,
    ON_LINK,
    OPTION,
    Route,
)
from ovn_metadata.ovn.northbound.facts import Facts, Kind
from ovn_metadata.ovn.northbound.localports import Localport
from ovn_metadata.ovn.northbound.rows import DhcpOptions, Switch

RECORD = "ovn-metadata:classless-static-route"
_RECORD_VERSION = 1
_TABLE = "DHCP_Options"


class _Record(NamedTuple):
    before: str | None
    written: str


class _Use(NamedTuple):
    """How one switch uses a DHCP_Options row."""

    has_localport: bool
    its_address: IPv4Address | None
    is_neutrons: bool


_USE: Kind[_Use] = Kind()  # by the row's UUID


def note_use(switch: Switch, localport: Localport | None, facts: Facts) -> None:
    is_neutrons = not localport and switches.is_neutrons(switch)
    for row in switches.dhcp_of(switch, facts):
        address = localport.ipv4_in(row.cidr) if localport else None
        facts.state(_USE, row.uuid, _Use(bool(localport), address, is_neutrons))


def _next_hop(row: DhcpOptions, uses: Sequence[_Use]) -> IPv4Address | None:
    subnet = addresses.subnet_of(row.cidr)
    if not subnet or subnet.version != 4 or row.has_neutron_keys:
        return None
    if not any(use.has_localport for use in uses) or any(use.is_neutrons for use in uses):
        return None
    # With no one address that suits every switch, guests ask for the metadata address by ARP,
    # and the localport of their own switch answers.
    first = uses[0].its_address
    return first if first and all(use.its_address == first for use in uses) else ON_LINK


def converge(row: DhcpOptions, facts: Facts, plan: Plan) -> None:
    """Make the row's route lead to the localport or, without one, give the operator theirs back."""
    via = _next_hop(row, facts.get(_USE, row.uuid))
    if via is None and RECORD not in row.external_ids:
        return
    subject = Subject("dhcp-options", f"{row.uuid[:8]} ({addresses.subnet_of(row.cidr)})", row.uuid)
    try:
        record = _read_record(row)
    except ValueError:
        plan.error(subject, f"left alone: external_ids:{RECORD} was not written by this version")
        return
    try:
        theirs = _operators_value(row.options.get(OPTION), record)
        ours = _merge(row.options, theirs, via, subject, plan) if via else None
    except ValueError as error:
        plan.error(
            subject,
            f"left alone: {OPTION} is malformed ({error}), and OVN may give no "
            "leases; write it as {DESTINATION/LENGTH,NEXT_HOP, ...}",
        )
        return
    value, wanted = (ours, _Record(theirs, ours)) if ours else (theirs, None)
    if (value, wanted) == (row.options.get(OPTION), record):
        return
    plan.changes.append(
        Change(
            subject,
            Change.action_for(record, wanted),
            "route",
            f"to {METADATA}" + (f" in {OPTION}={ours}" if ours else ""),
        )
    )
    plan.require(_TABLE, row, options=row.options, external_ids=row.external_ids)
    plan.set_keys(_TABLE, row, "options", {OPTION: value})
    plan.set_keys(
        _TABLE,
        row,
        "external_ids",
        {RECORD: json.dumps({"version": _RECORD_VERSION, **wanted._asdict()}) if wanted else None},
    )


def _read_record(row: DhcpOptions) -> _Record | None:
    if RECORD not in row.external_ids:
        return None
    try:
        stored = json.loads(row.external_ids[RECORD])
    except RecursionError:
        stored = None
    match stored:
        case {"version": version, "before": str() | None as before, "written": str(written)} if (
            version == _RECORD_VERSION
        ):
            return _Record(before, written)
    raise ValueError(RECORD)


def _operators_value(current: str | None, record: _Record | None) -> str | None:
    """Return what the option would be had we never written to it."""
    if record is None or current is None:
        return current
    routes, written = classless_routes.parse(current), classless_routes.parse(record.written)
    if routes == written:
        return record.before
    rest = [route for route in routes if route not in written or route.destination != METADATA]
    if rest == routes:
        return current
    # They edited our value. A default route that we added stays, for they may rely on it:
    # a client that is sent this option ignores `router`.
    return classless_routes.render(rest) if rest else None


def _merge(
    options: Mapping[str, str], theirs: str | None, via: IPv4Address, subject: Subject, plan: Plan
) -> str | None:
    """Return the option with our route in it, or None if it is to stay the operator's."""
    routes = classless_routes.parse(theirs or "") or _windows_routes(options)
    if hop := classless_routes.metadata_next_hop(routes):
        if hop not in (via, ON_LINK):
            plan.warn(
                subject,
                f"left alone: it has its own route to {METADATA}, via {hop}; "
                "remove that route for guests to reach the metadata localport",
            )
        return None
    gateways = [
        ip for ip in addresses.ips_in(options.get("router", "")) if isinstance(ip, IPv4Address)
    ]
    if gateways and all(route.destination != EVERYWHERE for route in routes):
        routes.append(Route(EVERYWHERE, gateways[0]))  # RFC 3442: clients now ignore `router`
    routes.insert(0, Route(METADATA, via))
    if classless_routes.size(routes) > classless_routes.MAX_OPTION_BYTES:
        plan.error(
            subject,
            f"left alone: with the metadata route, {OPTION} would exceed "
            f"{classless_routes.MAX_OPTION_BYTES} bytes; remove a route",
        )
        return None
    return classless_routes.render(routes)


def _windows_routes(options: Mapping[str, str]) -> list[Route]:
    """Return the routes of option 249, which clients stop using once they are sent 121."""
    try:
        return classless_routes.parse(options.get(f"ms_{OPTION}", ""))
    except ValueError:
        return []
