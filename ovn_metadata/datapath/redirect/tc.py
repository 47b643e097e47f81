"""The tc filters that take a guest's metadata traffic off its network.

They sit on the guest's link and on our veth, and go when their link does. A reload of the host's
firewall does not touch them. They share the qdiscs of a bandwidth limit, and come before it.
"""

from __future__ import annotations

import socket
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ovn_metadata.errors import HostError
from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.netlink import attribute, attributes, nested

_NEW_QDISC, DELETE_QDISC, _GET_QDISC, _NEW_FILTER, DELETE_FILTER, _GET_FILTER = (
    36,
    37,
    38,
    44,
    45,
    46,
)
_HEADER = struct.Struct("=4xiIII")  # the link, a handle, a parent, and a filter's priority
_ROOT, _INGRESS, _INGRESS_HANDLE = 0xFFFFFFFF, 0xFFFFFFF1, 0xFFFF0000
_CLSACT_PARENTS = {"ingress": 0xFFFFFFF2, "egress": 0xFFFFFFF3}
_OUR_FILTER, _OUR_ROOT = 0xA9FEA9FE, 0xA9FE0000  # handles
_KIND, _OPTIONS = 1, 2
_BPF_ACTIONS, _BPF_LENGTH, _BPF_PROGRAM, _BPF_FLAGS, _DIRECT_ACTION = 1, 4, 5, 8, 1
_MIRRED, _MIRRED_PARAMETERS, _STOLEN = struct.Struct("=8xi8xiI"), 2, 4
_REDIRECTS = {"egress": 1, "ingress": 3}
_HTB_WITHOUT_CLASSES = attribute(2, struct.pack("=II12x", 3, 10))  # it delays nothing


class Filter(NamedTuple):
    hook: str  # ingress or egress
    priority: int
    program: bytes
    redirect: tuple[str, int] | None = None  # a hook and a link; or the program gives the verdict


class _Qdisc(NamedTuple):
    kind: str = ""
    handle: int = 0  # the kernel's default has none


def ours(route: netlink.Socket, link: int) -> set[Filter]:
    return {
        found
        for hook, parent in _parents(route, link).items()
        for found in _filters(route, link, hook, parent)
        if found
    }


def ensure(route: netlink.Socket, link: int, filters: Sequence[Filter], qdisc: str) -> bool:
    """Add or repair `filters`, in their order, and return whether any needed it."""
    found = ours(route, link)
    if not (missing := [wanted for wanted in filters if wanted not in found]):
        return False
    if not _qdisc(route, link, _INGRESS).kind:
        _add_qdisc(route, link, _INGRESS, _Qdisc(qdisc, _INGRESS_HANDLE))
    if any(wanted.hook not in _parents(route, link) for wanted in missing):
        # Beside an ingress qdisc there is no room for clsact, but a root qdisc has filters too.
        if (root := _qdisc(route, link, _ROOT)).handle and root.kind != "noqueue":
            raise HostError(f"its ingress and {root.kind} qdiscs leave no place for our filters")
        _add_qdisc(route, link, _ROOT, _Qdisc("htb", _OUR_ROOT), _HTB_WITHOUT_CLASSES)
    parents = _parents(route, link)
    for wanted in missing:
        place = _place(link, parents[wanted.hook], wanted)
        route.ask(_NEW_FILTER, place + _options(wanted), netlink.CREATE)
    return True


def clear(route: netlink.Socket, link: int) -> None:
    """Remove our filters, and the qdiscs that were there for them alone."""
    for hook, parent in (parents := _parents(route, link)).items():
        for found in filter(None, _filters(route, link, hook, parent)):
            route.find(DELETE_FILTER, _place(link, parent, found))
    if parents.get("egress") == _OUR_ROOT:
        route.find(DELETE_QDISC, _HEADER.pack(link, _OUR_ROOT, _ROOT, 0))
    at_ingress = parents if parents == _CLSACT_PARENTS else {"ingress": _INGRESS_HANDLE}
    if "ingress" in parents and not any(
        _filters(route, link, *each) for each in at_ingress.items()
    ):
        route.find(DELETE_QDISC, _HEADER.pack(link, 0, _INGRESS, 0))


def _qdisc(route: netlink.Socket, link: int, parent: int) -> _Qdisc:
    for body in route.find(_GET_QDISC, _HEADER.pack(link, 0, parent, 0), netlink.ECHO):
        kind = netlink.text(attributes(body[_HEADER.size :])[_KIND])
        return _Qdisc(kind, _HEADER.unpack_from(body)[1])
    return _Qdisc()


def _add_qdisc(
    route: netlink.Socket, link: int, parent: int, qdisc: _Qdisc, *options: bytes
) -> None:
    body = _HEADER.pack(link, qdisc.handle, parent, 0) + attribute(_KIND, qdisc.kind)
    route.ask(_NEW_QDISC, body + nested(_OPTIONS, *options), netlink.CREATE | netlink.REPLACE)


def _parents(route: netlink.Socket, link: int) -> dict[str, int]:
    """Return where each hook's filters go, for the hooks that the link has."""
    ingress = _qdisc(route, link, _INGRESS)
    if ingress.kind == "clsact":
        return _CLSACT_PARENTS
    if not ingress.kind:
        return {}
    root = _qdisc(route, link, _ROOT)
    return {"ingress": ingress.handle} | ({"egress": root.handle} if root.kind == "htb" else {})


def _place(link: int, parent: int, wanted: Filter) -> bytes:
    every_protocol = socket.htons(3)
    header = _HEADER.pack(link, _OUR_FILTER, parent, wanted.priority << 16 | every_protocol)
    return header + attribute(_KIND, "bpf")


def _options(wanted: Filter) -> bytes:
    verdict = attribute(_BPF_FLAGS, _DIRECT_ACTION)
    if wanted.redirect:
        hook, target = wanted.redirect
        parameters = attribute(_MIRRED_PARAMETERS, _MIRRED.pack(_STOLEN, _REDIRECTS[hook], target))
        verdict = nested(
            _BPF_ACTIONS, nested(1, attribute(_KIND, "mirred"), nested(_OPTIONS, parameters))
        )
    length = attribute(_BPF_LENGTH, struct.pack("=H", len(wanted.program) // 8))
    return nested(_OPTIONS, length, attribute(_BPF_PROGRAM, wanted.program), verdict)


def _filters(route: netlink.Socket, link: int, hook: str, parent: int) -> list[Filter | None]:
    """Return the filters on a hook; None for each that is another's."""
    found: list[Filter | None] = []
    for body in route.find(_GET_FILTER, _HEADER.pack(link, 0, parent, 0), netlink.DUMP):
        _, handle, _, priority = _HEADER.unpack_from(body)
        fields = attributes(body[_HEADER.size :])
        if handle == _OUR_FILTER and netlink.text(fields[_KIND]) == "bpf":
            options = attributes(fields[_OPTIONS])
            program = options.get(_BPF_PROGRAM, b"")
            found.append(Filter(hook, priority >> 16, program, _redirect(options)))
        elif handle:  # each priority has a heading, without one
            found.append(None)
    return found


def _redirect(options: dict[int, bytes]) -> tuple[str, int] | None:
    action = attributes(attributes(options.get(_BPF_ACTIONS, b"")).get(1, b""))
    if netlink.text(action.get(_KIND, b"")) != "mirred":
        return None
    _, how, target = _MIRRED.unpack(attributes(action[_OPTIONS])[_MIRRED_PARAMETERS])
    return next((hook for hook, number in _REDIRECTS.items() if number == how), ""), target
