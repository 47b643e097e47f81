"""The entry points that read and change our flows. They take numbers and addresses, never text.

On br-meta every flow is ours to judge. On any other bridge, only those with our cookie are.
"""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ovn_metadata.datapath.br_meta import flow_tables
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, COOKIE, COOKIE_MASK, Group
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, helper, openflow
from ovn_metadata.host.helper import privileged

Packed = Sequence[Any]  # a group on its way to the helper: the name of its kind, then its fields

_ON_BR_META = (flow_tables.Common, flow_tables.OvnPort, flow_tables.PlainPort)
_ON_PLAIN_BRIDGES = (flow_tables.Guard, flow_tables.Diversion)
_COOKIE = re.compile(r"\bcookie=(0x[0-9a-f]+)")


def pack(groups: Iterable[Group]) -> list[Packed]:
    return [(type(group).__name__, *group) for group in groups]


def _key(value: int) -> int:
    return checks.number(value, 0, 0xFFFF)


def _ofport(value: int) -> int:
    return checks.number(value, 1, openflow.HIGHEST_OFPORT)


def _ipv4s(values: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(values, tuple | list) or any(":" in checks.ip(value) for value in values):
        raise HostError(f"{values!r} are not all IPv4 addresses")
    return tuple(values)


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "key": _key,
    "link": _ofport,
    "ofport": _ofport,
    "mac": checks.mac,
    "localport_mac": checks.mac,
    "ips": _ipv4s,
    "next_hops": _ipv4s,
}


def unpack(bridge: str, packed: Packed, plain_bridges: Sequence[str]) -> Group:
    """Return a group whose every field is valid, and which may be put on `bridge`."""
    kinds: Sequence[Any] = (
        _ON_BR_META if bridge == BRIDGE else _ON_PLAIN_BRIDGES if bridge in plain_bridges else ()
    )
    name, *values = packed
    for kind in kinds:
        if kind.__name__ == name and len(kind._fields) == len(values):
            fields = zip(kind._fields, values, strict=True)
            group: Group = kind(*(_CHECKS[field](value) for field, value in fields))
            return group
    raise HostError(f"flows of kind {name!r} do not belong on bridge {bridge!r}")


def _render(bridge: str, packed: Iterable[Packed]) -> dict[int, list[str]]:
    flow = helper.settings().config.flow
    meta, groups = MetaRange(flow), (unpack(bridge, each, flow.bridges) for each in packed)
    return {group.key: flow_tables.render(group, meta) for group in groups}


def _commit(
    bridge: str, cookies_to_delete: Iterable[int], flows: Sequence[str] = (), where: str = ""
) -> None:
    lines = [f"delete {where}cookie={cookie:#x}/-1" for cookie in cookies_to_delete]
    if not (script := "\n".join([*lines, *(f"add {flow}" for flow in flows)])):
        return
    command = ("add-flows", openflow.target(bridge), "-")
    try:
        openflow.ofctl("--bundle", *command, stdin=script)
    except openflow.OldProtocol:
        if flows:
            raise
        # Such a bridge is not served, but we must be able to leave it.
        openflow.ofctl(*command, stdin=script, any_version=True)


@privileged
def change_flows(bridge: str, put: Sequence[Packed], drop: Sequence[int]) -> None:
    """Replace some groups and delete those with the keys in `drop`, all in one bundle."""
    flows = _render(bridge, put)
    _commit(
        bridge,
        [COOKIE | key for key in [*map(_key, drop), *flows]],
        [flow for group in flows.values() for flow in group],
    )


@privileged
def stop_admitting(keys: Sequence[int]) -> None:
    """Delete the flows that recognise these ports' requests. Those for replies stay."""
    _commit(BRIDGE, [COOKIE | _key(key) for key in keys], where="table=0,")


@privileged
def prune_flows(bridge: str, keep: Sequence[int]) -> Sequence[tuple[int, int]]:
    """Delete all groups but those with these keys. Return each one's key and number of flows."""
    ours = [] if bridge == BRIDGE else [f"cookie={COOKIE:#x}/{COOKIE_MASK:#x}"]
    listing = openflow.ofctl(
        "--no-stats", "dump-flows", openflow.target(bridge), *ours, any_version=True
    )
    counts = collections.Counter(
        int(found[1], 16) if (found := _COOKIE.search(line)) else 0
        for line in listing.splitlines()
        if "actions=" in line
    )
    kept = {COOKIE | _key(key) for key in keep}
    _commit(bridge, counts.keys() - kept)
    return [(cookie - COOKIE, count) for cookie, count in counts.items() if cookie in kept]


@privileged
def differing_flows(bridge: str, groups: Sequence[Packed]) -> Sequence[int]:
    """Return the keys of those groups that are not on the bridge exactly as given."""
    flows = _render(bridge, groups)
    differences = openflow.differences(bridge, [flow for each in flows.values() for flow in each])
    return sorted(flows.keys() & {int(text, 16) - COOKIE for text in _COOKIE.findall(differences)})


@privileged
def count_flows(bridges: Sequence[str]) -> Sequence[int | None]:
    """Return how many of our flows each bridge has; None for one that does not answer."""
    return [
        openflow.count(bridge, *((0, 0) if bridge == BRIDGE else (COOKIE, COOKIE_MASK)))
        for bridge in bridges
    ]
