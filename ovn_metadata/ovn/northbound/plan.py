"""From a snapshot of the northbound to the changes it needs, with no I/O."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from ovn_metadata.ovn.northbound import dhcp, localports, routers, switches
from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.localports import Localport
from ovn_metadata.ovn.northbound.rows import Snapshot, Switch


def sync(snapshot: Snapshot) -> Plan:
    """Return the plan after which every guest's request reaches its switch's localport."""
    plan = Plan()
    _converge(snapshot, switches.in_scope(snapshot, plan), plan)
    return plan


def remove(snapshot: Snapshot) -> Plan:
    """Return the plan that takes back all that we wrote."""
    plan = Plan()
    _converge(snapshot, [], plan)
    return plan


def _converge(snapshot: Snapshot, in_scope: list[Switch], plan: Plan) -> None:
    needy = switches.needing_localport(snapshot, in_scope, plan)
    wanted = {
        where.switch.uuid: localports.design(where, plan)
        for where in switches.surroundings(snapshot, needy)
    }
    scope = {switch.uuid for switch in in_scope}
    for switch in snapshot.switches:
        localports.converge(switch, wanted.get(switch.uuid), plan)
        localports.copy_dynamic_addresses(switch, switch.uuid in scope, plan)
    _converge_dhcp(snapshot, wanted, plan)
    by_router_port = {
        port.name: localport
        for localport in wanted.values()
        for _, port in localport.where.attachments
    }
    for router in snapshot.routers:
        routers.converge(router, by_router_port, snapshot, plan)


def _converge_dhcp(snapshot: Snapshot, wanted: Mapping[str, Localport], plan: Plan) -> None:
    users: dict[str, list[Localport | None]] = collections.defaultdict(list)
    neutrons: set[str] = set()
    for switch in snapshot.switches:
        used = {uuid for port in switch.ports for uuid in port.dhcp}
        for uuid in used:
            users[uuid].append(wanted.get(switch.uuid))
        if switch.uuid not in wanted and switches.is_neutrons(switch):
            neutrons |= used
    for uuid, row in snapshot.dhcp.items():
        dhcp.converge(row, None if uuid in neutrons else dhcp.next_hop(row, users[uuid]), plan)
