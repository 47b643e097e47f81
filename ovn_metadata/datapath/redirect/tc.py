"""The tc filters that take a macvtap guest's metadata traffic off the wire.

They sit on the macvtap link and on our veth, never on the lower link, and go when their link does.
A reload of the host's firewall does not touch them.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ovn_metadata.datapath.redirect import bpf
from ovn_metadata.errors import HostError
from ovn_metadata.system import programs

_HANDLE = "0xa9fea9fe"  # marks a filter as ours


@dataclass(frozen=True)
class Filter:
    hook: str  # ingress or egress
    priority: int
    program: bpf.Program
    redirect: tuple[str, str] | None = None  # a hook and a link; or the program gives the verdict


# With these alone a guest has no metadata, but none from a stranger either.
FENCE = (
    Filter("egress", 254, bpf.DROP_METADATA),
    Filter("ingress", 254, bpf.DROP_METADATA_UNLESS_REDIRECTED),
)


def requests_to(veth: str) -> Filter:
    """For the macvtap link, whose egress is what the guest sends."""
    return Filter("egress", 169, bpf.REQUESTS, ("egress", veth))


def replies_to(macvtap: str) -> Filter:
    """For the veth. Transmitting on the macvtap link would put the reply on the wire."""
    return Filter("ingress", 169, bpf.EVERYTHING, ("ingress", macvtap))


@dataclass(frozen=True)
class Resync:
    qdisc: str  # clsact, ingress or nothing
    ours: frozenset[Filter]
    has_others: bool


def resync(link: str) -> Resync:
    qdisc = next(
        (
            found["kind"]
            for found in _show("qdisc", "show", "dev", link)
            if found["kind"] in ("clsact", "ingress")
        ),
        "",
    )
    ours, has_others = set(), False
    for hook in ("ingress", "egress") if qdisc == "clsact" else ():
        for found in _show("filter", "show", "dev", link, hook):
            if found.get("options", {}).get("handle") == _HANDLE and found["kind"] == "bpf":
                ours.add(_parse(hook, found))
            elif "options" in found:
                has_others = True
    return Resync(qdisc, frozenset(ours), has_others)


def ensure(link: str, filters: Sequence[Filter]) -> bool:
    """Add or repair `filters`, in their order, and return whether any needed it."""
    found = resync(link)
    if found.qdisc == "ingress":
        raise HostError(
            f"{link} has an ingress qdisc, which leaves no room for the clsact qdisc "
            "that we need; remove the NIC's outbound bandwidth limit"
        )
    if not found.qdisc:
        _run("qdisc", "replace", "dev", link, "clsact")
    missing = [wanted for wanted in filters if wanted not in found.ours]
    for wanted in missing:
        _run("filter", "replace", *_place(link, wanted), *_body(wanted))
    return bool(missing)


def clear(link: str) -> None:
    """Remove our filters, and their qdisc unless someone else uses it."""
    found = resync(link)
    if found.ours and not found.has_others:
        _run("qdisc", "del", "dev", link, "clsact")
        return
    for ours in found.ours:
        _run("filter", "del", *_place(link, ours))


def _place(link: str, wanted: Filter) -> list[str]:
    return [
        "dev",
        link,
        wanted.hook,
        "protocol",
        "all",
        "pref",
        str(wanted.priority),
        "handle",
        _HANDLE,
        "bpf",
    ]


def _body(wanted: Filter) -> list[str]:
    steps = (" ".join(map(str, step)) for step in wanted.program)
    code = ["bytecode", ",".join([str(len(wanted.program)), *steps])]
    if not wanted.redirect:
        return ["direct-action", *code]
    hook, target = wanted.redirect
    return [*code, "action", "mirred", hook, "redirect", "dev", target]


def _parse(hook: str, found: dict[str, Any]) -> Filter:
    options = found["options"]
    steps = options.get("bytecode", {}).get("insns", [])
    program = tuple((step["code"], step["jt"], step["jf"], step["k"]) for step in steps)
    actions = [
        (action.get("direction"), action.get("to_dev")) for action in options.get("actions", [])
    ]
    return Filter(hook, found["pref"], program, actions[0] if actions else None)


def _show(*arguments: str) -> Iterable[dict[str, Any]]:
    try:
        return list(json.loads(_run("-json", *arguments) or "[]"))
    except ValueError as error:
        raise HostError(f"cannot read the output of tc {' '.join(arguments)}: {error}") from error


def _run(*arguments: str) -> str:
    return programs.run("tc", *arguments)
