"""Which switches get a localport, and what the database says of each one's addresses."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from ovn_metadata import model
from ovn_metadata.ovn.northbound import addresses, classless_routes
from ovn_metadata.ovn.northbound.addresses import Ip, Subnet, Taken
from ovn_metadata.ovn.northbound.changes import Plan, Subject
from ovn_metadata.ovn.northbound.classless_routes import METADATA, OPTION
from ovn_metadata.ovn.northbound.facts import Facts, Kind
from ovn_metadata.ovn.northbound.rows import (
    Balancer,
    Claimant,
    DhcpOptions,
    RouterPort,
    Switch,
    SwitchPort,
)

# No colon in the key, so that ovn-nbctl takes it without quotes.
OPT_OUT = "ovn-metadata"
_OFF = ("off", "false", "no", "0", "disabled")
_ON = ("on", "true", "yes", "1", "enabled")

# The DHCP options whose addresses belong to machines on the guests' subnet.
_DHCP_HOSTS = (
    "router",
    "server_id",
    "dns_server",
    "ntp_server",
    "log_server",
    "lpr_server",
    "nis_server",
    "swap_server",
    "netbios_name_server",
    "tftp_server",
    "tftp_server_address",
    "next_server",
)
_MTU_RANGE = range(68, 65536)
_NAME_PREFIX = "ovn-metadata-"

_CLAIM: Kind[bool] = Kind()  # by a switch's, router's or load balancer group's UUID, and an IP
_HEALTH_CHECKED: Kind[set[str]] = Kind()  # by source IP, the names of the ports
_SWITCH: Kind[str] = Kind()  # by device id
_ROUTER_PORT: Kind[RouterPort] = Kind()  # by name
_NAME_TAKEN: Kind[bool] = Kind()  # by the name of a switch port that is not ours


def note_claims(row: Claimant, facts: Facts, plan: Plan) -> None:
    for ip in addresses.ips_in(row.claims):
        for parent in row.parents:
            facts.state(_CLAIM, (parent, ip), True)


def note_health_checks(row: Balancer, facts: Facts, plan: Plan) -> None:
    """State the sources of health checks, which are taken on the checked port's switch."""
    checked: dict[Ip, set[str]] = {}
    for port, _, source in (check.partition(":") for check in row.ip_port_mappings.values()):
        for ip in addresses.ips_in(source):
            checked.setdefault(ip, set()).add(port)
            facts.state(_HEALTH_CHECKED, ip, checked[ip])


def note_switch(switch: Switch, facts: Facts, plan: Plan) -> None:
    facts.state(_SWITCH, device_id(switch), switch.uuid)
    for port in switch.ports:
        if port.name.startswith(_NAME_PREFIX) and not port.is_ours:
            facts.state(_NAME_TAKEN, port.name, True)


def note_router_port(port: RouterPort, facts: Facts, plan: Plan) -> None:
    facts.state(_ROUTER_PORT, port.name, port)


def localport_name(switch: Switch) -> str:
    """Return the localport's name. Names are unique, so racing copies cannot make two."""
    return _NAME_PREFIX + switch.uuid


def device_id(switch: Switch) -> str:
    """Return the value of `neutron:device_id` by which the agent finds the switch's localport."""
    return model.namespace_of(model.network_id(switch.name, switch.uuid))


def is_neutrons(switch: Switch) -> bool:
    named_by_neutron = model.network_id(switch.name, switch.uuid) != switch.uuid
    return switch.has_neutron_keys or (
        named_by_neutron and any(port.has_neutron_keys for port in switch.ports)
    )


def is_in_scope(switch: Switch, plan: Plan) -> bool:
    """Whether we are to look after its guests."""
    has_guests = any(port.is_guest for port in switch.ports)
    return has_guests and not is_neutrons(switch) and not _opts_out(switch, plan)


def _opts_out(switch: Switch, plan: Plan) -> bool:
    value = switch.external_ids.get(OPT_OUT, "on")
    if value.lower() not in _OFF + _ON:
        plan.warn(
            Subject.of("switch", switch),
            f"external_ids:{OPT_OUT} is {value!r}, which counts as on; write on or off",
        )
    return value.lower() in _OFF


def may_have_localport(switch: Switch, facts: Facts, plan: Plan) -> bool:
    """Whether nothing keeps the switch from having our localport; if it does, report that."""
    subject, name = Subject.of("switch", switch), localport_name(switch)
    if other := next(filter(_is_foreign_metadata_port, switch.ports), None):
        plan.warn(subject, f"left alone: its metadata port {other.label} is somebody else's")
    elif len(facts.get(_SWITCH, device_id(switch))) > 1:
        plan.error(
            subject,
            "its name gives it the network id of another switch, so their "
            "guests could be confused; rename one of them",
        )
    elif any(facts.get(_NAME_TAKEN, name)) or any(facts.get(_ROUTER_PORT, name)):
        plan.error(subject, f"a port that is not ours is named {name}; rename or delete it")
    else:
        return True
    return False


def _is_foreign_metadata_port(port: SwitchPort) -> bool:
    return (
        port.type == "localport"
        and not port.is_ours
        and (
            port.external_ids.get("neutron:device_id", "").startswith(model.namespace_of(""))
            or any(model.METADATA_IPV4 in entry.split() for entry in port.addresses)
        )
    )


@dataclass(frozen=True)
class Surroundings:
    """A switch, with the rows elsewhere that bear on its addresses."""

    switch: Switch
    dhcp: tuple[DhcpOptions, ...]
    router_ports: tuple[RouterPort, ...]
    is_claimed: Callable[[Ip], bool]  # by a router's rule or a load balancer

    def subnets(self) -> list[Subnet]:
        config = self.switch.other_config
        prefix = config.get("ipv6_prefix", "")
        return addresses.usable(
            map(
                addresses.subnet_of,
                [
                    config.get("subnet", ""),
                    prefix if "/" in prefix else f"{prefix}/64",
                    *(dhcp.cidr for dhcp in self.dhcp),
                    *(network for port in self.router_ports for network in port.networks),
                ],
            )
        )

    def taken(self, plan: Plan) -> Taken:
        ranges, unreadable = addresses.excluded_ranges(
            self.switch.other_config.get("exclude_ips", "")
        )
        if unreadable:
            plan.warn(
                Subject.of("switch", self.switch),
                f"other_config:exclude_ips: {unreadable[0]!r} is neither an address nor "
                "FIRST..LAST, and excludes nothing",
            )
        routers = (network for port in self.router_ports for network in port.networks)
        claims = [*self._port_claims(), *routers, *self._dhcp_claims()]
        ips = frozenset(ip for claim in claims for ip in addresses.ips_in(claim))
        return Taken(ips, ranges, self.is_claimed)

    def taken_macs(self) -> set[str]:
        return set(
            addresses.macs_in(
                " ".join(
                    [
                        *self._port_claims(),
                        *(port.mac for port in self.router_ports),
                        *(dhcp.options.get("server_mac", "") for dhcp in self.dhcp),
                    ]
                )
            )
        )

    def mtu(self) -> int | None:
        """Return the smallest MTU that DHCP tells the guests."""
        told = (dhcp.options.get("mtu", "").strip() for dhcp in self.dhcp)
        numbers = (int(mtu) for mtu in told if mtu.isdecimal() and len(mtu) <= 5)
        return min((mtu for mtu in numbers if mtu in _MTU_RANGE), default=None)

    def _port_claims(self) -> Iterator[str]:
        for port in self.switch.ports:
            if not port.is_ours:
                yield from (*port.addresses, port.dynamic_addresses, *port.port_security)
                yield from (
                    port.options.get(key, "")
                    for key in ("virtual-ip", "arp_proxy", "nat-addresses")
                )

    def _dhcp_claims(self) -> Iterator[str]:
        for dhcp in self.dhcp:
            yield from (dhcp.options.get(option, "") for option in _DHCP_HOSTS)
            with contextlib.suppress(ValueError):  # reported where the route is written
                routes = classless_routes.parse(dhcp.options.get(OPTION, ""))
                yield from (str(route.via) for route in routes if route.destination != METADATA)


def surroundings(switch: Switch, facts: Facts) -> Surroundings:
    peers = (port.options.get("router-port") for port in switch.ports if port.type == "router")
    router_ports = tuple(port for peer in peers for port in facts.get(_ROUTER_PORT, peer))
    owners = [switch, *(facts.row(router) for port in router_ports for router in port.parents)]
    parents = [uuid for owner in owners for uuid in (owner.uuid, *owner.load_balancer_group)]

    def is_claimed(ip: Ip) -> bool:
        checked = facts.get(_HEALTH_CHECKED, ip)
        return any(facts.get(_CLAIM, (parent, ip)) for parent in parents) or any(
            port.name in names for names in checked for port in switch.ports
        )

    return Surroundings(switch, dhcp_of(switch, facts), router_ports, is_claimed)


def dhcp_of(switch: Switch, facts: Facts) -> tuple[DhcpOptions, ...]:
    used = sorted(
        {uuid for port in switch.ports for uuid in port.dhcpv4_options + port.dhcpv6_options}
    )
    return tuple(filter(None, map(facts.row, used)))
