"""From the rows of the northbound to the changes that it needs, with no I/O."""

from __future__ import annotations

from ovn_metadata.ovn.northbound import dhcp, localports, routers, rows, switches
from ovn_metadata.ovn.northbound.facts import Run, Steps


def _serve(switch: rows.Switch, run: Run) -> None:
    in_scope, ips = switches.is_in_scope(switch, run), None
    if in_scope and switches.may_have_localport(switch, run):
        ips = localports.converge(switch, run)
        routers.note_localport(switch, ips, run)
    else:
        localports.remove(switch, run)
    localports.copy_dynamic_addresses(switch, in_scope, run)
    dhcp.note_use(switch, ips, run)


def _take_back(switch: rows.Switch, run: Run) -> None:
    localports.remove(switch, run)
    localports.copy_dynamic_addresses(switch, False, run)


# After these, every guest's request reaches its switch's localport. A step gets only the facts of
# those above it.
SYNC: Steps = [
    (rows.Rule | rows.Nat | rows.Balancer, switches.note_claims),
    (rows.Switch, switches.note_switch),
    (rows.RouterPort, routers.note_port),
    (rows.Rule, routers.note_rule),
    (rows.Switch, _serve),
    (rows.DhcpOptions, dhcp.converge),
    (rows.RouterPort, routers.converge_port),
    (rows.Router, routers.converge),
    (rows.Rule, routers.remove_if_unwanted),
]
# With no switch served, nothing of ours is wanted.
REMOVE: Steps = [(kind, _take_back if step is _serve else step) for kind, step in SYNC]
