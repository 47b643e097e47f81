"""The veth pairs that lead into our namespaces, and the settings of their ends."""

from __future__ import annotations

import struct
from typing import Any

from ovn_metadata.host.kernel import links, netlink, netns, rtnetlink
from ovn_metadata.host.kernel.links import Link

_GET_NSID, _NETNSA_NSID, _NETNSA_FD = 90, 1, 3
_ATTRIBUTES = {"mac": netlink.IFLA_ADDRESS, "mtu": 4, "alias": netlink.IFLA_IFALIAS}


def get(which: str | int) -> Link | None:
    """Return a link of this thread's namespace, by name or index."""
    with netlink.Socket() as kernel:
        return kernel.link(which)


def add(name: str, peer: str, namespace: str, **peer_settings: Any) -> None:
    """Create a pair whose `peer` end is born in one of our namespaces."""
    with open(netns.path(namespace)) as target, rtnetlink.connect() as route:
        route.link(
            "add",
            ifname=name,
            kind="veth",
            peer={"ifname": peer, "net_ns_fd": target.fileno(), **peer_settings},
        )


def delete(link: Link) -> None:
    with rtnetlink.connect() as route:
        links.delete(route, link)


def into(namespace: str) -> list[tuple[Link, Link]]:
    """Return the outer and inner end of each pair that leads from here into `namespace`."""
    if not netns.identity(namespace):
        return []
    with netns.inside(namespace), netlink.Socket() as kernel:
        inner_ends = [link for link in kernel.links() if link.veth_peer]
    with netlink.Socket() as kernel, open(netns.path(namespace)) as target:
        pairs = [(kernel.link(inner.veth_peer), inner) for inner in inner_ends]
        [reply] = kernel.ask(_GET_NSID, bytes(4) + netlink.attribute(_NETNSA_FD, target.fileno()))
    [nsid] = struct.unpack("=I", netlink.attributes(reply[4:])[_NETNSA_NSID])
    return [
        (outer, inner)
        for outer, inner in pairs
        if outer and (outer.veth_peer, outer.peer_nsid) == (inner.ifindex, nsid)
    ]


def ensure_settings(link: Link, **wanted: Any) -> bool:
    """Set any of `mac`, `mtu`, `alias` and `up`, and return whether any differed."""
    differing = {name: value for name, value in wanted.items() if getattr(link, name) != value}
    if not differing:
        return False
    flag = rtnetlink.IFF_UP if "up" in differing else 0
    request = struct.pack("=4xiII", link.ifindex, flag if differing.pop("up", False) else 0, flag)
    for name, value in differing.items():
        packed = bytes.fromhex(value.replace(":", "")) if name == "mac" else value
        request += netlink.attribute(_ATTRIBUTES[name], packed)
    with netlink.Socket() as kernel:
        kernel.ask(netlink.NEW_LINK, request)
    return True


def ensure_loopback_up() -> bool:
    loopback = get(links.LOOPBACK)
    return bool(loopback and ensure_settings(loopback, up=True))
