"""The way to the metadata address through a logical router, for guests with no route of ours.

Every switch has its own localport, which a static route cannot express: two routes to one
address are ECMP. So a policy for each router port sends a request back to the switch it came
from, and a last policy drops the rest. Routing runs before policies and drops what it has no
route for, so there is one route too; no packet follows it.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Address
from typing import TypeVar

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.ovn.northbound import addresses
from ovn_metadata.ovn.northbound.changes import Change, Plan, Subject
from ovn_metadata.ovn.northbound.classless_routes import METADATA
from ovn_metadata.ovn.northbound.localports import Localport
from ovn_metadata.ovn.northbound.rows import (
    MARK,
    VERSION,
    Policy,
    Router,
    RouterPort,
    Snapshot,
    StaticRoute,
)

# The highest there are: an `allow` above them would let requests follow the route, and so
# carry those of every switch into one.
REROUTE_PRIORITY = 32767
DROP_PRIORITY = 32766

_TABLE = "Logical_Router"
_TO_METADATA = f"ip4.dst == {METADATA_IPV4}"
_DESTINATION = re.compile(r"ip4\.dst\s*==\s*(\{[\d./,\s]+\}|[\d./]+)")
_Rule = TypeVar("_Rule", StaticRoute, Policy)


def converge(
    router: Router, localports: Mapping[str, Localport], snapshot: Snapshot, plan: Plan
) -> None:
    """Give `router` the rules for `localports`, which are keyed by router port name."""
    subject = Subject.of("router", router)
    ports = [port for port in router.ports if port.enabled and port.name in localports]
    if router.has_neutron_keys or (ports and _has_rules_in_the_way(router, subject, plan)):
        ports = []
    hops = [
        (port, hop)
        for port in ports
        if (hop := _next_hop(router, port, localports[port.name], plan))
    ]
    _warn_of_gateways(router, [port for port, _ in hops], plan)
    stale_routes, new_routes = _difference(router.routes, _routes(router, hops, snapshot))
    stale_policies, new_policies = _difference(router.policies, _policies(hops))
    if not (stale_routes or new_routes or stale_policies or new_policies):
        return
    # These rows have no unique index. They are replaced and never edited, so that this guard
    # fails for every copy but the first.
    plan.require_children(_TABLE, router, static_routes=router.routes, policies=router.policies)
    for route in stale_routes:
        plan.changes.append(Change(subject, "remove", "route", _describe_route(route)))
        plan.detach(_TABLE, router, "static_routes", route)
    for policy in stale_policies:
        plan.changes.append(Change(subject, "remove", "policy", _describe_policy(policy)))
        plan.detach(_TABLE, router, "policies", policy)
    for route in new_routes:
        plan.changes.append(Change(subject, "add", "route", _describe_route(route)))
        plan.insert(
            _TABLE,
            router,
            "static_routes",
            "Logical_Router_Static_Route",
            ip_prefix=route.ip_prefix,
            nexthop=route.nexthop,
            external_ids={MARK: VERSION},
            **({"route_table": route.route_table} if route.route_table else {}),
        )
    for policy in new_policies:
        plan.changes.append(Change(subject, "add", "policy", _describe_policy(policy)))
        plan.insert(
            _TABLE,
            router,
            "policies",
            "Logical_Router_Policy",
            priority=policy.priority,
            match=policy.match,
            action=policy.action,
            external_ids={MARK: VERSION},
            **{"nexthops" if snapshot.has_nexthops else "nexthop": policy.nexthops},
        )


def _has_rules_in_the_way(router: Router, subject: Subject, plan: Plan) -> bool:
    for route in router.routes:
        if (
            not route.is_ours
            and not route.by_source
            and addresses.subnet_of(route.ip_prefix) == METADATA
        ):
            plan.warn(subject, f"left alone: it has its own route {_describe_route(route)}")
            return True
    for policy in router.policies:
        if policy.is_ours:
            continue
        if any(METADATA in _subnets(found) for found in _DESTINATION.findall(policy.match)):
            plan.warn(subject, f"left alone: it has its own policy {_describe_policy(policy)}")
            return True
        if (
            policy.priority >= DROP_PRIORITY
            and policy.action not in ("drop", "reroute")
            and _may_match_requests(policy.match)
        ):
            plan.error(
                subject,
                f"left alone: its policy {_describe_policy(policy)} could let one "
                f"switch's requests into another; give it a priority below "
                f"{DROP_PRIORITY}",
            )
            return True
    return False


def _subnets(constants: str) -> list[addresses.Subnet | None]:
    return [addresses.subnet_of(word) for word in re.findall(r"[\d./]+", constants)]


def _may_match_requests(match: str) -> bool:
    """Return False only for a plain conjunction that is limited to other destinations."""
    if "||" in match or re.search(r"!(?!=)", match):
        return True
    return not re.search(r"\bip6\b", match) and all(
        any(subnet is None or METADATA[0] in subnet for subnet in _subnets(found))
        for found in _DESTINATION.findall(match)
    )


def _next_hop(
    router: Router, port: RouterPort, localport: Localport, plan: Plan
) -> IPv4Address | None:
    """Return an address of the localport that the router reaches through `port` alone."""
    elsewhere = [
        subnet
        for other in router.ports
        if other is not port
        for network in other.networks
        if (subnet := addresses.subnet_of(network))
    ]
    candidates = [ip for network in port.networks if (ip := localport.ipv4_in(network))]
    # ovn-northd sends a rerouted packet out of any port whose network holds the next hop.
    hop = next((ip for ip in candidates if not any(ip in subnet for subnet in elsewhere)), None)
    if candidates and not hop:
        plan.error(
            Subject.of("router", router),
            f"no metadata route for port {port.label}: the network of another port also "
            f"holds {candidates[0]}, so requests could reach the wrong switch; its guests "
            "need the DHCP route",
        )
    return hop


def _warn_of_gateways(router: Router, ports: Sequence[RouterPort], plan: Plan) -> None:
    subject = Subject.of("router", router)
    if ports and (chassis := router.options.get("chassis")):
        plan.warn(
            subject,
            f"it is a gateway router, so its metadata route serves only guests on "
            f"chassis {chassis!r}; the others need the DHCP route",
        )
    for port in ports:
        if port.is_gateway:
            plan.warn(
                subject,
                f"{port.label} is a gateway port, so on its switch the metadata "
                "route serves only guests on the gateway chassis; the others need "
                "the DHCP route",
            )


def _routes(
    router: Router, hops: Sequence[tuple[RouterPort, IPv4Address]], snapshot: Snapshot
) -> list[StaticRoute]:
    """Return one route for each route table in use, keeping a next hop that is still good."""
    tables: dict[str, list[str]] = {}
    for port, hop in hops:
        table = port.options.get("route_table", "") if snapshot.has_route_tables else ""
        tables.setdefault(table, []).append(str(hop))
    present = {(route.route_table, route.nexthop) for route in router.routes if route.is_ours}
    return [
        StaticRoute(
            uuid="",
            ip_prefix=str(METADATA),
            route_table=table,
            nexthop=next((hop for hop in good if (table, hop) in present), good[0]),
        )
        for table, good in tables.items()
    ]


def _policies(hops: Sequence[tuple[RouterPort, IPv4Address]]) -> list[Policy]:
    # A string in a match has JSON's syntax, so no port name can end it early.
    reroutes = [
        Policy(
            uuid="",
            priority=REROUTE_PRIORITY,
            action="reroute",
            nexthops=(str(hop),),
            match=f"inport == {json.dumps(port.name, ensure_ascii=False)} && {_TO_METADATA}",
        )
        for port, hop in hops
    ]
    drop = Policy(uuid="", priority=DROP_PRIORITY, action="drop", match=_TO_METADATA)
    return [*reroutes, drop] if reroutes else []


def _difference(found: Sequence[_Rule], wanted: list[_Rule]) -> tuple[list[_Rule], list[_Rule]]:
    """Return our rules that are to go, duplicates among them, and those that are missing."""
    stale, missing = [], list(wanted)
    for rule in found:
        if rule.is_ours:
            try:
                missing.remove(dataclasses.replace(rule, uuid="", external_ids={}))
            except ValueError:
                stale.append(rule)
    return stale, missing


def _describe_route(route: StaticRoute) -> str:
    table = f" in table {route.route_table!r}" if route.route_table else ""
    return f"{route.ip_prefix} via {route.nexthop}{table}"


def _describe_policy(policy: Policy) -> str:
    return " ".join([str(policy.priority), repr(policy.match), policy.action, *policy.nexthops])
