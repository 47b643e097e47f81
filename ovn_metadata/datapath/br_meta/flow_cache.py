"""What we know of our flows on one bridge, so that a change costs its own flows alone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence

from ovn_metadata.datapath.br_meta import flow_mods, flow_tables
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.flow_tables import COMMON_KEY, Group


class BridgeFlows:
    """Our flows on a bridge, for one thread at a time. `leased` returns the keys that may stay."""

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

    def put(self, groups: Sequence[Group]) -> set[int]:
        """Make these groups match, in one bundle. Return the keys of those that did not."""
        if self._counts is None:
            keys = [COMMON_KEY, *self._leased()]
            self._counts = dict(flow_mods.change_flows(self._bridge, keep_only=keys)[1])
        if not (unverified := {g.key: g for g in groups if self._verified.get(g.key) != g}):
            return set()
        sizes = {key: len(flow_tables.render(unverified[key], self._meta)) for key in unverified}
        # What an earlier agent left may well be right. Then it stays, with its counters.
        plausible = {
            key for key in sizes.keys() - self._verified if self._counts.get(key) == sizes[key]
        }
        self.invalidate(sizes)
        changed, _ = flow_mods.change_flows(
            self._bridge,
            flow_mods.pack(unverified[key] for key in unverified.keys() - plausible),
            verify=flow_mods.pack(unverified[key] for key in plausible),
        )
        self._counts.update(sizes)
        self._verified.update(unverified)
        return set(changed)
