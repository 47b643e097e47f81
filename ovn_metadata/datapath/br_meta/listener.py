"""The namespace behind br-meta, in which the one haproxy listens. Runs in the helper.

Whatever arrives there is local, because its destination is the guest's own address. All replies
take one fixed next hop, so nothing has to be resolved, and nothing there changes with the ports.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from socket import AF_INET, AF_INET6
from typing import Any

from ovn_metadata.datapath.br_meta.addresses import IPV6_PREFIX, MetaRange
from ovn_metadata.errors import HostError
from ovn_metadata.host import helper, namespaces
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import links, netlink, netns
from ovn_metadata.host.kernel.netlink import RT_TABLE_MAIN, Route
from ovn_metadata.model import METADATA_IPV6

NAMESPACE = "ovn-metadata-flow"
OUTER, INNER = "tap-meta", "meta0"

_MTU = 1280  # the least that IPv6 allows: replies fit any network, whatever its guests believe
_TABLE = 100  # in which every address is local
# A namespace inherits the host's IPv4 settings.
_SYSCTLS = {
    "ipv4/ip_forward": 0,
    "ipv4/tcp_retries2": 5,  # about 13 s: a reply to a guest that has left is soon given up
    "ipv4/conf/all/rp_filter": 0,
    f"ipv4/conf/{INNER}/rp_filter": 0,
    f"ipv6/conf/{INNER}/accept_ra": 0,
    f"ipv6/conf/{INNER}/accept_dad": 0,
}


@privileged
def build_listener(dry_run: bool = False) -> dict[str, Any]:
    """Make the namespace match. Return the `ifindex` of its link's outer end, and the `changes`.

    A dry run returns the first `fault` instead, if there is any.
    """
    meta = MetaRange(helper.settings().config.flow)
    pairs = namespaces.pairs_into(NAMESPACE)
    pair = next((ends for ends in pairs if (ends[0].name, ends[1].name) == (OUTER, INNER)), None)
    if dry_run:
        if not (pair and pair[0].up):
            return {"fault": f"{NAMESPACE} is missing, or its veth {OUTER} is missing or down"}
        with netns.inside(NAMESPACE), netlink.Socket() as kernel:
            return {"fault": _fault(kernel, pair[1], meta)}
    changed = {"namespace": netns.ensure(NAMESPACE), OUTER: not pair}
    if not (pair := pair or namespaces.add_pair(NAMESPACE, OUTER, INNER, meta.listener_mac)):
        raise HostError(f"a link named {OUTER} exists, and is not ours; remove it")
    outer, inner = pair
    changed["outer link"] = links.ensure_sysctls({f"ipv6/conf/{OUTER}/disable_ipv6": 1})
    changed["outer link"] |= (outer.alias, outer.up) != (NAMESPACE, True)
    with netlink.Socket() as kernel:
        kernel.set_link(outer.ifindex, alias=NAMESPACE, arp=False, up=True)
    with netns.inside(NAMESPACE), netlink.Socket() as kernel:
        changed["listener's addresses and routes"] = _configure(kernel, inner, meta)
    return {"ifindex": outer.ifindex, "changes": [what for what in changed if changed[what]]}


def abort_connections(keys: Iterable[int]) -> None:
    """Abort the connections of ports that have lost these keys."""
    meta = MetaRange(helper.settings().config.flow)
    if netns.identity(NAMESPACE):
        with netns.inside(NAMESPACE):
            netlink.abort_connections([ip for key in keys for ip in meta.ips(key)])


def _routes(link: int, meta: MetaRange) -> Iterator[tuple[Route, Route]]:
    """Yield, for each IP version, the route to the Meta IPs and the one that makes all local."""
    to_ports = Route(AF_INET, RT_TABLE_MAIN, link, meta.next_hop_ipv4, cidr=str(meta.network))
    yield to_ports, Route(AF_INET, _TABLE, links.LOOPBACK)
    if links.has_ipv6(INNER):  # a link-local destination needs a route on the link where it arrived
        to_ports = Route(
            AF_INET6, RT_TABLE_MAIN, link, meta.next_hop_ipv6, cidr=f"{IPV6_PREFIX}/64"
        )
        yield to_ports, Route(AF_INET6, _TABLE, link)


def _configure(kernel: netlink.Socket, link: links.Link, meta: MetaRange) -> bool:
    changed = links.ensure_sysctls(_SYSCTLS) | links.ensure_own_checksums(INNER)
    if not _fault(kernel, link, meta):
        return changed
    kernel.set_link(links.LOOPBACK, up=True)
    kernel.set_link(link.ifindex, mac=meta.listener_mac, mtu=_MTU, up=True)
    if links.has_ipv6(INNER):
        kernel.ensure_addresses(link.ifindex, [f"{METADATA_IPV6}/64"])
    for to_ports, local in _routes(link.ifindex, meta):
        kernel.put_neighbour(link.ifindex, to_ports.ip, meta.next_hop_mac)
        kernel.ensure_route(local)
        kernel.ensure_route(to_ports)
        kernel.ensure_rule(local.family, INNER, _TABLE)
    return True


def _fault(kernel: netlink.Socket, link: links.Link, meta: MetaRange) -> str:
    if not (link.up and (loopback := kernel.link(links.LOOPBACK)) and loopback.up):
        return f"{INNER} or lo is down"
    if (link.mac, link.mtu) != (meta.listener_mac, _MTU):
        return f"{INNER} has another MAC or MTU"
    addresses = [str(each.ip) for each in kernel.addresses(link.ifindex)]
    if links.has_ipv6(INNER) and METADATA_IPV6 not in addresses:
        return f"{INNER} lacks {METADATA_IPV6}"
    for to_ports, local in _routes(link.ifindex, meta):
        next_hop_mac = kernel.neighbours(link.ifindex).get(to_ports.ip)
        if kernel.ensure_route(to_ports, dry_run=True) or next_hop_mac != meta.next_hop_mac:
            return f"the route to {to_ports.cidr}, or its next hop, is missing"
        lacks_rule = kernel.ensure_rule(local.family, INNER, _TABLE, dry_run=True)
        if lacks_rule or kernel.ensure_route(local, dry_run=True):
            return f"routing table {_TABLE}, or a rule that leads to it, is missing"
    return ""
