"""The northbound as frozen values: only the columns that a plan depends on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

# Every row that we create has this key in its external_ids. The value is the version of what
# we write; a row that a later version marked is not ours to change.
MARK = "ovn-metadata:managed"
VERSION = "1"
# A guest port's `dynamic_addresses`, copied to the external_ids that reach the southbound.
DYNAMIC_ADDRESSES = "ovn-metadata:addresses"

Map = Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Row:
    uuid: str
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
    dhcp: tuple[str, ...] = ()  # the UUIDs of its DHCPv4 and DHCPv6 options

    @property
    def is_guest(self) -> bool:
        return self.type in ("", "external")


@dataclass(frozen=True, kw_only=True)
class Switch(Row):
    other_config: Map = field(default_factory=dict)
    ports: tuple[SwitchPort, ...] = ()
    balancer_groups: tuple[str, ...] = ()

    @property
    def is_physical(self) -> bool:
        """Whether it extends to a physical network, whose machines OVN does not know."""
        return any(port.type in ("localnet", "l2gateway", "vtep") for port in self.ports)


@dataclass(frozen=True, kw_only=True)
class DhcpOptions(Row):
    cidr: str = ""
    options: Map = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class RouterPort(Row):
    mac: str = ""
    networks: tuple[str, ...] = ()
    route_table: str = ""
    enabled: bool = True
    is_gateway: bool = False  # a distributed gateway port, which lives on one chassis


@dataclass(frozen=True, kw_only=True)
class Claimant(Row):
    """A NAT rule, load balancer, route or policy: it names addresses that somebody has."""

    claims: tuple[str, ...] = ()
    health_checks: tuple[tuple[str, str], ...] = ()  # each a port's name, and the source used


@dataclass(frozen=True, kw_only=True)
class StaticRoute(Claimant):
    ip_prefix: str
    nexthop: str
    route_table: str = ""
    by_source: bool = False

    @property
    def content(self) -> tuple[object, ...]:
        return self.ip_prefix, self.nexthop, self.route_table, self.by_source


@dataclass(frozen=True, kw_only=True)
class Policy(Claimant):
    priority: int
    match: str
    action: str
    nexthops: tuple[str, ...] = ()

    @property
    def content(self) -> tuple[object, ...]:
        return self.priority, self.match, self.action, self.nexthops


Rule = StaticRoute | Policy  # two with the same `content` are the same rule


@dataclass(frozen=True, kw_only=True)
class Router(Row):
    """Without its ports and rules, or each new one would have them all planned again."""

    is_neutrons: bool = False
    chassis: str = ""  # of a gateway router
    balancer_groups: tuple[str, ...] = ()
    has_nexthops: bool = True  # its policies have that column, since OVN 21.03
