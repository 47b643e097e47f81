"""Changes our flows, through an entry point that takes numbers and addresses, never text.

On br-meta every flow is ours to judge. On any other bridge, only those with our cookie are.
"""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from ovn_metadata.datapath.br_meta import flow_tables, listener
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, COOKIE, COOKIE_MASK, Group
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, helper, openflow
from ovn_metadata.host.helper import privileged

Packed = Sequence[Any]  # a group on its way to the helper: the name of its kind, then its fields

_ON_BR_META = (flow_tables.Common, flow_tables.OvnPort, flow_tables.PlainPort)
_ON_PLAIN_BRIDGES = (flow_tables.Guard, flow_tables.Diversion, flow_tables.Fence)
_COOKIE = re.compile(r"\bcookie=(0x[0-9a-f]+)")
_key = functools.partial(checks.number, lowest=0, highest=flow_tables.FENCE_KEY)
_ofport = functools.partial(checks.number, lowest=1, highest=openflow.HIGHEST_OFPORT)


def pack(groups: Iterable[Group]) -> list[Packed]:
    return [(type(group).__name__, *group) for group in groups]


def _each(check: Callable[[Any], Any]) -> Callable[[Any], tuple[Any, ...]]:
    def check_all(values: Any) -> tuple[Any, ...]:
        if not isinstance(values, tuple | list):
            raise HostError(f"{values!r} is not a list")
        return tuple(map(check, values))

    return check_all


_CHECKS: dict[str, Callable[[Any], Any]] = {
    "key": _key,
    "link": _ofport,
    "ofport": _ofport,
    "spared": _each(_ofport),
    "mac": checks.mac,
    "localport_mac": checks.mac,
    "ips": _each(checks.ipv4),
    "next_hops": _each(checks.ipv4),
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
def change_flows(
    bridge: str,
    put: Sequence[Packed] = (),
    *,
    verify: Sequence[Packed] = (),
    drop: Sequence[int] = (),
    keep_only: Sequence[int] | None = None,
    dry_run: bool = False,
) -> tuple[Sequence[int], Sequence[tuple[int, int]]]:
    """Make groups of flows match, in one bundle. Return the keys of those that did not.

    Those to `verify` are put only if they differ. Those with a key in `drop`, or not in
    `keep_only`, are deleted; for the latter, also return each kept key with its number of flows.
    """
    flows, plausible = _render(bridge, put), _render(bridge, verify)
    if plausible:
        differences = openflow.differences(bridge, [*itertools.chain(*plausible.values())])
        differing = {int(text, 16) - COOKIE for text in _COOKIE.findall(differences)}
        flows.update({key: plausible[key] for key in plausible.keys() & differing})
    if dry_run:
        return sorted(flows), ()
    dropped = [COOKIE | _key(key) for key in drop]
    if dropped and bridge == BRIDGE:
        # Admit no more, then abort the connections, while there are flows to carry the reset.
        # One that was made between the abort and the end of the flows would wait in vain.
        _commit(bridge, dropped, where="table=0,")
        listener.abort_connections(drop)
    counts = {} if keep_only is None else _count_by_cookie(bridge)
    kept = {COOKIE | _key(key) for key in keep_only or ()} & counts.keys()
    deleted = [*dropped, *(counts.keys() - kept), *(COOKIE | key for key in flows)]
    _commit(bridge, deleted, [*itertools.chain(*flows.values())])
    return sorted(flows), [(cookie - COOKIE, counts[cookie]) for cookie in kept]


def cookies_on(bridge: str) -> tuple[int, int]:
    """Return the cookie and the mask that select the flows of ports and links on a bridge."""
    return (0, 0) if bridge == BRIDGE else (COOKIE, COOKIE_MASK)


def _count_by_cookie(bridge: str) -> dict[int, int]:
    ours = "cookie={:#x}/{:#x}".format(*cookies_on(bridge))
    where = openflow.target(bridge)
    listing = openflow.ofctl("--no-stats", "dump-flows", where, ours, any_version=True)
    return collections.Counter(
        int(found[1], 16) if (found := _COOKIE.search(line)) else 0
        for line in listing.splitlines()
        if "actions=" in line
    )


class BridgeFlows:
    """The agent's record of our flows on a bridge, so that a change costs its own flows alone.

    It begins by deleting those of any key but `keep`. For one thread at a time.
    """

    def __init__(self, bridge: str, meta: MetaRange, keep: Sequence[int]) -> None:
        self._bridge, self._meta = bridge, meta
        self.counts = dict(change_flows(bridge, keep_only=keep)[1])  # of flows, by key
        self._verified: dict[int, Group] = {}

    def count(self, without: Collection[int] = ()) -> int:
        """Return how many of our flows the bridge should have."""
        return sum(count for key, count in self.counts.items() if key not in without)

    def invalidate(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._verified.pop(key, None)

    def put(self, groups: Sequence[Group]) -> set[int]:
        """Make these groups match, in one bundle. Return the keys of those that did not."""
        if not (unverified := {g.key: g for g in groups if self._verified.get(g.key) != g}):
            return set()
        sizes = {key: len(flow_tables.render(unverified[key], self._meta)) for key in unverified}
        # What an earlier agent left may well be right. Then it stays, with its counters.
        plausible = {k for k in sizes.keys() - self._verified if self.counts.get(k) == sizes[k]}
        self.invalidate(sizes)
        put = pack(unverified[key] for key in unverified.keys() - plausible)
        changed, _ = change_flows(self._bridge, put, verify=pack(unverified[k] for k in plausible))
        self.counts.update(sizes)
        self._verified.update(unverified)
        return set(changed)
