"""From the rows of the northbound to the changes that it needs, with no I/O."""

from __future__ import annotations

from ovn_metadata.ovn.northbound import dhcp, localports, routers, switches
from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.facts import Facts, Kind, Steps
from ovn_metadata.ovn.northbound.rows import (
    Claimant,
    DhcpOptions,
    Router,
    RouterPort,
    Rule,
    Switch,
)

_IS_SERVING: Kind[bool] = Kind()


def sync(facts: Facts) -> Plan:
    """Return the plan after which every guest's request reaches its switch's localport."""
    facts.give(_IS_SERVING, True)
    return facts.plan()


def remove(facts: Facts) -> Plan:
    """Return the plan that takes back all that we wrote."""
    facts.give(_IS_SERVING, False)
    return facts.plan()


def _converge_switch(switch: Switch, facts: Facts, plan: Plan) -> None:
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
    (Claimant, switches.note_claims),
    (Switch, switches.note_switch),
    (RouterPort, switches.note_router_port),
    (RouterPort, routers.note_subnets),
    (Rule, routers.note_rule),
    (Switch, _converge_switch),
    (DhcpOptions, dhcp.converge),
    (RouterPort, routers.converge_port),
    (Router, routers.converge),
    (Rule, routers.remove_if_unwanted),
]
