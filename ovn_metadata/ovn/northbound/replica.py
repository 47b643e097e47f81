"""Turns the IDL's rows, which change under a reader, into a `Snapshot`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any
from uuid import UUID

from ovn_metadata.ovn.northbound.rows import (
    DhcpOptions,
    Policy,
    Router,
    RouterPort,
    Snapshot,
    StaticRoute,
    Switch,
    SwitchPort,
)
from ovn_metadata.ovs.compat import references
from ovn_metadata.ovs.database import Changes, Tables

# A port's `up` is left out, so that guests starting and stopping cause no work.
COLUMNS = {
    "Logical_Switch": [
        "name",
        "ports",
        "other_config",
        "external_ids",
        "load_balancer",
        "load_balancer_group",
    ],
    "Logical_Switch_Port": [
        "name",
        "type",
        "addresses",
        "dynamic_addresses",
        "port_security",
        "options",
        "dhcpv4_options",
        "dhcpv6_options",
        "external_ids",
    ],
    "DHCP_Options": ["cidr", "options", "external_ids"],
    "Logical_Router": [
        "name",
        "ports",
        "static_routes",
        "policies",
        "nat",
        "options",
        "external_ids",
        "load_balancer",
        "load_balancer_group",
    ],
    "Logical_Router_Port": [
        "name",
        "mac",
        "networks",
        "options",
        "enabled",
        "gateway_chassis",
        "ha_chassis_group",
    ],
    "Logical_Router_Static_Route": [
        "ip_prefix",
        "nexthop",
        "policy",
        "route_table",
        "external_ids",
    ],
    "Logical_Router_Policy": ["priority", "match", "action", "nexthop", "nexthops", "external_ids"],
    "NAT": ["external_ip"],
    "Load_Balancer": ["vips"],
    "Load_Balancer_Group": ["load_balancer"],
}


class Replica:
    """Keeps the switch ports, which are most of a database, frozen until they change."""

    def __init__(self) -> None:
        self._ports: dict[UUID, SwitchPort] = {}

    def forget(self, changes: Changes | None) -> None:
        if changes is None:
            self._ports.clear()
            return
        for uuid in changes.get("Logical_Switch_Port", ()):
            self._ports.pop(uuid, None)

    def snapshot(self, tables: Tables) -> Snapshot:
        switches, routers = _by_name(tables["Logical_Switch"]), _by_name(tables["Logical_Router"])
        return Snapshot(
            switches=tuple(self._switch(tables, row) for row in switches),
            routers=tuple(_router(tables, row) for row in routers),
            dhcp={
                str(uuid): DhcpOptions(**_common(row), cidr=row.cidr, options=row.options)
                for uuid, row in sorted(tables["DHCP_Options"].rows.items())
            },
            vips={str(row.uuid): tuple(_vips(tables, row)) for row in [*switches, *routers]},
            has_route_tables="route_table" in tables["Logical_Router_Static_Route"].columns,
            has_nexthops="nexthops" in tables["Logical_Router_Policy"].columns,
        )

    def _switch(self, tables: Tables, row: Any) -> Switch:
        ports = references(row, "ports")
        for uuid in ports:
            if uuid not in self._ports:
                self._ports[uuid] = _switch_port(tables["Logical_Switch_Port"].rows[uuid])
        return Switch(
            **_common(row),
            other_config=row.other_config,
            ports=tuple(sorted((self._ports[uuid] for uuid in ports), key=lambda port: port.name)),
        )


def _by_name(table: Any) -> list[Any]:
    return sorted(table.rows.values(), key=lambda row: (row.name, row.uuid))


def _common(row: Any) -> dict[str, Any]:
    return {
        "uuid": str(row.uuid),
        "name": getattr(row, "name", ""),
        "external_ids": getattr(row, "external_ids", {}),
    }


def _children(tables: Tables, row: Any, column: str, table: str) -> list[Any]:
    if table not in tables:  # an older schema
        return []
    rows = tables[table].rows
    return [rows[uuid] for uuid in sorted(references(row, column)) if uuid in rows]


def _switch_port(row: Any) -> SwitchPort:
    dhcp = [*references(row, "dhcpv4_options"), *references(row, "dhcpv6_options")]
    return SwitchPort(
        **_common(row),
        type=row.type,
        addresses=tuple(row.addresses),
        dynamic_addresses="".join(row.dynamic_addresses),
        options=row.options,
        port_security=tuple(row.port_security),
        dhcp=tuple(map(str, dhcp)),
    )


def _router(tables: Tables, row: Any) -> Router:
    ports = _children(tables, row, "ports", "Logical_Router_Port")
    routes = _children(tables, row, "static_routes", "Logical_Router_Static_Route")
    policies = _children(tables, row, "policies", "Logical_Router_Policy")
    return Router(
        **_common(row),
        options=row.options,
        ports=tuple(sorted(map(_router_port, ports), key=lambda port: port.name)),
        routes=tuple(map(_route, routes)),
        policies=tuple(map(_policy, policies)),
        nat_addresses=tuple(nat.external_ip for nat in _children(tables, row, "nat", "NAT")),
    )


def _router_port(row: Any) -> RouterPort:
    return RouterPort(
        **_common(row),
        mac=row.mac,
        networks=tuple(row.networks),
        options=row.options,
        enabled=row.enabled != [False],
        is_gateway=bool(references(row, "gateway_chassis") or references(row, "ha_chassis_group")),
    )


def _route(row: Any) -> StaticRoute:
    return StaticRoute(
        **_common(row),
        ip_prefix=row.ip_prefix,
        nexthop=row.nexthop,
        route_table=getattr(row, "route_table", ""),
        by_source=row.policy == ["src-ip"],
    )


def _policy(row: Any) -> Policy:
    nexthops = [*getattr(row, "nexthop", ()), *getattr(row, "nexthops", ())]
    return Policy(
        **_common(row),
        priority=row.priority,
        match=row.match,
        action=row.action,
        nexthops=tuple(nexthops),
    )


def _vips(tables: Tables, row: Any) -> Iterator[str]:
    for holder in [row, *_children(tables, row, "load_balancer_group", "Load_Balancer_Group")]:
        for balancer in _children(tables, holder, "load_balancer", "Load_Balancer"):
            yield from balancer.vips
