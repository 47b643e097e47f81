"""What the namespace holds, for all NICs and for each. Runs in the helper.

Every question to the kernel is about one NIC, so its cost does not grow with their number.
"""

from __future__ import annotations

import collections
import contextlib
import ipaddress
import socket
from collections.abc import Iterator
from typing import NamedTuple

from ovn_metadata.datapath.redirect import nft
from ovn_metadata.dhcp.lease import Lease
from ovn_metadata.host.kernel import links, netlink, netns
from ovn_metadata.host.kernel.netlink import RT_TABLE_MAIN, Route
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

_own_transactions = collections.Counter[str]()  # in nftables, by namespace


class Nic(NamedTuple):
    """What the helper is told of a guest's link."""

    ifindex: int  # of the guest's link
    mac: str  # the guest's
    lease: Lease | None = None

    @property
    def inner(self) -> str:
        """The name of its veth pair's end in the namespace."""
        return f"{LINK_PREFIX}{self.ifindex}"


class Namespace(contextlib.ExitStack):
    """A datapath's namespace, with sockets in it. A `_fault` method returns "" if all is well."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name
        with netns.inside(name):
            self.route = self.enter_context(netlink.Socket())
            self.rules = self.enter_context(netlink.Nftables())
            self._has_ipv6 = links.has_ipv6("default")

    def ensure_common(self) -> bool:
        """Set up what all NICs use, and return whether any of it was missing."""
        with netns.inside(self.name):
            changed = links.ensure_sysctls(_SYSCTLS)
            self._has_ipv6 = links.has_ipv6("default")
            if fault := self.common_fault():
                nft.load()
                self.route.set_link(links.LOOPBACK, up=True)
                self._ensure_local_routes(dry_run=False)
        return changed or bool(fault)

    def common_fault(self) -> str:
        if table := nft.faulty_table(self.rules):
            return f"the nftables table {table} is missing or changed"
        if self._ensure_local_routes(dry_run=True):
            return f"the route in table {_TABLE}, or a rule that leads there, is missing"
        loopback = self.route.link(links.LOOPBACK)
        return "" if loopback and loopback.up else "lo is down"

    def _ensure_local_routes(self, *, dry_run: bool) -> bool:
        local = Route(socket.AF_INET, _TABLE, links.LOOPBACK)
        missing = self.route.ensure_route(local, dry_run=dry_run)
        for family in [socket.AF_INET, socket.AF_INET6][: 1 + self._has_ipv6]:
            missing |= self.route.ensure_rule(family, nft.SWAPPED_MARK, _TABLE, dry_run=dry_run)
        return missing

    def build(self, nic: Nic, link: int) -> None:
        """Set up the new inner end of a NIC's veth pair."""
        self.route.set_link(link, up=True)
        if self._has_ipv6:
            self.route.ensure_addresses(link, [METADATA_IPV6])
        for route in self._routes(nic, link):
            self.route.ensure_route(route)
            if route.ip:
                self.route.put_neighbour(link, route.ip, nic.mac)

    def nic_fault(self, nic: Nic) -> str:
        link = self.route.link(nic.inner)
        if not link or not link.up or link.mac != nft.SERVER_MAC:
            return f"{nic.inner} is missing, down or has another MAC"
        if not self.rules.has_link(nft.REQUESTS, nic.inner, nft.map_values(nic.ifindex)):
            return f"the nftables chain or identities of {nic.inner} are missing"
        for route in self._routes(nic, link.ifindex):
            if self.route.ensure_route(route, dry_run=True):
                return f"{nic.inner} lacks its route in table {route.table}"
            if route.ip and self.route.neighbour(link.ifindex, route.ip) != nic.mac:
                return f"{nic.inner} lacks its neighbour entry for {route.ip}"
        has_address = ipaddress.ip_interface(METADATA_IPV6) in self.route.addresses(link.ifindex)
        is_sound = has_address or not self._has_ipv6
        return "" if is_sound else f"{nic.inner} lacks its address {METADATA_IPV6}"

    def _routes(self, nic: Nic, link: int) -> Iterator[Route]:
        """Yield a NIC's routes. They lead only to its identities, so no reply takes another's link.

        With no gateway, the kernel would resolve the destination that a reply has after its swap.
        """
        ipv4, ipv6 = nft.identities(nic.ifindex)
        yield Route(socket.AF_INET, RT_TABLE_MAIN, link, ipv4)
        if self._has_ipv6:
            yield Route(socket.AF_INET6, RT_TABLE_MAIN, link, ipv6)
            # A link-local destination needs a route on its own link.
            yield Route(socket.AF_INET6, _TABLE, link, metric=nic.ifindex)

    def set_rules(self, nic: Nic, *, is_wanted: bool = True) -> None:
        """Give the frames of a NIC's link its identities, or remove what does that."""
        values, goto = nft.map_values(nic.ifindex), nft.CHAIN if is_wanted else None
        _own_transactions[self.name] += self.rules.set_link_chain(
            nft.REQUESTS, nic.inner, values, goto
        )

    def foreign_changes(self) -> int:
        """Return a number that changes when another program edits the rules."""
        return self.rules.generation() - _own_transactions[self.name]

    def delete_links(self, nics: list[Nic]) -> None:
        """Delete NICs' veth pairs. An index can be used again, so their connections end too."""
        if found := {nic: link.ifindex for nic in nics if (link := self.route.link(nic.inner))}:
            with netns.inside(self.name):
                netlink.abort_connections([ip for n in found for ip in nft.identities(n.ifindex)])
            self.route.delete_links(found.values())
