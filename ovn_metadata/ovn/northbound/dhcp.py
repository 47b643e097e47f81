"""The metadata route in DHCP replies.

The row is the operator's, and so is the rest of the option. A record in its external_ids holds
the value that we found and the one we wrote, which tells their later edits from ours.
"""

from __future__ import annotations

import contextlib
import json
from ipaddress import IPv4Address, IPv4Network
from typing import Any, cast

from ovn_metadata.ovn.northbound import addresses, classless_routes, switches
from ovn_metadata.ovn.northbound.classless_routes import METADATA, ON_LINK, OPTION, Route
from ovn_metadata.ovn.northbound.facts import Kind, Run
from ovn_metadata.ovn.northbound.rows import DhcpOptions, Switch

RECORD = "ovn-metadata:classless-static-route"
_EVERYWHERE = IPv4Network("0.0.0.0/0")

# These are by the row's UUID, and stated by each switch that uses the row.
_ADDRESS: Kind[IPv4Address] = Kind()  # its localport's, or else ON_LINK
_IS_SERVED: Kind[bool] = Kind()
_IS_NEUTRONS: Kind[bool] = Kind()


def note_use(switch: Switch, ips: addresses.Ips | None, run: Run) -> None:
    """State how a switch uses each of its rows. `ips` are its localport's, if it has one."""
    is_neutrons = ips is None and switches.is_neutrons(switch)
    for row in switches.dhcp_of(switch, run):
        if (subnet := addresses.subnet_of(row.cidr)) and subnet.version == 4:
            run.state(_ADDRESS, row.uuid, IPv4Address((ips or {}).get(subnet, ON_LINK)))
            run.state(_IS_SERVED, row.uuid, ips is not None)
            run.state(_IS_NEUTRONS, row.uuid, is_neutrons or row.has_neutron_keys)


def converge(row: DhcpOptions, run: Run) -> None:
    """Make the row's route lead to the localport or, without one, give the operator theirs back."""
    is_wanted = any(run.get(_IS_SERVED, row.uuid)) and not any(run.get(_IS_NEUTRONS, row.uuid))
    if not is_wanted and RECORD not in row.external_ids:
        return
    try:
        record = _read_record(row)
    except (ValueError, RecursionError):
        run.error(row, f"left alone: external_ids:{RECORD} was not written by this version")
        return
    try:
        theirs = _operators_value(row.options.get(OPTION), record)
        ours = _merge(row, theirs, run) if is_wanted else None
    except ValueError as error:
        run.error(
            row,
            f"left alone: {OPTION} is malformed ({error}), and OVN may give no "
            "leases; write it as {DESTINATION/LENGTH,NEXT_HOP, ...}",
        )
        return
    wanted = {"version": 1, "before": theirs, "written": ours} if ours else None
    if (ours or theirs, wanted) != (row.options.get(OPTION), record):
        detail = f"to {METADATA}" + (f" in {OPTION}={ours}" if ours else "")
        run.change(row, record, wanted, "route", detail)
        stored = json.dumps(wanted) if wanted else None
        run.update(row, options={OPTION: ours or theirs}, external_ids={RECORD: stored})


def _read_record(row: DhcpOptions) -> dict[str, Any] | None:
    if RECORD not in row.external_ids:
        return None
    match record := json.loads(row.external_ids[RECORD]):
        case {"version": 1, "before": str() | None, "written": str()}:
            return {key: record[key] for key in ("version", "before", "written")}
    raise ValueError(RECORD)


def _operators_value(current: str | None, record: dict[str, Any] | None) -> str | None:
    """Return what the option would be had we never written to it."""
    if record is None or current is None:
        return current
    routes, written = classless_routes.parse(current), classless_routes.parse(record["written"])
    if routes == written:
        return cast(str | None, record["before"])
    rest = [route for route in routes if route not in written or route.destination != METADATA]
    if rest == routes:
        return current
    # They edited our value. A default route that we added stays, for they may rely on it:
    # a client that is sent this option ignores `router`.
    return classless_routes.render(rest) if rest else None


def _merge(row: DhcpOptions, theirs: str | None, run: Run) -> str | None:
    """Return the option with our route in it, or None if it is to stay the operator's."""
    # With no one address that suits every switch, guests ask for the metadata address by ARP,
    # and the localport of their own switch answers.
    first, *others = set(run.get(_ADDRESS, row.uuid))
    via = ON_LINK if others else first
    if not (routes := classless_routes.parse(theirs or "")):
        with contextlib.suppress(ValueError):  # clients that are sent 121 stop using option 249
            routes = classless_routes.parse(row.options.get(f"ms_{OPTION}", ""))
    if hop := classless_routes.metadata_next_hop(routes):
        if hop not in (via, ON_LINK):
            run.warn(
                row,
                f"left alone: it has its own route to {METADATA}, via {hop}; "
                "remove that route for guests to reach the metadata localport",
            )
        return None
    gateways = [ip for ip in addresses.ips_in(row.options.get("router", "")) if ip.version == 4]
    if gateways and all(route.destination != _EVERYWHERE for route in routes):
        routes.append(Route(_EVERYWHERE, gateways[0]))  # RFC 3442: clients now ignore `router`
    routes.insert(0, Route(METADATA, via))
    if classless_routes.size(routes) > classless_routes.MAX_OPTION_BYTES:
        run.error(
            row,
            f"left alone: with the metadata route, {OPTION} would exceed "
            f"{classless_routes.MAX_OPTION_BYTES} bytes; remove a route",
        )
        return None
    return classless_routes.render(routes)
