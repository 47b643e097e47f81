"""The IP addresses of a link, in the namespace of the calling thread."""

from __future__ import annotations

import ipaddress
import socket
import struct
from collections.abc import Collection
from ipaddress import IPv4Interface, IPv6Interface

from ovn_metadata.host.kernel import netlink, rtnetlink

_NEW, _DELETE, _GET = 20, 21, 22
_HEADER = struct.Struct("=BBBxI")  # family, prefix length, flags, link
_IFA_ADDRESS, _IFA_LOCAL = 1, 2


def read(ifindex: int) -> set[IPv4Interface | IPv6Interface]:
    with netlink.Socket() as kernel:
        found = kernel.ask(_GET, _HEADER.pack(0, 0, 0, 0), netlink.DUMP)
    return {
        ipaddress.ip_interface((netlink.attributes(body[_HEADER.size :])[_IFA_ADDRESS], length))
        for body in found
        for _, length, _, index in [_HEADER.unpack_from(body)]
        if index == ifindex
    }


def ensure(ifindex: int, cidrs: Collection[str]) -> bool:
    """Give a link these, and no others but IPv6 link-local ones. Return whether any differed."""
    wanted, found = set(map(ipaddress.ip_interface, cidrs)), read(ifindex)
    unwanted = [each for each in found - wanted if each.version == 4 or not each.is_link_local]
    with netlink.Socket() as kernel:
        for address in unwanted:
            kernel.ask(_DELETE, _message(ifindex, address))
        for address in sorted(wanted - found, key=str):
            kernel.ask(_NEW, _message(ifindex, address), netlink.CREATE | netlink.REPLACE)
    return bool(unwanted or wanted - found)


def _message(ifindex: int, address: IPv4Interface | IPv6Interface) -> bytes:
    family, flags = (
        (socket.AF_INET, 0) if address.version == 4 else (socket.AF_INET6, rtnetlink.IFA_F_NODAD)
    )
    return _HEADER.pack(family, address.network.prefixlen, flags, ifindex) + b"".join(
        netlink.attribute(kind, address.packed) for kind in (_IFA_ADDRESS, _IFA_LOCAL)
    )
