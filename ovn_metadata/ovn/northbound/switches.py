"""Which switches get a localport, and what the database says of each one's addresses."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

from ovn_metadata import model
from ovn_metadata.ovn.northbound import addresses, classless_routes
from ovn_metadata.ovn.northbound.addresses import Subnet, Taken
from ovn_metadata.ovn.northbound.changes import Plan, Subject
from ovn_metadata.ovn.northbound.classless_routes import METADATA, OPTION
from ovn_metadata.ovn.northbound.rows import (
    DhcpOptions,
    Router,
    RouterPort,
    Snapshot,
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


def localport_name(switch: Switch) -> str:
    """Port names are unique in the database, so racing copies cannot make two."""
    return f"ovn-metadata-{switch.uuid}"


def device_id(switch: Switch) -> str:
    """Return the value of `neutron:device_id` by which the agent finds the switch's localport."""
    return model.namespace_of(model.network_id(switch.name, switch.uuid))


def is_neutrons(switch: Switch) -> bool:
    named_by_neutron = model.network_id(switch.name, switch.uuid) != switch.uuid
    return switch.has_neutron_keys or (
        named_by_neutron and any(port.has_neutron_keys for port in switch.ports)
    )


def in_scope(snapshot: Snapshot, plan: Plan) -> list[Switch]:
    """Return the switches whose guests we are to look after."""
    return [
        switch
        for switch in snapshot.switches
        if any(port.is_guest for port in switch.ports)
        and not is_neutrons(switch)
        and not _opts_out(switch, plan)
    ]


def _opts_out(switch: Switch, plan: Plan) -> bool:
    value = switch.external_ids.get(OPT_OUT, "on")
    if value.lower() not in _OFF + _ON:
        plan.warn(
            Subject.of("switch", switch),
            f"external_ids:{OPT_OUT} is {value!r}, which counts as on; write on or off",
        )
    return value.lower() in _OFF


def needing_localport(snapshot: Snapshot, switches: list[Switch], plan: Plan) -> Iterator[Switch]:
    """Yield those of `switches` on which nothing stands in the way of our localport."""
    ids = collections.Counter(device_id(switch) for switch in snapshot.switches)
    names = {port.name for switch in snapshot.switches for port in switch.ports if not port.is_ours}
    names.update(port.name for router in snapshot.routers for port in router.ports)
    for switch in switches:
        subject = Subject.of("switch", switch)
        if other := next(filter(_is_foreign_metadata_port, switch.ports), None):
            plan.warn(subject, f"left alone: its metadata port {other.label} is somebody else's")
        elif ids[device_id(switch)] > 1:
            plan.error(
                subject,
                "its name gives it the network id of another switch, so their "
                "guests could be confused; rename one of them",
            )
        elif localport_name(switch) in names:
            plan.error(
                subject,
                f"a port that is not ours is named {localport_name(switch)}; rename or delete it",
            )
        else:
            yield switch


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
    attachments: tuple[tuple[Router, RouterPort], ...]
    vips: tuple[str, ...]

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
                    *(network for _, port in self.attachments for network in port.networks),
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
        claims = [*self._port_claims(), *self._router_claims(), *self._dhcp_claims(), *self.vips]
        return Taken(frozenset(ip for claim in claims for ip in addresses.ips_in(claim)), ranges)

    def taken_macs(self) -> set[str]:
        return set(
            addresses.macs_in(
                " ".join(
                    [
                        *self._port_claims(),
                        *(port.mac for _, port in self.attachments),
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

    def _router_claims(self) -> Iterator[str]:
        for router, port in self.attachments:
            yield from (*port.networks, *router.nat_addresses)
            # A next hop for the metadata address may well be the localport, whoever wrote it.
            yield from (
                route.nexthop
                for route in router.routes
                if addresses.subnet_of(route.ip_prefix) != METADATA
            )
            yield from (
                hop
                for policy in router.policies
                for hop in policy.nexthops
                if model.METADATA_IPV4 not in policy.match
            )

    def _dhcp_claims(self) -> Iterator[str]:
        for dhcp in self.dhcp:
            yield from (dhcp.options.get(option, "") for option in _DHCP_HOSTS)
            with contextlib.suppress(ValueError):  # reported where the route is written
                routes = classless_routes.parse(dhcp.options.get(OPTION, ""))
                yield from (str(route.via) for route in routes if route.destination != METADATA)


def surroundings(snapshot: Snapshot, switches: Iterator[Switch]) -> Iterator[Surroundings]:
    router_ports = {
        port.name: (router, port) for router in snapshot.routers for port in router.ports
    }
    for switch in switches:
        dhcp = sorted({uuid for port in switch.ports for uuid in port.dhcp} & snapshot.dhcp.keys())
        peers = (
            port.options.get("router-port", "") for port in switch.ports if port.type == "router"
        )
        attached = tuple(router_ports[peer] for peer in peers if peer in router_ports)
        owners = [switch.uuid, *(router.uuid for router, _ in attached)]
        yield Surroundings(
            switch,
            tuple(snapshot.dhcp[uuid] for uuid in dhcp),
            attached,
            tuple(vip for owner in owners for vip in snapshot.vips.get(owner, ())),
        )
