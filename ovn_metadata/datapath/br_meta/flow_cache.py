"""What we know of our flows on one bridge, so that a change costs its own flows alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from ovn_metadata.datapath.br_meta import flow_mods, flow_tables
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.flow_tables import COMMON_KEY, Group


class BridgeFlows:
    """Not thread-safe. `leased` returns the keys whose flows may stay when the bridge is read."""

    def __init__(self, bridge: str, meta: MetaRange, leased: Callable[[], Iterable[int]]) -> None:
        self._bridge, self._meta, self._leased = bridge, meta, leased
        self._counts: dict[int, int] | None = None  # flows by key; None until the bridge is read
        self._verified: dict[int, Group] = {}

    @property
    def is_read(self) -> bool:
        return self._counts is not None

    def count(self, without: Collection[int] = ()) -> int:
        """Return how many of our flows the bridge should have."""
        return sum(count for key, count in (self._counts or {}).items() if key not in without)

    def note_dropped(self, keys: Iterable[int]) -> None:
        for key in keys:
            (self._counts or {}).pop(key, None)

    def forget(self) -> None:
        self._counts, self._verified = None, {}

    def invalidate(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._verified.pop(key, None)

    def change(self, groups: Sequence[Group], drop: Collection[int] = ()) -> set[int]:
        """Make these groups match and delete others, in one bundle. Return the keys of the put."""
        if self._counts is None:
            self._counts = dict(flow_mods.prune_flows(self._bridge, [COMMON_KEY, *self._leased()]))
        counts = self._counts
        unverified = [group for group in groups if self._verified.get(group.key) != group]
        sizes = {group.key: len(flow_tables.render(group, self._meta)) for group in unverified}
        # What an earlier agent left may well be right. Then it stays, with its counters.
        plausible = [
            group
            for group in unverified
            if group.key not in self._verified and counts.get(group.key) == sizes[group.key]
        ]
        right = {group.key for group in plausible}
        if plausible:
            right -= set(flow_mods.differing_flows(self._bridge, flow_mods.pack(plausible)))
        put = [group for group in unverified if group.key not in right]
        self.invalidate([*drop, *sizes])
        if put or drop:
            flow_mods.change_flows(self._bridge, flow_mods.pack(put), list(drop))
        self.note_dropped(drop)
        counts.update(sizes)
        self._verified.update({group.key: group for group in unverified})
        return {group.key for group in put}
