"""Links and their settings, in the namespace of the calling thread. Anyone may read them.

Each `ensure_` function changes only what differs, and returns whether anything did.
"""

from __future__ import annotations

import array
import errno
import fcntl
import ipaddress
import socket
import struct
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from ovn_metadata.host import netns, rtnetlink

# The alias of a macvtap link that we made, followed by its instance's id. 1 is the version.
NIC_MARK = "ovn-metadata:1:instance:"

LOOPBACK = 1  # its index in every namespace
_SEQUENCE = 1  # below those that pyroute2 gives its own requests
_SIOCETHTOOL, _ETHTOOL_GTXCSUM, _ETHTOOL_STXCSUM = 0x8946, 0x16, 0x17


class Link(NamedTuple):
    ifindex: int
    name: str
    kind: str
    mac: str
    mtu: int
    up: bool
    has_carrier: bool
    alias: str
    group: int
    master: int
    lower: int  # or a veth's peer; 0 if there is none
    peer_nsid: int | None  # the namespace in which `lower` is an index, if it is another
    mode: str  # of a macvtap or a macvlan

    @property
    def veth_peer(self) -> int:
        return self.lower if self.kind == "veth" else 0

    @property
    def lower_is_elsewhere(self) -> bool:
        return self.peer_nsid is not None

    @property
    def instance(self) -> str:
        """The instance that `ovn-metadata macvtap` made this link for, if it did."""
        is_marked = self.kind == "macvtap" and self.alias.startswith(NIC_MARK)
        return self.alias.removeprefix(NIC_MARK) if is_marked else ""

    def is_on(self, other: Link) -> bool:
        return self.lower == other.ifindex != self.ifindex and not self.lower_is_elsewhere


def _link(message: Any) -> Link:
    attribute = message.get_attr
    kind = message.get_nested("IFLA_LINKINFO", "IFLA_INFO_KIND") or ""
    mode = ""
    if kind in ("macvtap", "macvlan"):
        details = message.get_nested("IFLA_LINKINFO", "IFLA_INFO_DATA")
        mode = details.get_attr("IFLA_MACVTAP_MODE") or details.get_attr("IFLA_MACVLAN_MODE")
    return Link(
        ifindex=message["index"],
        name=str(attribute("IFLA_IFNAME")),
        kind=kind,
        mac=attribute("IFLA_ADDRESS") or "",
        mtu=attribute("IFLA_MTU"),
        up=bool(message["flags"] & rtnetlink.IFF_UP),
        has_carrier=bool(message["flags"] & rtnetlink.IFF_LOWER_UP),
        alias=str(attribute("IFLA_IFALIAS") or ""),
        group=attribute("IFLA_GROUP") or 0,
        master=attribute("IFLA_MASTER") or 0,
        lower=attribute("IFLA_LINK") or 0,
        peer_nsid=attribute("IFLA_LINK_NETNSID"),
        mode=str(mode),
    )


def get(route: Any, which: str | int) -> Link | None:
    """Return a link by name or index."""
    with rtnetlink.tolerating(errno.ENODEV):
        [message] = route.link("get", **{"ifname" if isinstance(which, str) else "index": which})
        return _link(message)
    return None


def every(route: Any) -> list[Link]:
    return [_link(message) for message in route.get_links()]


def of_kind(route: Any, kind: str) -> list[Link]:
    """Have the kernel pick the links of one kind, since decoding the others is what costs."""
    from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST
    from pyroute2.netlink.rtnl import RTM_GETLINK
    from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

    request = ifinfmsg()
    request["attrs"] = [["IFLA_LINKINFO", {"attrs": [["IFLA_INFO_KIND", kind]]}]]
    route.put(request, RTM_GETLINK, NLM_F_REQUEST | NLM_F_DUMP, msg_seq=_SEQUENCE)
    # It does not filter by a kind whose module is not loaded.
    return [link for link in map(_link, route.get(msg_seq=_SEQUENCE)) if link.kind == kind]


def delete(route: Any, link: Link) -> None:
    with rtnetlink.tolerating(errno.ENODEV):
        route.link("del", index=link.ifindex)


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
    with netns.inside(namespace), rtnetlink.connect() as inner_route:
        inner_ends = [link for link in every(inner_route) if link.veth_peer]
    number = nsid(route, namespace) if inner_ends else None
    pairs = [(get(route, inner.veth_peer), inner) for inner in inner_ends]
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
    add_addresses(route, link.ifindex, map(str, wanted - found))
    return bool(unwanted or wanted - found)


def add_addresses(route: Any, ifindex: int, cidrs: Iterable[str]) -> None:
    for address in map(ipaddress.ip_interface, sorted(cidrs)):
        route.addr(
            "replace",
            index=ifindex,
            address=str(address.ip),
            prefixlen=address.network.prefixlen,
            **({"flags": rtnetlink.IFA_F_NODAD} if address.version == 6 else {}),
        )


def ensure_loopback_up(route: Any) -> bool:
    loopback = get(route, LOOPBACK)
    return bool(loopback and ensure_settings(route, loopback, up=True))
