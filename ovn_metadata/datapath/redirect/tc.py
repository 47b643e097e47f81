"""The tc filters that take a guest's metadata traffic off its network.

They sit on the guest's link and on our veth, and go when their link does. A reload of the host's
firewall does not touch them. They share the qdiscs of a bandwidth limit, and come before it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from ovn_metadata.errors import HostError
from ovn_metadata.host.kernel.netlink import Filter, Socket

_ROOT, _INGRESS, _INGRESS_HANDLE, _OUR_ROOT = 0xFFFFFFFF, 0xFFFFFFF1, 0xFFFF0000, 0xA9FE0000
_CLSACT_PARENTS = {"ingress": 0xFFFFFFF2, "egress": 0xFFFFFFF3}


def ours(route: Socket, link: int) -> set[Filter]:
    hooks = _parents(route, link).items()
    return {each for hook, parent in hooks for each in route.filters(link, parent, hook) if each}


def ensure(route: Socket, link: int, filters: Sequence[Filter]) -> bool:
    """Add or repair `filters`, in their order, and return whether any needed it."""
    found = ours(route, link)
    if not (missing := [wanted for wanted in filters if wanted not in found]):
        return False
    if not _parents(route, link):
        route.put_qdisc(link, _INGRESS, _qdisc_for(route, link), _INGRESS_HANDLE)
    if any(wanted.hook not in _parents(route, link) for wanted in missing):
        # Beside an ingress qdisc there is no room for clsact, but a root qdisc has filters too.
        kind, handle = route.qdisc(link, _ROOT)
        if handle and kind != "noqueue":
            raise HostError(f"its ingress and {kind} qdiscs leave no place for our filters")
        route.put_qdisc(link, _ROOT, "htb", _OUR_ROOT)
    parents = _parents(route, link)
    for wanted in missing:
        route.put_filter(link, parents[wanted.hook], wanted)
    return True


def clear(route: Socket, link: int) -> None:
    """Remove our filters, and the qdiscs that were there for them alone."""
    parents = _parents(route, link)
    for found in ours(route, link):
        route.delete_filter(link, parents[found.hook], found)
    if parents.get("egress") == _OUR_ROOT:
        route.delete_qdisc(link, _ROOT, _OUR_ROOT)
    hooks = parents if parents == _CLSACT_PARENTS else {"ingress": _INGRESS_HANDLE}
    if parents and not any(route.filters(link, parent, hook) for hook, parent in hooks.items()):
        route.delete_qdisc(link, _INGRESS)


def _qdisc_for(route: Socket, index: int) -> str:
    """Choose the qdisc for a link that has no ingress hook.

    libvirt can replace an ingress qdisc when it sets a bandwidth limit, but fails on clsact. Other
    macvtaps keep clsact, as filters on a root qdisc make all of a guest's queues share one lock.
    """
    link, (root, handle) = route.link(index), route.qdisc(index, _ROOT)
    has_room = not handle or root in ("noqueue", "htb")
    if link and (link.kind == "tun" or (has_room and re.fullmatch(r"macvtap\d+", link.name))):
        return "ingress"
    return "clsact"


def _parents(route: Socket, link: int) -> dict[str, int]:
    """Return where each hook's filters go, for the hooks that the link has."""
    kind, handle = route.qdisc(link, _INGRESS)
    if kind in ("clsact", ""):
        return _CLSACT_PARENTS if kind else {}
    root_kind, root = route.qdisc(link, _ROOT)
    return {"ingress": handle} | ({"egress": root} if root_kind == "htb" else {})
