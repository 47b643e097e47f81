"""What the namespace holds, for all NICs and for each. Runs in the helper.

Every question to the kernel is about one NIC, so its cost does not grow with their number.
"""

from __future__ import annotations

import contextlib
import ipaddress
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ovn_metadata.datapath.redirect import nft
from ovn_metadata.dhcp.lease import Lease
from ovn_metadata.host.kernel import links, netlink, netns, rtnetlink
from ovn_metadata.host.kernel.netlink import attribute
from ovn_metadata.model import METADATA_IPV6

LINK_PREFIX = "nic"

_TABLE = 100  # in which every address is local; swapped packets alone are looked up there
# A namespace inherits the host's IPv4 settings. With a valid mark, every source would look local.
_SYSCTLS = {
    "ipv4/ip_forward": 0,
    "ipv4/conf/all/src_valid_mark": 0,
    "ipv4/conf/default/src_valid_mark": 0,
    "ipv6/conf/default/disable_ipv6": 0,
    "ipv6/conf/default/addr_gen_mode": 1,
    "ipv6/conf/default/accept_ra": 0,
}

_NEW_ADDRESS, _NEW_ROUTE, _NEW_NEIGHBOUR, _NEW_RULE = 20, 24, 28, 32
_GET = 2  # added to one of those
_ROUTE = struct.Struct("=BB2xBBBBI")  # family, length, table, origin, scope, type and flags
_ADDRESS, _NEIGHBOUR = struct.Struct("=BB2xi"), struct.Struct("=B3xiH2x")
_DESTINATION, _LINK_ADDRESS, _OUTPUT, _GATEWAY, _PRIORITY, _FLAGS, _MARK = 1, 2, 4, 5, 6, 8, 10
_UNICAST, _LOCAL, _TO_TABLE = 1, 2, 1
_METADATA_IPV6 = ipaddress.IPv6Address(METADATA_IPV6).packed


class Nic(NamedTuple):
    ifindex: int  # of the guest's link
    mac: str  # the guest's
    lease: Lease | None = None

    @property
    def inner(self) -> str:
        """The name of its veth pair's end in the namespace."""
        return f"{LINK_PREFIX}{self.ifindex}"


class _Item(NamedTuple):
    """Something that the namespace must hold: how to add it, and how to find it."""

    name: str
    kind: int
    body: bytes
    query: bytes
    sign: bytes  # is in the reply that describes it
    query_flags: int = netlink.DUMP


def _route(family: int, link: int, table: int, destination: bytes = b"", *more: bytes) -> _Item:
    """With no destination, a route that makes every address local."""
    length, by_link = 8 * len(destination), attribute(_OUTPUT, link)
    if destination:
        # With no gateway, the kernel would resolve the destination that a reply has after its swap.
        scope, kind, flags = 0, _UNICAST, rtnetlink.RTNH_F_ONLINK * (family == socket.AF_INET)
        more += (attribute(_DESTINATION, destination), attribute(_GATEWAY, destination))
    else:
        scope, kind, flags = rtnetlink.RT_SCOPE_HOST, _LOCAL, 0
    header = _ROUTE.pack(family, length, table, rtnetlink.RTPROT_STATIC, scope, kind, flags)
    return _Item(
        f"route in table {table}",
        _NEW_ROUTE,
        b"".join([header, by_link, *more]),
        _ROUTE.pack(family, 0, table, 0, 0, kind, 0) + by_link,
        destination,
    )


class Namespace:
    def __init__(self, name: str, route: netlink.Socket, rules: netlink.Socket) -> None:
        self.name, self.route, self.rules = name, route, rules
        self._read_families()

    def _read_families(self) -> None:
        with netns.inside(self.name):
            self._families = [socket.AF_INET, socket.AF_INET6][: 1 + links.has_ipv6("default")]

    def ensure_common(self) -> bool:
        """Set up what all NICs use, and return whether any of it was missing."""
        with netns.inside(self.name):
            changed = links.ensure_sysctls(_SYSCTLS)
            if tables := nft.faulty_tables(self.rules):
                nft.load(tables)
        self._read_families()
        if not self.common_fault():
            return changed or bool(tables)
        self.route.ask(netlink.NEW_LINK, netlink.link_header(links.LOOPBACK, rtnetlink.IFF_UP))
        self._add(self._missing(self._common_items()))
        return True

    def common_fault(self) -> str:
        if tables := nft.faulty_tables(self.rules):
            return f"the nftables table {tables[0].name} is missing or changed"
        if missing := self._missing(self._common_items()):
            return f"a {missing[0].name} is missing"
        loopback = self.route.link(links.LOOPBACK)
        return "" if loopback and loopback.up else "lo is down"

    def build(self, nic: Nic, link: int) -> None:
        """Set up the new inner end of a NIC's veth pair.

        Its only routes lead to the NIC's own identities, so no reply can leave by another's device.
        """
        self.route.ask(netlink.NEW_LINK, netlink.link_header(link, rtnetlink.IFF_UP))
        self._add(self._items(nic, link))

    def link_fault(self, nic: Nic) -> str:
        link = self.route.link(nic.inner)
        if not link or not link.up or link.mac != nft.SERVER_MAC:
            return f"{nic.inner} is missing, down or has another MAC"
        missing = self._missing(self._items(nic, link.ifindex))
        return f"{nic.inner} lacks its {missing[0].name}" if missing else ""

    def rules_fault(self, nic: Nic) -> str:
        is_whole = nft.has_nic(self.rules, nic.inner, nic.ifindex)
        return "" if is_whole else f"the nftables chain or identities of {nic.inner} are missing"

    def _common_items(self) -> list[_Item]:
        mark = attribute(_MARK, nft.SWAPPED_MARK)
        rules = (
            _Item(
                f"rule that leads to table {_TABLE}",
                _NEW_RULE,
                _ROUTE.pack(family, 0, _TABLE, 0, 0, _TO_TABLE, 0)
                + mark
                + attribute(_PRIORITY, _TABLE),
                _ROUTE.pack(family, 0, 0, 0, 0, 0, 0),
                mark,
            )
            for family in self._families
        )
        return [_route(socket.AF_INET, links.LOOPBACK, _TABLE), *rules]

    def _items(self, nic: Nic, link: int) -> list[_Item]:
        items, mac = [], attribute(_LINK_ADDRESS, bytes.fromhex(nic.mac.replace(":", "")))
        for family, identity in zip(self._families, nft.identities(nic.ifindex), strict=False):
            address = attribute(_DESTINATION, identity.packed)
            items += [
                _route(family, link, rtnetlink.RT_TABLE_MAIN, identity.packed),
                _Item(
                    f"neighbour entry for {identity}",
                    _NEW_NEIGHBOUR,
                    _NEIGHBOUR.pack(family, link, rtnetlink.NUD_PERMANENT) + address + mac,
                    _NEIGHBOUR.pack(family, link, 0) + address,
                    mac,
                    query_flags=0,
                ),
            ]
        if socket.AF_INET6 in self._families:
            address = attribute(_DESTINATION, _METADATA_IPV6)
            flags = attribute(_FLAGS, rtnetlink.IFA_F_NODAD | rtnetlink.IFA_F_NOPREFIXROUTE)
            items += [
                _Item(
                    f"address {METADATA_IPV6}",
                    _NEW_ADDRESS,
                    _ADDRESS.pack(socket.AF_INET6, 128, link) + address + flags,
                    _ADDRESS.pack(socket.AF_INET6, 0, link),
                    address,
                ),
                # A link-local destination matches only a route on the link where it arrived.
                _route(socket.AF_INET6, link, _TABLE, b"", attribute(_PRIORITY, nic.ifindex)),
            ]
        return items

    def _missing(self, items: list[_Item]) -> list[_Item]:
        return [
            item
            for item in items
            if not any(
                item.sign in reply
                for reply in self.route.find(item.kind + _GET, item.query, item.query_flags)
            )
        ]

    def _add(self, items: list[_Item]) -> None:
        for item in items:
            self.route.ask(item.kind, item.body, netlink.CREATE | netlink.REPLACE)


@contextlib.contextmanager
def opened(name: str) -> Iterator[Namespace]:
    with netns.inside(name):
        route, rules = netlink.Socket(), netlink.Socket(netlink.NETFILTER)
    with route, rules:
        yield Namespace(name, route, rules)
