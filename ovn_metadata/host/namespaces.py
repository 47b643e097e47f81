"""What holds for any namespace of ours: the veth pairs into it, its description and its removal."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ovn_metadata.errors import HostError
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import netlink, netns
from ovn_metadata.host.kernel.links import Link


def pairs_into(namespace: str) -> list[tuple[Link, Link]]:
    """In the helper: return the outer and inner end of each veth pair from here to `namespace`."""
    if not netns.identity(namespace):
        return []
    with netns.inside(namespace), netlink.Socket() as kernel:
        inner_ends = [link for link in kernel.links() if link.veth_peer]
    with netlink.Socket() as kernel:
        pairs = [(kernel.link(inner.veth_peer), inner) for inner in inner_ends]
        nsid = kernel.namespace_id(namespace)
    return [
        (outer, inner)
        for outer, inner in pairs
        if outer and (outer.veth_peer, outer.peer_nsid) == (inner.ifindex, nsid)
    ]


def add_pair(namespace: str, outer: str, inner: str, mac: str) -> tuple[Link, Link] | None:
    """In the helper: make a veth pair into `namespace`. None if the name `outer` is another's."""
    with netlink.Socket() as kernel:
        if holder := kernel.link(outer):
            if holder.alias != namespace:
                return None
            kernel.delete_links([holder.ifindex])  # it leads to a namespace that has lost its name
        kernel.add_veth(outer, inner, namespace, peer_mac=mac)
    for pair in pairs_into(namespace):
        if pair[0].name == outer:
            return pair
    raise HostError(f"the veth into {namespace} has vanished")


@privileged
def describe_namespace(namespace: str) -> dict[str, Any] | None:
    """Return the state of a namespace's first veth pair, and who is connected; None without one."""
    for outer, inner in pairs_into(checks.namespace(namespace)):
        with netns.inside(namespace), netlink.Socket() as kernel:
            return {
                "outer": outer.name,
                "up": outer.up and inner.up,
                "mac": inner.mac,
                "addresses": [str(each.ip) for each in kernel.addresses(inner.ifindex)],
                "neighbours": kernel.neighbours(inner.ifindex),
                "connected": sorted({each.peer_ip for each in netlink.tcp_sockets()}),
            }
    return None


@privileged
def remove_namespaces(namespaces: Sequence[str]) -> None:
    """Delete namespaces and their veth pairs. A pair's alias outlasts its namespace's name."""
    names = set(map(checks.namespace, namespaces))
    ends = {outer.ifindex for name in names for outer, _ in pairs_into(name)}
    with netlink.Socket() as kernel:
        ends.update(
            each.ifindex for each in kernel.links() if each.veth_peer and each.alias in names
        )
        kernel.delete_links(ends)
    for name in names:
        netns.delete(name)
