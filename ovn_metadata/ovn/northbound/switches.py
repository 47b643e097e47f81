"""Which switches get a localport, and what the database says of each one's addresses."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ovn_metadata import model
from ovn_metadata.ovn.northbound import addresses, classless_routes, rows
from ovn_metadata.ovn.northbound.addresses import Ip, Subnet, Taken
from ovn_metadata.ovn.northbound.classless_routes import METADATA, OPTION
from ovn_metadata.ovn.northbound.facts import Kind, Run
from ovn_metadata.ovn.northbound.rows import DhcpOptions, RouterPort, Switch, SwitchPort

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
_PORT_HOSTS = ("virtual-ip", "arp_proxy", "nat-addresses")
_NAME_PREFIX = "ovn-metadata-"

ROUTER_PORT: Kind[RouterPort] = Kind()  # by name
_CLAIM: Kind[bool] = Kind()  # by a switch's, router's or load balancer group's UUID, and an IP
_HEALTH_CHECKED: Kind[set[str]] = Kind()  # by source IP, the names of the ports
_SWITCH: Kind[str] = Kind()  # by device id
_NAME_TAKEN: Kind[bool] = Kind()  # by the name of a switch port that is not ours


def note_claims(row: rows.Rule | rows.Nat | rows.Balancer, run: Run) -> None:
    """State the addresses that a row says somebody has.

    A next hop for the metadata address is not one: it may be the localport, whoever wrote it.
    """
    claims: list[str] = []
    match row:
        case rows.Nat():
            claims = [row.external_ip]
        case rows.StaticRoute() if addresses.subnet_of(row.ip_prefix) != METADATA:
            claims = [row.nexthop]
        case rows.Policy() if model.METADATA_IPV4 not in row.match:
            claims = [*row.nexthop, *row.nexthops]
        case rows.Balancer():
            claims = list(row.vips)
            checked: dict[Ip, set[str]] = {}
            for port, _, source in (it.partition(":") for it in row.ip_port_mappings.values()):
                claims.append(source)
                for ip in addresses.ips_in(source):  # taken on the checked port's switch too
                    checked.setdefault(ip, set()).add(port)
                    run.state(_HEALTH_CHECKED, ip, checked[ip])
    for ip in addresses.ips_in(" ".join(claims)):
        for parent in row.parents:
            run.state(_CLAIM, (parent, ip), True)


def note_switch(switch: Switch, run: Run) -> None:
    run.state(_SWITCH, device_id(switch), switch.uuid)
    for port in switch.ports:
        if port.name.startswith(_NAME_PREFIX) and not port.is_ours:
            run.state(_NAME_TAKEN, port.name, True)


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


def is_in_scope(switch: Switch, run: Run) -> bool:
    """Whether we are to look after its guests."""
    if not any(port.is_guest for port in switch.ports) or is_neutrons(switch):
        return False
    value = switch.external_ids.get(OPT_OUT, "on")
    if value.lower() not in _OFF + _ON:
        run.warn(
            switch, f"external_ids:{OPT_OUT} is {value!r}, which counts as on; write on or off"
        )
    return value.lower() not in _OFF


def may_have_localport(switch: Switch, run: Run) -> bool:
    """Whether nothing keeps the switch from having our localport; if it does, report that."""
    name = localport_name(switch)
    if other := next(filter(_is_foreign_metadata_port, switch.ports), None):
        run.warn(switch, f"left alone: its metadata port {other.label} is somebody else's")
    elif len(run.get(_SWITCH, device_id(switch))) > 1:
        run.error(
            switch,
            "its name gives it the network id of another switch, so their "
            "guests could be confused; rename one of them",
        )
    elif any(run.get(_NAME_TAKEN, name)) or any(run.get(ROUTER_PORT, name)):
        run.error(switch, f"a port that is not ours is named {name}; rename or delete it")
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


def dhcp_of(switch: Switch, run: Run) -> list[DhcpOptions]:
    used = {uuid for port in switch.ports for uuid in port.dhcpv4_options + port.dhcpv6_options}
    return list(filter(None, map(run.row, sorted(used))))


def router_ports(switch: Switch, run: Run) -> list[RouterPort]:
    peers = (port.options.get("router-port") for port in switch.ports if port.type == "router")
    return [port for peer in peers for port in run.get(ROUTER_PORT, peer)]


def subnets(switch: Switch, run: Run) -> list[Subnet]:
    prefix = switch.other_config.get("ipv6_prefix", "")
    cidrs = [switch.other_config.get("subnet", ""), prefix if "/" in prefix else f"{prefix}/64"]
    cidrs += [dhcp.cidr for dhcp in dhcp_of(switch, run)]
    cidrs += [network for port in router_ports(switch, run) for network in port.networks]
    return addresses.usable(map(addresses.subnet_of, cidrs))


def taken(switch: Switch, run: Run) -> tuple[Taken, set[str]]:
    """Return the IP addresses and the MACs that the localport must not have."""
    ranges, unreadable = addresses.excluded_ranges(switch.other_config.get("exclude_ips", ""))
    if unreadable:
        run.warn(
            switch,
            f"other_config:exclude_ips: {unreadable[0]!r} is neither an address nor "
            "FIRST..LAST, and excludes nothing",
        )
    owners = [switch, *(run.row(it) for port in router_ports(switch, run) for it in port.parents)]
    parents = [uuid for owner in owners for uuid in (owner.uuid, *owner.load_balancer_group)]
    claims = list(_claims(switch, run))
    ips = {ip for claim in claims for ip in addresses.ips_in(claim)}

    def is_held(ip: Ip) -> bool:
        if ip in ips or any(run.get(_CLAIM, (parent, ip)) for parent in parents):
            return True
        checked = run.get(_HEALTH_CHECKED, ip)
        return any(port.name in names for names in checked for port in switch.ports)

    return (is_held, ranges), set(addresses.macs_in(" ".join(claims)))


def _claims(switch: Switch, run: Run) -> Iterator[str]:
    """Yield the texts that hold addresses of others on the switch."""
    for port in switch.ports:
        if not port.is_ours:
            yield from (*port.addresses, port.dynamic_addresses, *port.port_security)
            yield from (port.options.get(option, "") for option in _PORT_HOSTS)
    for peer in router_ports(switch, run):
        yield from (peer.mac, *peer.networks)
    for dhcp in dhcp_of(switch, run):
        yield from (dhcp.options.get(option, "") for option in ("server_mac", *_DHCP_HOSTS))
        with contextlib.suppress(ValueError):  # reported where the route is written
            routes = classless_routes.parse(dhcp.options.get(OPTION, ""))
            yield from (str(route.via) for route in routes if route.destination != METADATA)
