"""What the macvtap namespace holds. Runs in the helper, in a thread that is inside it."""

from __future__ import annotations

import socket
from typing import Any, NamedTuple

from ovn_metadata.datapath.redirect import nft
from ovn_metadata.host import links, static_neighbours
from ovn_metadata.host.rtnetlink import (
    IFA_F_NODAD,
    IFA_F_NOPREFIXROUTE,
    RT_SCOPE_HOST,
    RT_TABLE_MAIN,
    RTNH_F_ONLINK,
)
from ovn_metadata.model import METADATA_IPV6

NAME = "ovn-metadata-macvtap"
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


class Nic(NamedTuple):
    ifindex: int  # of the macvtap link
    mac: str

    @property
    def inner(self) -> str:
        """The name of its veth pair's end in the namespace."""
        return f"{LINK_PREFIX}{self.ifindex}"

    @property
    def table(self) -> nft.Table:
        return nft.requests(self.inner, self.ifindex, self.mac)


def _families() -> list[int]:
    return [socket.AF_INET, *([socket.AF_INET6] if links.has_ipv6("default") else [])]


def _lacking_rules(route: Any) -> list[int]:
    return [
        family
        for family in _families()
        if not any(
            (rule.get("fwmark"), rule["table"]) == (nft.SWAPPED_MARK, _TABLE)
            for rule in route.get_rules(family=family)
        )
    ]


def ensure_common(route: Any) -> bool:
    """Set up what all NICs use, and return whether any of it was missing."""
    changed = links.ensure_sysctls(_SYSCTLS) | links.ensure_loopback_up(route)
    route.route("replace", dst="0.0.0.0/0", oif=1, table=_TABLE, type="local", scope=RT_SCOPE_HOST)
    for family in _lacking_rules(route):
        route.rule("add", family=family, fwmark=nft.SWAPPED_MARK, table=_TABLE, priority=_TABLE)
        changed = True
    if nft.labels(nft.REPLIES.name).get(nft.REPLIES.name) != nft.REPLIES.labels:
        nft.load(nft.REPLIES)
        changed = True
    return changed


def build(route: Any, nic: Nic, link: links.Link) -> None:
    """Set up the new inner end of a NIC's veth pair.

    Its only routes lead to the NIC's own identities, so no reply can leave by another's device.
    """
    nft.load(nic.table)
    links.ensure_settings(route, link, up=True)
    ipv4, ipv6 = nft.identities(nic.ifindex)
    # With no gateway, the kernel would resolve the destination that the reply has after its swap.
    route.route("replace", dst=f"{ipv4}/32", gateway=ipv4, oif=link.ifindex, flags=RTNH_F_ONLINK)
    static_neighbours.change_neighbours(route, link.ifindex, {ipv4: nic.mac}, [])
    if socket.AF_INET6 in _families():
        route.addr(
            "replace",
            index=link.ifindex,
            address=METADATA_IPV6,
            prefixlen=128,
            flags=IFA_F_NODAD | IFA_F_NOPREFIXROUTE,
        )
        route.route("replace", dst=f"{ipv6}/128", gateway=ipv6, oif=link.ifindex)
        # A link-local destination matches only a route on the link where it arrived.
        route.route(
            "replace",
            family=socket.AF_INET6,
            dst="::/0",
            oif=link.ifindex,
            table=_TABLE,
            type="local",
            priority=nic.ifindex,
        )
        static_neighbours.change_neighbours(route, link.ifindex, {ipv6: nic.mac}, [])


class Contents:
    """One look at the whole namespace, against which any number of NICs can be checked."""

    def __init__(self, route: Any) -> None:
        self.links = {link.name: link for link in links.every(route)}
        self._tables = nft.labels()
        self._lacks_rules = bool(_lacking_rules(route))
        self._has_ipv6 = socket.AF_INET6 in _families()
        self._addresses = {(each["index"], each.get("address")) for each in route.get_addr()}
        self._neighbours = {
            (each["ifindex"], each.get("dst"), each.get("lladdr"))
            for each in route.get_neighbours()
        }
        self._routes = {
            (each.get("oif"), each["table"], each.get("dst") or each["family"])
            for each in route.route("dump")
        }

    def common_fault(self) -> str:
        if self._tables.get(nft.REPLIES.name) != nft.REPLIES.labels:
            return f"the nftables table {nft.REPLIES.name} is missing or changed"
        if self._lacks_rules or (1, _TABLE, socket.AF_INET) not in self._routes:
            return f"routing table {_TABLE} or a rule that leads to it is missing"
        return "" if self.links["lo"].up else "lo is down"

    def fault(self, nic: Nic) -> str:
        link = self.links.get(nic.inner)
        if not link or not link.up or link.mac != nft.SERVER_MAC:
            return f"{nic.inner} is missing, down or has another MAC"
        if self._tables.get(nic.table.name) != nic.table.labels:
            return f"the nftables table {nic.table.name} is missing or changed"
        for identity in nft.identities(nic.ifindex)[: 1 + self._has_ipv6]:
            if (link.ifindex, RT_TABLE_MAIN, identity) not in self._routes or (
                link.ifindex,
                identity,
                nic.mac,
            ) not in self._neighbours:
                return f"{nic.inner} lacks its route or neighbour entry for {identity}"
        if self._has_ipv6 and (
            (link.ifindex, METADATA_IPV6) not in self._addresses
            or (link.ifindex, _TABLE, socket.AF_INET6) not in self._routes
        ):
            return f"{nic.inner} lacks {METADATA_IPV6} or its local route"
        return ""
