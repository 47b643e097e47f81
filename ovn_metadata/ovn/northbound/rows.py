"""The northbound as frozen values. Their fields are named after the columns that a plan needs.

A port's `up` is not among them, so guests that start and stop cause no work.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from ovn_metadata.model import METADATA_IPV4

# Every row that we create has this key in its external_ids. The value is the version of what
# we write; a row that a later version marked is not ours to change.
MARK = "ovn-metadata:managed"
VERSION = "1"

Map = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Row:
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
    other_config: Map = field(default_factory=dict)
    ports: tuple[SwitchPort, ...] = ()
    load_balancer_group: tuple[str, ...] = ()

    @property
    def is_physical(self) -> bool:
        """Whether it extends to a physical network, whose machines OVN does not know."""
        return any(port.type in ("localnet", "l2gateway", "vtep") for port in self.ports)


@dataclass(frozen=True, kw_only=True)
class DhcpOptions(Row):
    cidr: str = ""
    options: Map = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Router(Row):
    """A router, without its ports and rules, or each new one would have them all planned again."""

    options: Map = field(default_factory=dict)
    load_balancer_group: tuple[str, ...] = ()
    has_nexthops: bool = True  # its policies have that column, since OVN 21.03
    has_route_tables: bool = True  # since OVN 21.12


@dataclass(frozen=True, kw_only=True)
class RouterPort(Row):
    mac: str = ""
    networks: tuple[str, ...] = ()
    options: Map = field(default_factory=dict)
    enabled: bool = True
    # Either makes it a distributed gateway port, which lives on one chassis.
    gateway_chassis: tuple[str, ...] = ()
    ha_chassis_group: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Nat(Row):
    external_ip: str = ""

    @property
    def claims(self) -> str:
        return self.external_ip


@dataclass(frozen=True, kw_only=True)
class Balancer(Row):
    vips: Map = field(default_factory=dict)
    ip_port_mappings: Map = field(
        default_factory=dict
    )  # each value is a health check's PORT:SOURCE

    @property
    def claims(self) -> str:
        sources = (check.partition(":")[2] for check in self.ip_port_mappings.values())
        return " ".join([*self.vips, *sources])


@dataclass(frozen=True, kw_only=True)
class StaticRoute(Row):
    ip_prefix: str = ""
    nexthop: str = ""
    route_table: str = ""
    policy: str = "dst-ip"

    @property
    def content(self) -> tuple[object, ...]:
        return self.ip_prefix, self.nexthop, self.route_table, self.policy

    @property
    def claims(self) -> str:
        """Its next hop; but one for the metadata address may be the localport, whoever wrote it."""
        return "" if self.ip_prefix.strip().removesuffix("/32") == METADATA_IPV4 else self.nexthop


@dataclass(frozen=True, kw_only=True)
class Policy(Row):
    priority: int = 0
    match: str = ""
    action: str = ""
    nexthop: tuple[str, ...] = ()  # the older of the two columns
    nexthops: tuple[str, ...] = ()

    @property
    def content(self) -> tuple[object, ...]:
        return self.priority, self.match, self.action, *self.nexthop, *self.nexthops

    @property
    def claims(self) -> str:
        return "" if METADATA_IPV4 in self.match else " ".join(self.nexthop + self.nexthops)


Rule = StaticRoute | Policy  # two with the same `content` are the same rule
Claimant = Rule | Nat | Balancer  # its `claims` hold addresses that somebody has
