"""Links and their settings, in the namespace of the calling thread. Runs in the helper.

Each `ensure_` function changes only what differs, and returns whether anything did.
"""

from __future__ import annotations

import array
import errno
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pyroute2 import IPRoute
from pyroute2.netlink.exceptions import NetlinkError

from ovn_metadata.host import netns

_IFF_UP = 1
_IFA_F_NODAD = 2
_SIOCETHTOOL, _ETHTOOL_GTXCSUM, _ETHTOOL_STXCSUM = 0x8946, 0x16, 0x17


class Link(NamedTuple):
    ifindex: int
    name: str
    mac: str
    mtu: int
    up: bool
    alias: str
    veth_peer: int | None  # the other end's ifindex, if this is a veth
    peer_nsid: int | None  # that end's namespace, if it is another


def _link(message: Any) -> Link:
    is_veth = message.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND") == "veth"
    attribute = message.get_attr
    return Link(
        message["index"],
        attribute("IFLA_IFNAME"),
        attribute("IFLA_ADDRESS") or "",
        attribute("IFLA_MTU"),
        bool(message["flags"] & _IFF_UP),
        attribute("IFLA_IFALIAS") or "",
        attribute("IFLA_LINK") if is_veth else None,
        attribute("IFLA_LINK_NETNSID"),
    )


def get(route: Any, which: str | int) -> Link | None:
    """Return a link by name or index."""
    try:
        [message] = route.link("get", **{"ifname" if isinstance(which, str) else "index": which})
    except NetlinkError as error:
        if error.code == errno.ENODEV:
            return None
        raise
    return _link(message)


def every(route: Any) -> list[Link]:
    return [_link(message) for message in route.get_links()]


def delete(route: Any, link: Link) -> None:
    try:
        route.link("del", index=link.ifindex)
    except NetlinkError as error:
        if error.code != errno.ENODEV:
            raise


def add_veth(route: Any, name: str, peer: str, namespace: str, **peer_settings: Any) -> None:
    """Create a veth pair whose `peer` end is born in one of our namespaces."""
    with open(netns.path(namespace)) as target:
        route.link(
            "add",
            ifname=name,
            kind="veth",
            peer={"ifname": peer, "net_ns_fd": target.fileno(), **peer_settings},
        )


def nsid(route: Any, namespace: str) -> int | None:
    """Return the number by which this thread's namespace knows another, if it has one."""
    with open(netns.path(namespace)) as target:
        number: int = route.get_netnsid(fd=target.fileno())["nsid"]
    return number if number < 2**31 else None


def veths_into(route: Any, namespace: str) -> list[tuple[Link, Link]]:
    """Return the outer and inner end of each veth pair that leads from here into `namespace`."""
    with netns.inside(namespace), IPRoute() as inner_route:
        inner_ends = [link for link in every(inner_route) if link.veth_peer]
    number = nsid(route, namespace) if inner_ends else None
    pairs = [(get(route, inner.veth_peer or 0), inner) for inner in inner_ends]
    return [
        (outer, inner)
        for outer, inner in pairs
        if outer
        and number is not None
        and (outer.veth_peer, outer.peer_nsid) == (inner.ifindex, number)
    ]


def ensure_settings(route: Any, link: Link, **wanted: Any) -> bool:
    """Set any of `mac`, `mtu`, `alias` and `up`."""
    differing = {name: value for name, value in wanted.items() if getattr(link, name) != value}
    if not differing:
        return False
    if "up" in differing:
        differing["state"] = "up" if differing.pop("up") else "down"
    spelling = {"mac": "address", "alias": "ifalias"}
    route.link(
        "set",
        index=link.ifindex,
        **{spelling.get(name, name): value for name, value in differing.items()},
    )
    return True


def ensure_sysctls(values: Mapping[str, int]) -> bool:
    """Set files below /proc/sys/net. Those of IPv6 are missing if a link or host has none."""
    changed = False
    for name, value in values.items():
        try:
            with open(f"/proc/sys/net/{name}", "r+b", buffering=0) as file:
                if int(file.read(32)) != value:
                    file.seek(0)
                    file.write(b"%d" % value)
                    changed = True
        except FileNotFoundError:
            if not name.startswith("ipv6/"):
                raise
    return changed


def has_ipv6(name: str) -> bool:
    """A link has none below an MTU of 1280, nor on a host that has turned it off."""
    try:
        with open(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6", "rb") as file:
            return not int(file.read())
    except FileNotFoundError:
        return False


def ensure_own_checksums(name: str) -> bool:
    """Turn transmit checksum offload off: OVS's userspace datapath would not complete them."""

    def ethtool(command: int) -> int:
        value = array.array("I", [command, 0])
        fcntl.ioctl(
            handle, _SIOCETHTOOL, struct.pack("16sP16x", name.encode(), value.buffer_info()[0])
        )
        return value[1]

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        offloaded = ethtool(_ETHTOOL_GTXCSUM)
        if offloaded:
            ethtool(_ETHTOOL_STXCSUM)
    return bool(offloaded)


def ensure_addresses(route: Any, link: Link, cidrs: Collection[str]) -> bool:
    """Give a link these addresses, and no others but IPv6 link-local ones."""
    wanted = {ipaddress.ip_interface(cidr) for cidr in cidrs}
    found = {
        ipaddress.ip_interface((message.get_attr("IFA_ADDRESS"), message["prefixlen"]))
        for message in route.get_addr()
        if message["index"] == link.ifindex
    }
    unwanted = [
        address for address in found - wanted if address.version == 4 or not address.is_link_local
    ]
    for address in unwanted:
        route.addr(
            "del", index=link.ifindex, address=str(address.ip), prefixlen=address.network.prefixlen
        )
    for address in sorted(wanted - found, key=str):
        route.addr(
            "replace",
            index=link.ifindex,
            address=str(address.ip),
            prefixlen=address.network.prefixlen,
            **({"flags": _IFA_F_NODAD} if address.version == 6 else {}),
        )
    return bool(unwanted or wanted - found)


def ensure_loopback_up(route: Any) -> bool:
    loopback = get(route, 1)
    return bool(loopback and ensure_settings(route, loopback, up=True))
