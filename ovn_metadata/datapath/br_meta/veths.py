"""The entry points for the veth pairs that join OVN's networks to br-meta, one for each.

A patch pair would do, but each new one makes ovn-controller compute all its flows again, twice.
"""

from __future__ import annotations

import hashlib
import re
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from ovn_metadata import model
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import links, rtnetlink
from ovn_metadata.host.kernel.rtnetlink import IFF_NOARP, IFF_UP

_ALIAS = "ovn-metadata:flow:"  # followed by the network's id
_OVN_END = re.compile(r"ovf[0-9a-f]{11}0")


class Pair(NamedTuple):
    ovn_end: str
    meta_end: str
    mac: str  # of `ovn_end`. Unlike an alias it is there from birth, so it is our proof.


def pair_of(network: str) -> Pair:
    digest = hashlib.sha256(network.encode()).digest()
    stem = f"ovf{digest.hex()[:11]}"
    return Pair(f"{stem}0", f"{stem}1", f"fe:{digest[-5:].hex(':')}")


def ifindex(name: str) -> int:
    try:
        return socket.if_nametoindex(name)
    except OSError:
        return 0


def ovn_ends() -> list[str]:
    """Return the links that are named like ours."""
    return [name for _, name in socket.if_nameindex() if _OVN_END.fullmatch(name)]


def _is_ours(link: links.Link, pair: Pair) -> bool:
    return bool(link.veth_peer) and link.mac == pair.mac


@privileged
def build_veths(networks: Sequence[str]) -> Sequence[dict[str, Any]]:
    """Make each network's pair match. Return for each its `changes`, or an `error`."""
    with rtnetlink.connect() as route:
        return [_build(route, checks.uuid(network)) for network in networks]


def _build(route: Any, network: str) -> dict[str, Any]:
    pair = pair_of(network)
    is_new = not (ifindex(pair.ovn_end) or ifindex(pair.meta_end))
    if is_new:
        route.link("add", ifname=pair.ovn_end, address=pair.mac, kind="veth", peer=pair.meta_end)
        ends = [(ifindex(pair.ovn_end), pair.ovn_end), (ifindex(pair.meta_end), pair.meta_end)]
    else:
        first, second = links.get(route, pair.ovn_end), links.get(route, pair.meta_end)
        if not (first and second and _is_ours(first, pair) and first.veth_peer == second.ifindex):
            return {"error": f"the link name {pair.ovn_end} or {pair.meta_end} is somebody else's"}
        ends = [
            (link.ifindex, link.name)
            for link in (first, second)
            if not link.up or link.alias != _ALIAS + network
        ]
    for index, name in ends:
        # On the userspace datapath the host's own stack hears these links. It must not answer.
        links.ensure_sysctls({f"ipv6/conf/{name}/disable_ipv6": 1})
        route.link(
            "set",
            index=index,
            ifalias=_ALIAS + network,
            flags=IFF_NOARP | IFF_UP,
            change=IFF_NOARP | IFF_UP,
        )
    return {"changes": ["veth"] if is_new else ["veth's settings"] if ends else []}


@privileged
def networks_of_veths(names: Sequence[str]) -> Sequence[str]:
    """Return the networks of those of `names` that are ours."""
    if not all(map(_OVN_END.fullmatch, names)):
        raise HostError(f"{names!r} are not all names of our veths")
    with rtnetlink.connect() as route:
        found = filter(None, [links.get(route, name) for name in names])
    return [
        network
        for link in found
        if model.is_uuid(network := link.alias.removeprefix(_ALIAS))
        and _is_ours(link, pair_of(network))
    ]


@privileged
def remove_veth(network: str) -> None:
    pair = pair_of(checks.uuid(network))
    with rtnetlink.connect() as route:
        if (link := links.get(route, pair.ovn_end)) and _is_ours(link, pair):
            links.delete(route, link)
