"""`explain` on OVN: a port is followed from its binding on, wherever it is bound."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from ovn_metadata.diagnosis.hops import acls, host_hops
from ovn_metadata.diagnosis.query import MOST_PORTS, Query, canonical_address
from ovn_metadata.diagnosis.southbound import Southbound
from ovn_metadata.diagnosis.verdicts import Explanation, Verdict, fault, ok, remark
from ovn_metadata.errors import DatabaseError
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.ovn.northbound import classless_routes
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES, Binding
from ovn_metadata.ovn.southbound.lookup import Bound
from ovn_metadata.ovs.vswitch import Vswitch

_ADD_ROUTE = (
    "with Neutron, set [ovn] ovn_metadata_enabled and update the subnet; without, run "
    "'ovn-metadata northbound sync'. Then have the guest renew its lease"
)


def explanations(query: Query, vswitch: Vswitch) -> Iterator[Explanation]:
    """Explain the southbound's ports that the query means, whether the agent has them or not."""
    try:
        southbound = Southbound(query.config.southbound)
    except DatabaseError as error:
        step = "check that it runs, and [ovn] ovn_sb_connection; no new guest is served until then"
        query.obstacles.append(fault("southbound", str(error), step))
        return
    datapath = "flow" if "flow" in query.config.datapaths else "namespace"
    ours = {port.name: (each, port) for each, port in query.known if each.datapath == datapath}
    local = {each.iface_id for each in vswitch.interfaces()}
    for bound in southbound.find(query, local)[:MOST_PORTS]:
        port, known = bound.binding, ours.get(bound.binding.name)
        hops = [_binding(bound, southbound, vswitch)]
        if hops[0].state != "fault":
            hops.append(_localport(bound, localport := southbound.localport(bound)))
        if hops[-1].state != "fault" and localport:
            next_hops = query.config.flow.next_hops if datapath == "flow" else ()
            hops.append(_route(port, localport, southbound, next_hops))
            if traced := acls.judge(port, localport, southbound, vswitch, query.config.vswitch):
                hops.append(traced)
            hops += host_hops.of_port(query, *known) if known else host_hops.of_unseen_port(query)
        instance = known[1].instance if known else port.device_id or ""
        yield Explanation(port.name, hops, instance, bound.network, datapath)


def _binding(bound: Bound, southbound: Southbound, vswitch: Vswitch) -> Verdict:
    port, bridge = bound.binding, vswitch.integration_bridge
    if port.type not in GUEST_TYPES:
        detail = f"its type is {port.type!r}, so it is no guest's port"
        return fault("binding", detail, "name the guest's own")
    iface_id = port.parent or port.name
    plugs = [each for each in vswitch.interfaces() if each.iface_id == iface_id]
    plug = next((each for each in plugs if each.bridge == bridge), None)
    if bound.chassis and vswitch.system_id not in [each.name for each in bound.chassis]:
        name, host = bound.chassis[0].name, bound.chassis[0].hostname
        return fault(
            "binding",
            f"it is bound elsewhere, to chassis {name} (host {host})",
            f"it is plugged in here too, as {plug.name}: unplug one, or finish the migration"
            if plug
            else f"run 'ovn-metadata explain' on {host}",
        )
    state = "it is bound here, but" if bound.chassis else "it is not bound to any chassis, and"
    if not plug and not port.type:
        found = (
            f"{plugs[0].name} is on {plugs[0].bridge}" if plugs else f"none has iface-id {iface_id}"
        )
        return fault(
            "binding",
            f"{state} not plugged into {bridge}: of the OVS ports here, {found}",
            f"start the instance, or add its tap device to {bridge} with that iface-id",
        )
    if plug and plug.ofport == -1:
        detail = f"Open vSwitch cannot open its device, {plug.name}"
        return fault("binding", detail, "check that the instance runs, and that the device exists")
    if not bound.chassis:
        return fault("binding", *_why_unbound(bound, southbound, vswitch.system_id))
    through = f", and plugged into {bridge} as {plug.name}" if plug else ""
    return ok("binding", f"bound to this chassis{through}")


def _why_unbound(bound: Bound, southbound: Southbound, chassis: str) -> tuple[str, str]:
    if not southbound.has_chassis(chassis):
        return (
            f"it is not bound: the southbound has no chassis {chassis!r}, which is this host's",
            "check that ovn-controller runs, and uses the same southbound as the agent",
        )
    if bound.requested_chassis and chassis not in bound.requested_chassis.split(","):
        return (
            f"it is not bound, and its requested-chassis is {bound.requested_chassis}",
            "start the instance there, or correct that option",
        )
    return "it is not bound to any chassis", "check that ovn-controller runs, and read its log"


def _localport(bound: Bound, found: Binding | None) -> Verdict:
    if not found:
        return fault(
            "localport",
            f"network {bound.network} has no metadata localport",
            "with Neutron, set [ovn] ovn_metadata_enabled and run neutron-ovn-db-sync-util; "
            "without, run 'ovn-metadata northbound sync'",
        )
    return ok("localport", f"{found.name} has {' '.join(found.macs) or 'no address'}")


def _route(port: Binding, to: Binding, southbound: Southbound, next_hops: Sequence[str]) -> Verdict:
    """`next_hops` are further addresses that lead to the metadata service."""
    reply = southbound.dhcp_reply(port)
    if reply is None:
        return remark(
            "route",
            f"the port has no DHCP options, so the guest needs its own route to {METADATA_IPV4}",
        )
    option = re.search(rf"\b{classless_routes.OPTION} = (\{{[^}}]*\}}|[^,]*)", reply)
    try:
        via = classless_routes.metadata_next_hop(
            classless_routes.parse(option[1] if option else "")
        )
    except ValueError as error:
        return fault(
            "route",
            f"DHCP's {classless_routes.OPTION} is malformed ({error}), so OVN gives no lease",
            "write it as {DESTINATION/LENGTH,NEXT_HOP, ...}",
        )
    ours = {*map(canonical_address, " ".join([*to.macs, to.cidrs]).split()), *next_hops}
    if via and str(via) in {*ours, METADATA_IPV4, str(classless_routes.ON_LINK)}:
        return ok("route", f"DHCP gives the guest a route to {METADATA_IPV4} via {via}")
    if (via or re.search(r"\brouter = ", reply)) and southbound.router_has_route(port):
        return ok("route", f"the logical router has a route to {METADATA_IPV4}")
    if via:
        detail = f"DHCP routes {METADATA_IPV4} via {via}, which is not the localport's address"
        return fault("route", detail, f"remove that route from the DHCP options; {_ADD_ROUTE}")
    return fault("route", f"the port's DHCP options have no route to {METADATA_IPV4}", _ADD_ROUTE)
