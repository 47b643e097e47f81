"""The entry points for the namespace behind br-meta, in which the one haproxy listens.

Whatever arrives there is local, because its destination is the guest's own address. All replies
take one fixed next hop, so nothing has to be resolved, and nothing there changes with the ports.
"""

from __future__ import annotations

import socket
from collections.abc import Sequence
from typing import Any

from ovn_metadata.datapath.br_meta.addresses import IPV6_PREFIX, MetaRange
from ovn_metadata.errors import HostError
from ovn_metadata.host import helper
from ovn_metadata.host.checks import number
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import (
    addresses,
    drift,
    links,
    netns,
    rtnetlink,
    static_neighbours,
    veths,
)
from ovn_metadata.host.kernel.rtnetlink import RT_SCOPE_HOST, RT_TABLE_MAIN, RTNH_F_ONLINK
from ovn_metadata.model import METADATA_IPV6
from ovn_metadata.system import programs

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


def _meta() -> MetaRange:
    return MetaRange(helper.settings().config.flow)


def _outer() -> links.Link | None:
    pairs = veths.into(NAMESPACE)
    return next(
        (outer for outer, inner in pairs if (outer.name, inner.name) == (OUTER, INNER)), None
    )


@privileged
def build_listener() -> dict[str, Any]:
    """Make the namespace match. Return the `ifindex` of its link's outer end, and the `changes`."""
    meta = _meta()
    changed = {"namespace": netns.ensure(NAMESPACE)}
    with rtnetlink.connect() as route:
        changed[OUTER] = not (outer := _outer())
        if not outer:
            _delete_link(route)
            if links.get(route, OUTER):
                raise HostError(f"a link named {OUTER} exists, and is not ours; remove it")
            veths.add(OUTER, INNER, NAMESPACE, address=meta.listener_mac)
        if not (outer := outer or _outer()):
            raise HostError(f"the veth {OUTER} has vanished")
        changed["outer link"] = links.ensure_sysctls(
            {f"ipv6/conf/{OUTER}/disable_ipv6": 1}
        ) | veths.ensure_settings(outer, alias=NAMESPACE, up=True)
        route.link("set", index=outer.ifindex, arp=False)
    with netns.inside(NAMESPACE), rtnetlink.connect() as route:
        changed["listener's addresses and routes"] = _configure(route, meta)
    drift.follow(NAMESPACE, outer.peer_nsid)
    return {"ifindex": outer.ifindex, "changes": [what for what in changed if changed[what]]}


def _next_hops(meta: MetaRange) -> dict[str, str]:
    """Return the next hop of each range of Meta IPs."""
    ipv6 = {f"{IPV6_PREFIX}/64": meta.next_hop_ipv6} if links.has_ipv6(INNER) else {}
    return {str(meta.network): meta.next_hop_ipv4, **ipv6}


def _family(address: str) -> int:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _has_rule(route: Any, family: int) -> bool:
    return any(
        (rule.get_attr("FRA_IIFNAME"), rule["table"]) == (INNER, _TABLE)
        for rule in route.get_rules(family=family)
    )


def _configure(route: Any, meta: MetaRange) -> bool:
    changed = links.ensure_sysctls(_SYSCTLS) | links.ensure_own_checksums(INNER)
    if not _fault(route, meta) or not (link := links.get(route, INNER)):
        return changed
    veths.ensure_loopback_up()
    veths.ensure_settings(link, mac=meta.listener_mac, mtu=_MTU, up=True)
    addresses.ensure(link.ifindex, [f"{METADATA_IPV6}/64"] if links.has_ipv6(INNER) else [])
    for cidr, next_hop in _next_hops(meta).items():
        family = _family(cidr)
        static_neighbours.change_neighbours(link.ifindex, {next_hop: meta.next_hop_mac}, [])
        local = {"family": family, "table": _TABLE, "type": "local"}
        if family == socket.AF_INET:
            route.route("replace", dst="0.0.0.0/0", oif=1, scope=RT_SCOPE_HOST, **local)
            route.route(
                "replace", dst=cidr, gateway=next_hop, oif=link.ifindex, flags=RTNH_F_ONLINK
            )
        else:  # a link-local destination matches only a route on the link where it arrived
            route.route("replace", dst="::/0", oif=link.ifindex, **local)
            route.route("replace", dst=cidr, gateway=next_hop, oif=link.ifindex)
        if not _has_rule(route, family):
            route.rule("add", family=family, iifname=INNER, table=_TABLE, priority=_TABLE)
    return True


def _fault(route: Any, meta: MetaRange) -> str:
    link, loopback = links.get(route, INNER), links.get(route, 1)
    if not link or not loopback or not (link.up and loopback.up):
        return f"{INNER} or lo is down"
    if (link.mac, link.mtu) != (meta.listener_mac, _MTU):
        return f"{INNER} has another MAC or MTU"
    found = {str(each.ip) for each in addresses.read(link.ifindex)}
    if links.has_ipv6(INNER) and METADATA_IPV6 not in found:
        return f"{INNER} lacks {METADATA_IPV6}"
    routes = {
        (message["table"], message.get_attr("RTA_GATEWAY") or message["family"])
        for message in route.route("dump")
    }
    neighbours = static_neighbours.read(link.ifindex)
    for cidr, next_hop in _next_hops(meta).items():
        if (RT_TABLE_MAIN, next_hop) not in routes or neighbours.get(next_hop) != meta.next_hop_mac:
            return f"the route to {cidr}, or its next hop, is missing"
        if (_TABLE, _family(cidr)) not in routes or not _has_rule(route, _family(cidr)):
            return f"routing table {_TABLE}, or a rule that leads to it, is missing"
    return ""


@privileged
def fault_of_listener() -> str:
    """Return the first thing that is wrong with the namespace, if any is."""
    outer = _outer()
    if not outer or not outer.up:
        return f"{NAMESPACE} is missing, or its veth {OUTER} is missing or down"
    with netns.inside(NAMESPACE), rtnetlink.connect() as route:
        return _fault(route, _meta())


def _delete_link(route: Any) -> None:
    """Its alias proves it ours even if the namespace has lost its name."""
    link = _outer() or links.get(route, OUTER)
    if link and (link.alias == NAMESPACE or link == _outer()):
        links.delete(route, link)


@privileged
def remove_listener() -> None:
    drift.unfollow(NAMESPACE)
    with rtnetlink.connect() as route:
        _delete_link(route)
    netns.delete(NAMESPACE)


@privileged
def hang_up_meta_ips(keys: Sequence[int]) -> None:
    """Abort the connections of ports that have lost these keys."""
    meta = _meta()
    if netns.identity(NAMESPACE):
        with netns.inside(NAMESPACE):
            static_neighbours.abort_connections(
                [ip for key in keys for ip in meta.ips(number(key, 0, 0xFFFF))]
            )


@privileged
def connected_keys() -> Sequence[int]:
    """Return the keys that have a connection. Not every kernel lets us abort one."""
    with netns.inside(NAMESPACE):
        listing = programs.run(
            "ss", "--no-header", "--tcp", "--numeric", "state", "connected", "exclude", "time-wait"
        )
    meta = _meta()
    peers = (line.split()[-1].rpartition(":")[0] for line in listing.splitlines())
    ips = {peer.partition("%")[0].strip("[]") for peer in peers}
    keys = {int(ip.removeprefix(IPV6_PREFIX), 16) for ip in ips if ip.startswith(IPV6_PREFIX)}
    return sorted(keys.union(filter(None, map(meta.key_of, ips))))
