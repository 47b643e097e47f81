"""The veth pairs that join OVN's networks to br-meta, one for each.

A patch pair would do, but each new one makes ovn-controller compute all its flows again, twice.
"""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from ovn_metadata import model
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import links, netlink
from ovn_metadata.host.localports import NEW_VETH

_ALIAS = "ovn-metadata:flow:"  # followed by the network's id


class Pair(NamedTuple):
    ovn_end: str
    meta_end: str
    mac: str  # of `ovn_end`. Unlike an alias it is there from birth, so it is our proof.


def pair_of(network: str) -> Pair:
    digest = hashlib.sha256(network.encode()).digest()
    stem = f"ovf{digest.hex()[:11]}"
    return Pair(f"{stem}0", f"{stem}1", f"fe:{digest[-5:].hex(':')}")


def networks() -> set[str]:
    """Return the networks that have a pair of ours."""
    with netlink.Socket() as kernel:
        named = [(link, link.alias.removeprefix(_ALIAS)) for link in kernel.links()]
    return {name for link, name in named if model.is_uuid(name) and _is_ours(link, pair_of(name))}


def _is_ours(link: links.Link, pair: Pair) -> bool:
    return bool(link.veth_peer) and link.mac == pair.mac


@privileged
def change_veths(build: Sequence[str] = (), remove: Sequence[str] = ()) -> Sequence[Any]:
    """Build and remove networks' pairs.

    Return for each to build its ends' `indices` and the `changes`; None if a name is taken.
    """
    with netlink.Socket() as kernel:
        pairs = [pair_of(checks.uuid(network)) for network in remove]
        ends = [(kernel.link(pair.ovn_end), pair) for pair in pairs]
        kernel.delete_links([end.ifindex for end, pair in ends if end and _is_ours(end, pair)])
        return [_build(kernel, checks.uuid(network)) for network in build]


def _build(kernel: netlink.Socket, network: str) -> dict[str, Any] | None:
    pair = pair_of(network)
    first, second = map(kernel.link, pair[:2])
    if is_new := not (first or second):
        kernel.add_veth(pair.ovn_end, pair.meta_end, mac=pair.mac)
        first, second = map(kernel.link, pair[:2])
    if not (first and second and _is_ours(first, pair) and first.veth_peer == second.ifindex):
        return None
    ends = [link for link in (first, second) if not link.up or link.alias != _ALIAS + network]
    for link in ends:
        # On the userspace datapath the host's own stack hears these links. It must not answer.
        links.ensure_sysctls({f"ipv6/conf/{link.name}/disable_ipv6": 1})
        kernel.set_link(link.ifindex, alias=_ALIAS + network, arp=False, up=True)
    changes = [NEW_VETH] if is_new else ["veth's settings"] if ends else []
    return {"indices": (first.ifindex, second.ifindex), "changes": changes}
