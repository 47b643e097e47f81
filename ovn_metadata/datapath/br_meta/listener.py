"""The namespace behind br-meta, in which the one haproxy listens. Runs in the helper.

Whatever arrives there is local, because its destination is the guest's own address. All replies
take one fixed next hop, so nothing has to be resolved, and nothing there changes with the ports.
"""

from __future__ import annotations

import socket
from collections.abc import Iterable
from typing import Any

from ovn_metadata.datapath.br_meta.addresses import IPV6_PREFIX, MetaRange
from ovn_metadata.errors import HostError
from ovn_metadata.host import helper, namespaces
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import links, netlink, netns, rtnetlink
from ovn_metadata.host.kernel.rtnetlink import RT_SCOPE_HOST, RT_TABLE_MAIN, RTNH_F_ONLINK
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
    with rtnetlink.connect() as route:
        outer = _outer()
        if dry_run and not (outer and outer.up):
            return {"fault": f"{NAMESPACE} is missing, or its veth {OUTER} is missing or down"}
        changed = {"namespace": netns.ensure(NAMESPACE), OUTER: not outer}
        outer = outer or _add_veth(route, meta)
        if not dry_run:
            changed["outer link"] = links.ensure_sysctls({f"ipv6/conf/{OUTER}/disable_ipv6": 1})
            changed["outer link"] |= (outer.alias, outer.up) != (NAMESPACE, True)
            route.link("set", index=outer.ifindex, ifalias=NAMESPACE, arp=False)
            route.link("set", index=outer.ifindex, state="up")
    with netns.inside(NAMESPACE), rtnetlink.connect() as route:
        if dry_run:
            return {"fault": _fault(route, meta)}
        changed["listener's addresses and routes"] = _configure(route, meta)
    return {"ifindex": outer.ifindex, "changes": [what for what in changed if changed[what]]}


def abort_connections(keys: Iterable[int]) -> None:
    """Abort the connections of ports that have lost these keys."""
    meta = MetaRange(helper.settings().config.flow)
    if netns.identity(NAMESPACE):
        with netns.inside(NAMESPACE):
            netlink.abort_connections([ip for key in keys for ip in meta.ips(key)])


def _link(which: int | str) -> links.Link | None:
    with netlink.Socket() as kernel:
        return kernel.link(which)


def _outer() -> links.Link | None:
    pairs = namespaces.pairs_into(NAMESPACE)
    return next((end for end, inner in pairs if (end.name, inner.name) == (OUTER, INNER)), None)


def _add_veth(route: Any, meta: MetaRange) -> links.Link:
    if holder := _link(OUTER):
        if holder.alias != NAMESPACE:
            raise HostError(f"a link named {OUTER} exists, and is not ours; remove it")
        route.link("del", index=holder.ifindex)  # it leads to a namespace that has lost its name
    with open(netns.path(NAMESPACE)) as home:
        peer = {"ifname": INNER, "net_ns_fd": home.fileno(), "address": meta.listener_mac}
        route.link("add", ifname=OUTER, kind="veth", peer=peer)
    if not (outer := _outer()):
        raise HostError(f"the veth {OUTER} has vanished")
    return outer


def _next_hops(meta: MetaRange) -> list[tuple[int, str, str]]:
    """Return the family, the range of Meta IPs and its next hop, for each IP version."""
    ipv6 = [(socket.AF_INET6, f"{IPV6_PREFIX}/64", meta.next_hop_ipv6)] * links.has_ipv6(INNER)
    return [(socket.AF_INET, str(meta.network), meta.next_hop_ipv4), *ipv6]


def _has_rule(route: Any, family: int) -> bool:
    rules = route.get_rules(family=family)
    return (INNER, _TABLE) in [(rule.get_attr("FRA_IIFNAME"), rule["table"]) for rule in rules]


def _configure(route: Any, meta: MetaRange) -> bool:
    changed = links.ensure_sysctls(_SYSCTLS) | links.ensure_own_checksums(INNER)
    if not _fault(route, meta) or not (link := _link(INNER)):
        return changed
    index = link.ifindex
    route.link("set", index=links.LOOPBACK, state="up")
    route.link("set", index=index, address=meta.listener_mac, mtu=_MTU, state="up")
    for family, cidr, next_hop in _next_hops(meta):
        neighbour = {"lladdr": meta.next_hop_mac, "state": rtnetlink.NUD_PERMANENT}
        route.neigh("replace", family=family, ifindex=index, dst=next_hop, **neighbour)
        local = {"family": family, "table": _TABLE, "type": "local"}
        if family == socket.AF_INET:
            route.route("replace", dst="0.0.0.0/0", oif=1, scope=RT_SCOPE_HOST, **local)
            route.route("replace", dst=cidr, gateway=next_hop, oif=index, flags=RTNH_F_ONLINK)
        else:  # a link-local destination matches only a route on the link where it arrived
            no_dad = rtnetlink.IFA_F_NODAD
            route.addr("replace", index=index, address=METADATA_IPV6, prefixlen=64, flags=no_dad)
            route.route("replace", dst="::/0", oif=index, **local)
            route.route("replace", dst=cidr, gateway=next_hop, oif=index)
        if not _has_rule(route, family):
            route.rule("add", family=family, iifname=INNER, table=_TABLE, priority=_TABLE)
    return True


def _fault(route: Any, meta: MetaRange) -> str:
    link, loopback = _link(INNER), _link(links.LOOPBACK)
    if not link or not loopback or not (link.up and loopback.up):
        return f"{INNER} or lo is down"
    if (link.mac, link.mtu) != (meta.listener_mac, _MTU):
        return f"{INNER} has another MAC or MTU"
    addresses = [each.get_attr("IFA_ADDRESS") for each in route.get_addr(index=link.ifindex)]
    if links.has_ipv6(INNER) and METADATA_IPV6 not in addresses:
        return f"{INNER} lacks {METADATA_IPV6}"
    routes = {(r["table"], r.get_attr("RTA_GATEWAY") or r["family"]) for r in route.route("dump")}
    neighbours = {
        each.get_attr("NDA_DST"): each.get_attr("NDA_LLADDR")
        for each in route.neigh("dump")
        if each["state"] & rtnetlink.NUD_PERMANENT
    }
    for family, cidr, next_hop in _next_hops(meta):
        if (RT_TABLE_MAIN, next_hop) not in routes or neighbours.get(next_hop) != meta.next_hop_mac:
            return f"the route to {cidr}, or its next hop, is missing"
        if (_TABLE, family) not in routes or not _has_rule(route, family):
            return f"routing table {_TABLE}, or a rule that leads to it, is missing"
    return ""
