"""The northbound as frozen values. Their fields are named after the columns that a plan needs.

A port's `up` is not among them, so guests that start and stop cause no work.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from ovn_metadata.ovn.northbound.addresses import subnet_of

# Every row that we create has this key in its external_ids. The value is the version of what
# we write; a row that a later version marked is not ours to change.
MARK = "ovn-metadata:managed"
VERSION = "1"

Map = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Row:
    table: ClassVar[str]
    column: ClassVar[str]  # the one in which its parents refer to it
    kind: ClassVar[str]  # what a message calls it
    uuid: str = ""
    name: str = ""
    external_ids: Map = field(default_factory=dict)
    parents: tuple[str, ...] = ()  # the UUIDs of the rows that refer to it

    @property
    def is_ours(self) -> bool:
        return self.external_ids.get(MARK) == VERSION

    @property
    def has_neutron_keys(self) -> bool:
        return not self.is_ours and any(key.startswith("neutron:") for key in self.external_ids)

    @property
    def label(self) -> str:
        """What to call the row in a message."""
        return (self.name if self.name.isprintable() else repr(self.name)) or self.uuid


@dataclass(frozen=True, kw_only=True)
class SwitchPort(Row):
    table, column, kind = "Logical_Switch_Port", "ports", "port"
    type: str = ""
    addresses: tuple[str, ...] = ()
    dynamic_addresses: str = ""
    port_security: tuple[str, ...] = ()
    options: Map = field(default_factory=dict)
    dhcpv4_options: tuple[str, ...] = ()
    dhcpv6_options: tuple[str, ...] = ()

    @property
    def is_guest(self) -> bool:
        return self.type in ("", "external")


@dataclass(frozen=True, kw_only=True)
class Switch(Row):
    table, kind = "Logical_Switch", "switch"
    other_config: Map = field(default_factory=dict)
    ports: tuple[SwitchPort, ...] = ()
    load_balancer_group: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class DhcpOptions(Row):
    table, kind = "DHCP_Options", "dhcp-options"
    cidr: str = ""
    options: Map = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.uuid[:8]} ({subnet_of(self.cidr)})"


@dataclass(frozen=True, kw_only=True)
class Router(Row):
    """A router, without its ports and rules, or each new one would have them all planned again."""

    table, kind = "Logical_Router", "router"
    options: Map = field(default_factory=dict)
    load_balancer_group: tuple[str, ...] = ()
    has_nexthops: bool = True  # its policies have that column, since OVN 21.03
    has_tables: bool = True  # route tables, since OVN 21.12


@dataclass(frozen=True, kw_only=True)
class RouterPort(Row):
    table, column = "Logical_Router_Port", "ports"
    mac: str = ""
    networks: tuple[str, ...] = ()
    options: Map = field(default_factory=dict)
    enabled: bool = True
    # Either makes it a distributed gateway port, which lives on one chassis.
    gateway_chassis: tuple[str, ...] = ()
    ha_chassis_group: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Nat(Row):
    table, column = "NAT", "nat"
    external_ip: str = ""


@dataclass(frozen=True, kw_only=True)
class Balancer(Row):
    table, column = "Load_Balancer", "load_balancer"
    vips: Map = field(default_factory=dict)
    ip_port_mappings: Map = field(default_factory=dict)  # to a health check's PORT:SOURCE


class BalancerGroup(Row):
    table = "Load_Balancer_Group"


@dataclass(frozen=True, kw_only=True)
class StaticRoute(Row):
    table, column, kind = "Logical_Router_Static_Route", "static_routes", "route"
    ip_prefix: str = ""
    nexthop: str = ""
    route_table: str = ""
    policy: str = "dst-ip"

    def __str__(self) -> str:
        table = f" in table {self.route_table!r}" if self.route_table else ""
        return f"{self.ip_prefix} via {self.nexthop}{table}"


@dataclass(frozen=True, kw_only=True)
class Policy(Row):
    table, column, kind = "Logical_Router_Policy", "policies", "policy"
    priority: int = 0
    match: str = ""
    action: str = ""
    nexthop: tuple[str, ...] = ()  # the older of the two columns
    nexthops: tuple[str, ...] = ()

    def __str__(self) -> str:
        hops = self.nexthop + self.nexthops
        return " ".join([str(self.priority), repr(self.match), self.action, *hops])


Rule = StaticRoute | Policy
