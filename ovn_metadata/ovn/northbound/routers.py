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
from typing import Any

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.ovn.northbound import addresses, rows, switches
from ovn_metadata.ovn.northbound.changes import Level
from ovn_metadata.ovn.northbound.classless_routes import METADATA
from ovn_metadata.ovn.northbound.facts import Kind, Run
from ovn_metadata.ovn.northbound.rows import Policy, Router, RouterPort, Rule, StaticRoute, Switch

# The highest there are: an `allow` above them would let requests follow the route, and so
# carry those of every switch into one.
REROUTE_PRIORITY = 32767
DROP_PRIORITY = 32766

_TO_METADATA = f"ip4.dst == {METADATA_IPV4}"

_ADDRESSES: Kind[list[addresses.Ip]] = Kind()  # by router port's UUID, the localport's
_WITH_MATCH: Kind[Policy] = Kind()  # by match, on any router
# These are by the router's UUID.
_RULE: Kind[Rule] = Kind()
_OUR_HOP: Kind[tuple[str, str]] = Kind()  # the table and next hop of a route of ours
_OBSTACLE: Kind[tuple[str, Level]] = Kind()  # a rule of the operator's
_HAS_LOCALPORT: Kind[bool] = Kind()
_HOP: Kind[tuple[str, str]] = Kind()  # a port's route table, and its next hop
_SUBNET: Kind[str] = Kind()  # and by prefix: the port that has it
_PRESENT: Kind[str] = Kind()  # and by content: the UUID of a rule of ours
_WANTED: Kind[bool] = Kind()  # and by content


def _prefix(ip: addresses.Ip, length: int) -> tuple[int, int]:
    return length, int(ip) >> (32 - length)


def note_port(port: RouterPort, run: Run) -> None:
    run.state(switches.ROUTER_PORT, port.name, port)
    for subnet in map(addresses.subnet_of, port.networks):
        if subnet and subnet.version == 4:
            run.state(_SUBNET, (port.parents[0], _prefix(subnet[0], subnet.prefixlen)), port.uuid)


def note_rule(rule: Rule, run: Run) -> None:
    if isinstance(rule, Policy):
        run.state(_WITH_MATCH, rule.match, rule)
    for router in rule.parents:
        run.state(_RULE, router, rule)
        if rule.is_ours:
            run.state(_PRESENT, _key(router, rule), rule.uuid)
            if isinstance(rule, StaticRoute):
                run.state(_OUR_HOP, router, (rule.route_table, rule.nexthop))
        elif problem := _obstacle(rule):
            run.state(_OBSTACLE, router, problem)


def note_localport(switch: Switch, ips: addresses.Ips, run: Run) -> None:
    for port in switches.router_ports(switch, run):
        subnets = (it for it in map(addresses.subnet_of, port.networks) if it and it.version == 4)
        run.state(_ADDRESSES, port.uuid, [ips[subnet] for subnet in subnets if subnet in ips])


def converge_port(port: RouterPort, run: Run) -> None:
    """Have a port's requests rerouted to the localport of its switch."""
    if not port.enabled or not (found := run.get(_ADDRESSES, port.uuid)):
        return
    router: Router = run.row(port.parents[0])
    run.state(_HAS_LOCALPORT, router.uuid, True)
    if router.has_neutron_keys or run.get(_OBSTACLE, router.uuid) or not (candidates := max(found)):
        return
    if not (hop := next((str(ip) for ip in candidates if _leads_only_to(port, ip, run)), "")):
        run.error(
            router,
            f"no metadata route for port {port.label}: the network of another port also "
            f"holds {candidates[0]}, so requests could reach the wrong switch; its guests "
            "need the DHCP route",
        )
        return
    if port.gateway_chassis or port.ha_chassis_group:
        run.warn(
            router,
            f"{port.label} is a gateway port, so on its switch the metadata route serves only "
            "guests on the gateway chassis; the others need the DHCP route",
        )
    table = port.options.get("route_table", "") if router.has_tables else ""
    run.state(_HOP, router.uuid, (table, hop))
    # A string in a match has JSON's syntax, so no port name can end it early.
    match = f"inport == {json.dumps(port.name, ensure_ascii=False)} && {_TO_METADATA}"
    hops: dict[str, Any] = {"nexthops" if router.has_nexthops else "nexthop": (hop,)}
    _want(router, Policy(priority=REROUTE_PRIORITY, action="reroute", match=match, **hops), run)


def _leads_only_to(port: RouterPort, ip: addresses.Ip, run: Run) -> bool:
    """Whether no other port's network holds a next hop: ovn-northd would pick any that does."""
    holders = (run.get(_SUBNET, (port.parents[0], _prefix(ip, length))) for length in range(33))
    return all(each == port.uuid for ports in holders for each in ports)


def converge(router: Router, run: Run) -> None:
    """Give a router of served switches the last policy, and a route in each table in use."""
    if router.has_neutron_keys or not run.get(_HAS_LOCALPORT, router.uuid):
        return
    if obstacles := run.get(_OBSTACLE, router.uuid):
        run.error(router, *min(obstacles))
        return
    # Even with nothing to reroute, or requests would follow the default route to a stranger.
    _want(router, Policy(priority=DROP_PRIORITY, action="drop", match=_TO_METADATA), run)
    hops = run.get(_HOP, router.uuid)
    if hops and (chassis := router.options.get("chassis")):
        run.warn(
            router,
            f"it is a gateway router, so its metadata route serves only guests on "
            f"chassis {chassis!r}; the others need the DHCP route",
        )
    still_good = dict(sorted(hop for hop in run.get(_OUR_HOP, router.uuid) if hop in hops))
    for table in sorted(dict(hops)):
        hop = still_good.get(table) or min(hop for each, hop in hops if each == table)
        _want(router, StaticRoute(ip_prefix=str(METADATA), route_table=table, nexthop=hop), run)


def _key(router: str, rule: Rule) -> tuple[str, ...]:
    """Return what two copies of one rule have in common."""
    return router, str(rule), rule.policy if isinstance(rule, StaticRoute) else ""


def _want(router: Router, rule: Rule, run: Run) -> None:
    run.state(_WANTED, _key(router.uuid, rule), True)
    if not run.get(_PRESENT, _key(router.uuid, rule)):
        _change(router, rule, run)


def remove_if_unwanted(rule: Rule, run: Run) -> None:
    """Remove a rule of ours that nothing wants. Of duplicates, every copy keeps the same one."""
    for router in rule.parents if rule.is_ours else ():
        key = _key(router, rule)
        if not run.get(_WANTED, key) or rule.uuid != min(run.get(_PRESENT, key)):
            _change(run.row(router), rule, run)


def _change(router: Router, rule: Rule, run: Run) -> None:
    """Add a new rule or remove a stored one, with a guard that makes every copy but the first fail.

    These rows have no unique index, and are replaced, never edited. A route must never be there
    without the last policy, so a change to either is guarded by all of the router's rules.
    """
    if rule.uuid:
        run.change(router, rule, None, rule.kind, str(rule))
        run.detach(router, rule)
    else:
        run.change(router, None, rule, rule.kind, str(rule))
        run.insert(router, dataclasses.replace(rule, external_ids={rows.MARK: rows.VERSION}))
    if isinstance(rule, Policy) and rule.action == "reroute":
        twins = [{"_uuid": each} for each in run.get(_WITH_MATCH, rule.match)]
        selection = {"table": rule.table, "where": [["match", "==", rule.match]]}
        run.require_rows(selection, ["_uuid"], twins)
    else:
        for kind in (StaticRoute, Policy):
            rules = tuple(each for each in run.get(_RULE, router.uuid) if isinstance(each, kind))
            run.require(router, **{kind.column: rules})


def _obstacle(rule: Rule) -> tuple[str, Level] | None:
    if isinstance(rule, StaticRoute):
        if rule.policy != "src-ip" and addresses.subnet_of(rule.ip_prefix) == METADATA:
            return f"left alone: it has its own route {rule}", "warning"
    elif any(METADATA in subnets for subnets in _destinations(rule.match)):
        return f"left alone: it has its own policy {rule}", "warning"
    elif (
        rule.priority >= DROP_PRIORITY
        and rule.action not in ("drop", "reroute")
        and _may_match_requests(rule.match)
    ):
        return (
            f"left alone: its policy {rule} could let one switch's requests into "
            f"another; give it a priority below {DROP_PRIORITY}"
        ), "error"
    return None


def _destinations(match: str) -> list[list[addresses.Subnet | None]]:
    found = re.findall(r"ip4\.dst\s*==\s*(\{[\d./,\s]+\}|[\d./]+)", match)
    return [list(map(addresses.subnet_of, re.findall(r"[\d./]+", each))) for each in found]


def _may_match_requests(match: str) -> bool:
    """Return False only for a plain conjunction that is limited to other destinations."""
    if "||" in match or re.search(r"!(?!=)", match):
        return True
    return not re.search(r"\bip6\b", match) and all(
        any(subnet is None or METADATA[0] in subnet for subnet in subnets)
        for subnets in _destinations(match)
    )
