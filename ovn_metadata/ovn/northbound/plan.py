"""From the rows of the northbound to the changes that it needs, with no I/O."""

from __future__ import annotations

from ovn_metadata.ovn.northbound import dhcp, localports, routers, rows, switches
from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.facts import Facts, Kind, Steps

_IS_SERVING: Kind[bool] = Kind()


def sync(facts: Facts) -> Plan:
    """Return the plan after which every guest's request reaches its switch's localport."""
    facts.give(_IS_SERVING, True)
    return facts.plan()


def remove(facts: Facts) -> Plan:
    """Return the plan that takes back all that we wrote."""
    facts.give(_IS_SERVING, False)
    return facts.plan()


def _converge_switch(switch: rows.Switch, facts: Facts, plan: Plan) -> None:
    in_scope = all(facts.get(_IS_SERVING)) and switches.is_in_scope(switch, plan)
    wanted = None
    if in_scope and switches.may_have_localport(switch, facts, plan):
        wanted = localports.desired_localport(switches.surroundings(switch, facts), plan)
        routers.note_localport(wanted, facts)
    localports.converge(switch, wanted, plan)
    localports.copy_dynamic_addresses(switch, in_scope, plan)
    dhcp.note_use(switch, wanted, facts)


# A step gets only the facts of those above it.
STEPS: Steps = [
    (rows.Claimant, switches.note_claims),
    (rows.Balancer, switches.note_health_checks),
    (rows.Switch, switches.note_switch),
    (rows.RouterPort, switches.note_router_port),
    (rows.RouterPort, routers.note_subnets),
    (rows.Rule, routers.note_rule),
    (rows.Switch, _converge_switch),
    (rows.DhcpOptions, dhcp.converge),
    (rows.RouterPort, routers.converge_port),
    (rows.Router, routers.converge),
    (rows.Rule, routers.remove_if_unwanted),
]
