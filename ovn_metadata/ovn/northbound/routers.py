"""The way to the metadata address through a logical router, for guests with no route of ours.

Every switch has its own localport, which a static route cannot express: two routes to one
address are ECMP. So a policy for each router port sends a request back to the switch it came
from, and a last policy drops the rest. Routing runs before policies and drops what it has no
route for, so there is one route too; no packet follows it.
"""

from __future__ import annotations

import json
import re
from ipaddress import IPv4Address

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.ovn.northbound import addresses
from ovn_metadata.ovn.northbound.changes import Action, Change, Item, Plan, Problem, Subject
from ovn_metadata.ovn.northbound.classless_routes import METADATA
from ovn_metadata.ovn.northbound.facts import Facts, Kind
from ovn_metadata.ovn.northbound.localports import Localport
from ovn_metadata.ovn.northbound.rows import (
    MARK,
    VERSION,
    Policy,
    Router,
    RouterPort,
    Rule,
    StaticRoute,
)

# The highest there are: an `allow` above them would let requests follow the route, and so
# carry those of every switch into one.
REROUTE_PRIORITY = 32767
DROP_PRIORITY = 32766

_TABLE, _POLICIES = "Logical_Router", "Logical_Router_Policy"
_TO_METADATA = f"ip4.dst == {METADATA_IPV4}"
_DESTINATION = re.compile(r"ip4\.dst\s*==\s*(\{[\d./,\s]+\}|[\d./]+)")
_DROP = Policy(priority=DROP_PRIORITY, action="drop", match=_TO_METADATA)

_ADDRESSES: Kind[list[IPv4Address]] = Kind()  # by router port's UUID, the localport's
_WITH_MATCH: Kind[Policy] = Kind()  # by match, on any router
# These are by the router's UUID.
_RULE: Kind[Rule] = Kind()
_OUR_ROUTE: Kind[StaticRoute] = Kind()
_OBSTACLE: Kind[Problem] = Kind()  # a rule of the operator's
_HAS_LOCALPORT: Kind[bool] = Kind()
_HOP: Kind[tuple[str, str]] = Kind()  # a port's route table, and its next hop
_SUBNET: Kind[str] = Kind()  # and by prefix: the port that has it
_PRESENT: Kind[str] = Kind()  # and by content: the UUID of a rule of ours
_WANTED: Kind[bool] = Kind()  # and by content


def _prefix(ip: addresses.Ip, length: int) -> tuple[int, int]:
    return length, int(ip) >> (32 - length)


def note_subnets(port: RouterPort, facts: Facts, plan: Plan) -> None:
    for subnet in map(addresses.subnet_of, port.networks):
        if subnet and subnet.version == 4:
            facts.state(_SUBNET, (port.parents[0], _prefix(subnet[0], subnet.prefixlen)), port.uuid)


def note_rule(rule: Rule, facts: Facts, plan: Plan) -> None:
    if isinstance(rule, Policy):
        facts.state(_WITH_MATCH, rule.match, rule)
    for router in rule.parents:
        facts.state(_RULE, router, rule)
        if rule.is_ours:
            facts.state(_PRESENT, (router, rule.content), rule.uuid)
            if isinstance(rule, StaticRoute):
                facts.state(_OUR_ROUTE, router, rule)
        elif problem := _obstacle(rule, Subject.of("router", facts.row(router))):
            facts.state(_OBSTACLE, router, problem)


def note_localport(localport: Localport, facts: Facts) -> None:
    for port in localport.where.router_ports:
        ips = [ip for network in port.networks if (ip := localport.ipv4_in(network))]
        facts.state(_ADDRESSES, port.uuid, ips)


def converge_port(port: RouterPort, facts: Facts, plan: Plan) -> None:
    """Have a port's requests rerouted to the localport of its switch."""
    if not port.enabled or not (found := facts.get(_ADDRESSES, port.uuid)):
        return
    router: Router = facts.row(port.parents[0])
    facts.state(_HAS_LOCALPORT, router.uuid, True)
    if router.has_neutron_keys or facts.get(_OBSTACLE, router.uuid):
        return
    if not (hop := _next_hop(router, port, max(found), facts, plan)):
        return
    if port.gateway_chassis or port.ha_chassis_group:
        plan.warn(
            Subject.of("router", router),
            f"{port.label} is a gateway port, so on its switch the metadata route serves only "
            "guests on the gateway chassis; the others need the DHCP route",
        )
    table = port.options.get("route_table", "") if router.has_route_tables else ""
    facts.state(_HOP, router.uuid, (table, hop))
    # A string in a match has JSON's syntax, so no port name can end it early.
    match = f"inport == {json.dumps(port.name, ensure_ascii=False)} && {_TO_METADATA}"
    rule = Policy(priority=REROUTE_PRIORITY, action="reroute", nexthops=(hop,), match=match)
    _want(router, rule, facts, plan)


def _next_hop(
    router: Router, port: RouterPort, candidates: list[IPv4Address], facts: Facts, plan: Plan
) -> str:
    """Return an address of the localport that the router reaches through `port` alone."""
    for ip in candidates:
        # ovn-northd sends a rerouted packet out of any port whose network holds the next hop.
        holders = (facts.get(_SUBNET, (router.uuid, _prefix(ip, length))) for length in range(33))
        if all(each == port.uuid for ports in holders for each in ports):
            return str(ip)
    if candidates:
        plan.error(
            Subject.of("router", router),
            f"no metadata route for port {port.label}: the network of another port also "
            f"holds {candidates[0]}, so requests could reach the wrong switch; its guests "
            "need the DHCP route",
        )
    return ""


def converge(router: Router, facts: Facts, plan: Plan) -> None:
    """Give a router of served switches the last policy, and a route in each table in use."""
    if router.has_neutron_keys or not facts.get(_HAS_LOCALPORT, router.uuid):
        return
    if obstacles := facts.get(_OBSTACLE, router.uuid):
        plan.problems.append(min(obstacles, key=str))
        return
    # Even with nothing to reroute, or requests would follow the default route to a stranger.
    _want(router, _DROP, facts, plan)
    hops = facts.get(_HOP, router.uuid)
    if hops and (chassis := router.options.get("chassis")):
        plan.warn(
            Subject.of("router", router),
            f"it is a gateway router, so its metadata route serves only guests on "
            f"chassis {chassis!r}; the others need the DHCP route",
        )
    present = [(route.route_table, route.nexthop) for route in facts.get(_OUR_ROUTE, router.uuid)]
    still_good = dict(sorted(hop for hop in present if hop in hops))
    for table in sorted(dict(hops)):
        hop = still_good.get(table) or min(hop for each, hop in hops if each == table)
        route = StaticRoute(ip_prefix=str(METADATA), route_table=table, nexthop=hop)
        _want(router, route, facts, plan)


def _want(router: Router, rule: Rule, facts: Facts, plan: Plan) -> None:
    facts.state(_WANTED, (router.uuid, rule.content), True)
    if facts.get(_PRESENT, (router.uuid, rule.content)):
        return
    _note_change(router, "add", rule, facts, plan)
    columns: dict[str, object] = {"external_ids": {MARK: VERSION}}
    if isinstance(rule, StaticRoute):
        columns |= {"ip_prefix": rule.ip_prefix, "nexthop": rule.nexthop}
        columns |= {"route_table": rule.route_table} if rule.route_table else {}
        plan.insert(_TABLE, router, "static_routes", "Logical_Router_Static_Route", **columns)
    else:
        columns |= {"priority": rule.priority, "match": rule.match, "action": rule.action}
        columns["nexthops" if router.has_nexthops else "nexthop"] = rule.nexthops
        plan.insert(_TABLE, router, "policies", _POLICIES, **columns)


def remove_if_unwanted(rule: Rule, facts: Facts, plan: Plan) -> None:
    """Remove a rule of ours that nothing wants. Of duplicates, every copy keeps the same one."""
    for router in map(facts.row, rule.parents if rule.is_ours else ()):
        key = (router.uuid, rule.content)
        if not facts.get(_WANTED, key) or rule.uuid != min(facts.get(_PRESENT, key)):
            _note_change(router, "remove", rule, facts, plan)
            column = "policies" if isinstance(rule, Policy) else "static_routes"
            plan.detach(_TABLE, router, column, rule)


def _note_change(router: Router, action: Action, rule: Rule, facts: Facts, plan: Plan) -> None:
    """Record a change to a rule, with a guard that makes every copy but the first fail.

    These rows have no unique index, and are replaced, never edited. A route must never be there
    without the last policy, so a change to either is guarded by all of the router's rules.
    """
    item: Item = "policy" if isinstance(rule, Policy) else "route"
    plan.changes.append(Change(Subject.of("router", router), action, item, _describe(rule)))
    if isinstance(rule, Policy) and rule.action == "reroute":
        plan.require_only(_POLICIES, facts.get(_WITH_MATCH, rule.match), "match", rule.match)
        return
    rules = facts.get(_RULE, router.uuid)
    plan.require_children(
        _TABLE,
        router,
        static_routes=(each for each in rules if isinstance(each, StaticRoute)),
        policies=(each for each in rules if isinstance(each, Policy)),
    )


def _obstacle(rule: Rule, router: Subject) -> Problem | None:
    if isinstance(rule, StaticRoute):
        if rule.policy != "src-ip" and addresses.subnet_of(rule.ip_prefix) == METADATA:
            return Problem(router, "warning", f"left alone: it has its own route {_describe(rule)}")
    elif any(METADATA in _subnets(found) for found in _DESTINATION.findall(rule.match)):
        return Problem(router, "warning", f"left alone: it has its own policy {_describe(rule)}")
    elif (
        rule.priority >= DROP_PRIORITY
        and rule.action not in ("drop", "reroute")
        and _may_match_requests(rule.match)
    ):
        return Problem(
            router,
            "error",
            f"left alone: its policy {_describe(rule)} could let one switch's requests into "
            f"another; give it a priority below {DROP_PRIORITY}",
        )
    return None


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


def _describe(rule: Rule) -> str:
    if isinstance(rule, Policy):
        return " ".join(
            [str(rule.priority), repr(rule.match), rule.action, *rule.nexthop, *rule.nexthops]
        )
    table = f" in table {rule.route_table!r}" if rule.route_table else ""
    return f"{rule.ip_prefix} via {rule.nexthop}{table}"
