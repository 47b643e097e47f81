"""Turns the IDL's rows, which change under a reader, into frozen values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from uuid import UUID

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.ovn.northbound import addresses
from ovn_metadata.ovn.northbound.classless_routes import METADATA
from ovn_metadata.ovn.northbound.rows import (
    Claimant,
    DhcpOptions,
    Policy,
    Router,
    RouterPort,
    Row,
    StaticRoute,
    Switch,
    SwitchPort,
)
from ovn_metadata.ovs.database import Changes, Tables
from ovn_metadata.system.compat import atoms, references, string_map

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
    "Load_Balancer": ["vips", "ip_port_mappings"],
    "Load_Balancer_Group": ["load_balancer"],
}
_SWITCH, _PORT = "Logical_Switch", "Logical_Switch_Port"
# By table and column, the table of a row's children.
_CHILDREN = {
    _SWITCH: {"ports": _PORT, "load_balancer": "Load_Balancer"},
    "Logical_Router": {
        "ports": "Logical_Router_Port",
        "static_routes": "Logical_Router_Static_Route",
        "policies": "Logical_Router_Policy",
        "nat": "NAT",
        "load_balancer": "Load_Balancer",
    },
    "Load_Balancer_Group": {"load_balancer": "Load_Balancer"},
}


class Replica:
    """Follows one dump of the database. It looks only at the rows that have changed."""

    def __init__(self, tables: Tables) -> None:
        self._tables = tables
        self._changed = defaultdict(set, {name: set(each.rows) for name, each in tables.items()})
        self._children: dict[tuple[UUID, str], set[Any]] = {}  # by row and column
        self._parents: dict[UUID, set[UUID]] = defaultdict(set)
        self._ports: dict[UUID, SwitchPort] = {}

    def note(self, changes: Changes) -> None:
        for table, uuids in changes.items():
            self._changed[table] |= uuids

    def take(self) -> Iterator[tuple[str, Row | None]]:
        """Yield by UUID each row that may differ, or None if it has gone."""
        for table, columns in _CHILDREN.items():
            for uuid in self._changed[table]:
                for column, child_table in columns.items():
                    self._changed[child_table] |= self._follow_children(table, uuid, column)
        for uuid in self._changed.pop(_PORT, ()):  # a switch's value holds its ports
            self._ports.pop(uuid, None)
            self._changed[_SWITCH].update(self._parents.get(uuid, ()))
        for table, uuids in self._changed.items():
            for uuid in uuids:
                row = self._tables[table].rows.get(uuid)
                yield str(uuid), row and self._freeze(table, row)
        self._changed.clear()

    def _follow_children(self, table: str, uuid: UUID, column: str) -> set[UUID]:
        """Return those that came or went."""
        row, before = self._tables[table].rows.get(uuid), self._children.pop((uuid, column), set())
        if now := atoms(row, column) if row else set():
            self._children[uuid, column] = now
        moved = {atom.value for atom in (now - before) | (before - now)}
        for child in moved:
            self._parents[child] ^= {uuid}
            if not self._parents[child]:
                del self._parents[child]
        return moved

    def _freeze(self, table: str, row: Any) -> Row | None:
        parents = tuple(sorted(map(str, self._parents.get(row.uuid, ()))))
        common = {**_common(row), "parents": parents}
        match table:
            case "Logical_Switch":
                return self._switch(row)
            case "DHCP_Options":
                return DhcpOptions(**common, cidr=row.cidr, options=row.options)
            case "Logical_Router":
                return _router(row, "nexthops" in self._tables["Logical_Router_Policy"].columns)
            case "Logical_Router_Port":  # route tables are there since OVN 21.12
                has_tables = "route_table" in self._tables["Logical_Router_Static_Route"].columns
                return _router_port(row, common, has_tables)
            case "Logical_Router_Static_Route":
                return _route(row, common)
            case "Logical_Router_Policy":
                return _policy(row, common)
            case "NAT":
                return Claimant(**common, claims=(row.external_ip,))
            case "Load_Balancer":
                return _balancer(row, common)
        return None

    def _switch(self, row: Any) -> Switch:
        ports = references(row, "ports")
        for uuid in ports:
            if uuid not in self._ports:
                self._ports[uuid] = _switch_port(self._tables[_PORT].rows[uuid])
        return Switch(
            **_common(row),
            other_config=row.other_config,
            ports=tuple(sorted((self._ports[uuid] for uuid in ports), key=lambda port: port.name)),
            balancer_groups=_balancer_groups(row),
        )


def _common(row: Any) -> dict[str, Any]:
    return {
        "uuid": str(row.uuid),
        "name": getattr(row, "name", ""),
        "external_ids": getattr(row, "external_ids", {}),
    }


def _balancer_groups(row: Any) -> tuple[str, ...]:
    has_groups = hasattr(row, "load_balancer_group")  # since OVN 21.12
    return tuple(map(str, references(row, "load_balancer_group"))) if has_groups else ()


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


def _router(row: Any, has_nexthops: bool) -> Router:
    return Router(
        uuid=str(row.uuid),
        name=row.name,
        is_neutrons=Row(**_common(row)).has_neutron_keys,
        chassis=row.options.get("chassis", ""),
        balancer_groups=_balancer_groups(row),
        has_nexthops=has_nexthops,
    )


def _router_port(row: Any, common: dict[str, Any], has_route_tables: bool) -> RouterPort:
    return RouterPort(
        **common,
        mac=row.mac,
        networks=tuple(row.networks),
        route_table=row.options.get("route_table", "") if has_route_tables else "",
        enabled=row.enabled != [False],
        is_gateway=bool(references(row, "gateway_chassis") or references(row, "ha_chassis_group")),
    )


# A next hop for the metadata address may well be the localport, whoever wrote it: it is no claim.
def _route(row: Any, common: dict[str, Any]) -> StaticRoute:
    return StaticRoute(
        **common,
        ip_prefix=row.ip_prefix,
        nexthop=row.nexthop,
        route_table=getattr(row, "route_table", ""),
        by_source=row.policy == ["src-ip"],
        claims=() if addresses.subnet_of(row.ip_prefix) == METADATA else (row.nexthop,),
    )


def _policy(row: Any, common: dict[str, Any]) -> Policy:
    nexthops = (*getattr(row, "nexthop", ()), *getattr(row, "nexthops", ()))
    return Policy(
        **common,
        priority=row.priority,
        match=row.match,
        action=row.action,
        nexthops=nexthops,
        claims=() if METADATA_IPV4 in row.match else nexthops,
    )


def _balancer(row: Any, common: dict[str, Any]) -> Claimant:
    """A health check's mapping is PORT:SOURCE, with an IPv6 source in brackets."""
    mappings = string_map(row, "ip_port_mappings").values()
    checks = tuple(mapping.partition(":")[::2] for mapping in mappings)
    claims = (*string_map(row, "vips"), *(source for _, source in checks))
    return Claimant(**common, claims=claims, health_checks=checks)
