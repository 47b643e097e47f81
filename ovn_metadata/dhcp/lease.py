"""What a NIC is leased: its address, and its other settings as DHCP options. No I/O."""

from __future__ import annotations

import itertools
from ipaddress import IPv4Address, IPv4Interface, IPv4Network
from typing import NamedTuple

from ovn_metadata.dhcp.server import option
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.store.instance import Nic, Route, is_ipv6

# With these a reply takes one frame. cloud-init reads the rest from network_data.json.
MAX_ROUTES, MAX_NAME_SERVERS, MAX_SEARCH_BYTES = 64, 8, 255

_MASK, _ROUTER, _NAME_SERVERS, _MTU, _SEARCH, _ROUTES = 1, 3, 6, 26, 119, 121
_ON_LINK = "0.0.0.0"


class Lease(NamedTuple):
    address: str  # with its prefix length
    options: bytes


# The NIC's DHCP reaches no other server, and we do not answer yet: its file is being repaired.
WITHHELD = Lease("", b"")


def static_address(nic: Nic) -> str:
    """Return the NIC's first IPv4 address with a prefix length, or "" if DHCP is to choose."""
    ipv4 = [address for address in nic.addresses if not is_ipv6(address)]
    return ipv4[0] if ipv4 and all("/" in address for address in ipv4) else ""


def of(nic: Nic) -> Lease | None:
    if not (address := static_address(nic)):
        return None
    interface = IPv4Interface(address)
    routers, servers = (
        [IPv4Address(each) for each in addresses if not is_ipv6(each)]
        for addresses in (nic.gateway, nic.dns)
    )
    # A client that takes classless routes ignores the router option (RFC 3442).
    routes = [*(Route("0.0.0.0/0", str(router)) for router in routers), *nic.routes]
    values = {
        _MASK: interface.netmask.packed,
        _ROUTER: b"".join(router.packed for router in routers),
        _NAME_SERVERS: b"".join(server.packed for server in servers[:MAX_NAME_SERVERS]),
        _MTU: nic.mtu.to_bytes(2, "big") if nic.mtu else b"",
        _SEARCH: _search_list(nic.search),
        _ROUTES: _classless(routes, interface.network),
    }
    return Lease(address, b"".join(itertools.starmap(option, values.items())))


def _search_list(domains: tuple[str, ...]) -> bytes:
    encoded = b""
    for domain in domains:
        name = b"".join(bytes([len(label)]) + label for label in domain.encode().split(b"."))
        if len(encoded + name) < MAX_SEARCH_BYTES:
            encoded += name + b"\0"
    return encoded


def _classless(routes: list[Route], subnet: IPv4Network) -> bytes:
    """Encode the best route to each network, after a route to its gateway if that needs one."""
    hops = {IPv4Network(METADATA_IPV4): IPv4Address(_ON_LINK)}
    for route in sorted(routes, key=lambda route: route.metric or 0):
        if not is_ipv6(route.to):
            via = IPv4Address(route.via)
            if not via.is_unspecified and via not in subnet:
                hops[IPv4Network(via)] = IPv4Address(_ON_LINK)
            hops.setdefault(IPv4Network(route.to), via)
    return b"".join(
        bytes([to.prefixlen]) + to.network_address.packed[: (to.prefixlen + 7) // 8] + via.packed
        for to, via in itertools.islice(hops.items(), MAX_ROUTES)
    )
