"""The entry points that connect a macvtap link to the macvtap namespace, by a veth pair."""

from __future__ import annotations

import contextlib
import socket
from collections.abc import Iterator, Sequence
from typing import Any

from ovn_metadata.datapath.redirect import macvtap_namespace, nft, tc
from ovn_metadata.datapath.redirect.macvtap_namespace import LINK_PREFIX, NAME, Contents, Nic
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, drift, links, netns, rtnetlink, static_neighbours
from ovn_metadata.host.helper import privileged

_OUTER_PREFIX = "ovmtap"
_OUTER_MARK = "ovn-metadata:1:macvtap:"  # the alias of a pair's outer end, before the link's index


def _outer_name(index: int) -> str:
    return f"{_OUTER_PREFIX}{index}"


def _index(value: int) -> int:
    return checks.number(value, 1, nft.MAX_INDEX)


def _nic(index: int, mac: str) -> Nic:
    return Nic(_index(index), checks.mac(mac))


@contextlib.contextmanager
def _inside() -> Iterator[Any]:
    with netns.inside(NAME), rtnetlink.connect() as route:
        yield route


def _macvtap(route: Any, index: int) -> links.Link | None:
    link = links.get(route, index)
    return link if link and link.kind == "macvtap" else None


def _marked_outer(route: Any, index: int) -> links.Link | None:
    link = links.get(route, _outer_name(index))
    return link if link and link.veth_peer and link.alias == f"{_OUTER_MARK}{index}" else None


def _numbers(prefix: str, texts: Sequence[str]) -> set[int]:
    return {
        int(number)
        for text in texts
        if text.startswith(prefix) and (number := text[len(prefix) :]).isdecimal()
    }


@privileged
def resync_macvtaps() -> list[int]:
    """Return the indices of the macvtap links, present or past, for which we have made anything."""
    found: set[int] = set()
    if netns.identity(NAME):
        with _inside() as route:
            found |= _numbers(
                LINK_PREFIX, [*(link.name for link in links.every(route)), *nft.labels()]
            )
    named = _numbers(_OUTER_PREFIX, [name for _, name in socket.if_nameindex()])
    with rtnetlink.connect() as route:
        found |= {index for index in named - found if _marked_outer(route, index)}
        unwired = [link for link in links.of_kind(route, "macvtap") if link.ifindex not in found]
    for link in unwired:
        with contextlib.suppress(HostError):  # it has just been removed
            found |= {link.ifindex} if tc.resync(link.name).ours else set()
    return sorted(found)


@privileged
def wire_macvtaps(nics: Sequence[tuple[int, str]]) -> list[dict[str, Any]]:
    """Return for each link's index and MAC an `error`, or the `outer` end's index and `changes`."""
    checked = [_nic(*nic) for nic in nics]
    is_new = netns.ensure(NAME)
    with rtnetlink.connect() as route:
        outers = [None if is_new else _marked_outer(route, nic.ifindex) for nic in checked]
    with _inside() as route:
        was_whole = not macvtap_namespace.ensure_common(route)
        contents = Contents(route) if any(outers) else None  # a new NIC costs nothing for the rest
    results = []
    for nic, outer in zip(checked, outers, strict=True):
        try:
            is_sound = bool(
                outer
                and contents
                and not _veth_fault(nic, outer, contents)
                and not contents.fault(nic)
            )
            index, changes = _wire(nic, outer if is_sound else None)
            results.append({"outer": index, "changes": changes + ["namespace"] * (not was_whole)})
        except Exception as error:
            results.append({"error": rtnetlink.cause(error)})
    with rtnetlink.connect() as route:
        drift.follow(NAME, links.nsid(route, NAME))
    return results


def _veth_fault(nic: Nic, outer: links.Link | None, contents: Contents) -> str:
    inner = contents.links.get(nic.inner)
    if (
        not outer
        or not inner
        or (outer.veth_peer, inner.veth_peer) != (inner.ifindex, outer.ifindex)
    ):
        return f"{_outer_name(nic.ifindex)} is missing, or does not lead to {NAME}"
    return "" if outer.up else f"{outer.name} is down"


def _wire(nic: Nic, outer: links.Link | None) -> tuple[int, list[str]]:
    """Without a sound pair, make a new one: that mends every fault inside in the same way."""
    with rtnetlink.connect() as route:
        link = _macvtap(route, nic.ifindex)
    if not link or link.mac != nic.mac:
        raise HostError("the macvtap link has just been changed or removed")
    changes = []
    if not outer:
        tc.ensure(link.name, tc.FENCE)
        outer, changes = _replace_veth(nic), ["veth"]
    if tc.ensure(outer.name, [tc.replies_to(link.name)]) | tc.ensure(
        link.name, [*tc.FENCE, tc.requests_to(outer.name)]
    ):
        changes.append("tc filters")
    return outer.ifindex, changes


def _replace_veth(nic: Nic) -> links.Link:
    _delete_veth(nic.ifindex)
    name = _outer_name(nic.ifindex)
    with rtnetlink.connect() as route:
        if links.get(route, name):
            raise HostError(f"the link name {name} is taken by another's link")
        links.add_veth(route, name, nic.inner, NAME, address=nft.SERVER_MAC)
        outer = _existing(route, name)
        # The host must neither speak to the guest on this link, nor answer it.
        links.ensure_sysctls({f"ipv6/conf/{name}/disable_ipv6": 1})
        route.link(
            "set",
            index=outer.ifindex,
            ifalias=f"{_OUTER_MARK}{nic.ifindex}",
            flags=rtnetlink.IFF_NOARP,
            change=rtnetlink.IFF_NOARP,
        )
        links.ensure_settings(route, outer, up=True)
    with _inside() as route:
        macvtap_namespace.build(route, nic, _existing(route, nic.inner))
    return outer


def _existing(route: Any, name: str) -> links.Link:
    if link := links.get(route, name):
        return link
    raise HostError(f"the new veth {name} has vanished")


def _delete_veth(index: int) -> None:
    if netns.identity(NAME):
        with _inside() as route:
            if inner := links.get(route, f"{LINK_PREFIX}{index}"):
                # An index can be used again, and TCP must not go on sending to the next link.
                static_neighbours.hang_up(nft.identities(index))
                links.delete(route, inner)
    with rtnetlink.connect() as route:
        if outer := _marked_outer(route, index):  # it leads to a namespace that has lost its name
            links.delete(route, outer)


@privileged
def unwire_macvtap(index: int) -> None:
    if netns.identity(NAME):
        with netns.inside(NAME):
            nft.delete(f"{LINK_PREFIX}{_index(index)}")
    _delete_veth(_index(index))
    with rtnetlink.connect() as route:
        link = _macvtap(route, index)
    if link:
        tc.clear(link.name)


@privileged
def remove_macvtap_namespace() -> None:
    drift.unfollow(NAME)
    netns.delete(NAME)


@privileged
def macvtap_rules_generation() -> int | None:
    if not netns.identity(NAME):
        return None
    with netns.inside(NAME):
        return nft.generation()


@privileged
def faults_in_macvtap_namespace(nics: Sequence[tuple[int, str]]) -> list[str]:
    """Return for each link's index and MAC what is wrong inside the namespace, or ""."""
    checked = [_nic(*nic) for nic in nics]
    if not netns.identity(NAME):
        return [f"{NAME} is missing"] * len(checked)
    with _inside() as route:
        contents = Contents(route)
    return [contents.common_fault() or contents.fault(nic) for nic in checked]


@privileged
def fault_of_macvtap_filters(index: int) -> str:
    """Return what is wrong between a link and the namespace, or ""."""
    with rtnetlink.connect() as route:
        link, outer = _macvtap(route, _index(index)), _marked_outer(route, index)
    if not link or not outer or not outer.up:
        return f"the macvtap link or its veth {_outer_name(index)} is missing or down"
    for name, wanted in [
        (link.name, {*tc.FENCE, tc.requests_to(outer.name)}),
        (outer.name, {tc.replies_to(link.name)}),
    ]:
        if not wanted <= tc.resync(name).ours:
            return f"a tc filter on {name} is missing or changed"
    return ""
