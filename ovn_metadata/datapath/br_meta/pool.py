"""Which port has which key, and so which Meta IP and MAC. It does no I/O of its own.

A key that has been used is the last choice. It is given out again only after a quarantine, and
only if no connection from its earlier holder is left.

A lease is stored in the external ids of the link on br-meta by which its port's requests arrive,
and tap-meta says how much of which range has been used. The first word of each is the format:

    ovn-metadata:lease:100.100.0.2 = "1 fa:16:ee:00:00:02 <attachment> <fingerprint> <port>"
    ovn-metadata:issued = "1 100.100.0.0/16,fa:16:ee:00:00:00 <number>"
"""

from __future__ import annotations

import hashlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.model import Port

QUARANTINE_S = 10  # longer than the proxy lets a request wait for its address to become known
FORMAT = "1"

_LEASE, _ISSUED = "ovn-metadata:lease:", "ovn-metadata:issued"


class Lease(NamedTuple):
    """One NIC's claim on a key."""

    attachment: str
    fingerprint: str
    port: str


def lease_for(attachment: str, port: Port, mac: str, *, by_owner: bool = True) -> Lease:
    """Return a NIC's lease. It differs after a replug and, `by_owner`, once it changes hands."""
    owner = (port.instance, port.project) if by_owner else ()
    identity = ascii((attachment, port.name, port.plug_id, *owner, mac))
    return Lease(attachment, hashlib.sha256(identity.encode()).hexdigest()[:16], port.name)


class MetaPool:
    """The keys, held and free. `connected` returns those that have a connection."""

    def __init__(
        self,
        keys: range,
        connected: Callable[[], Collection[int]],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.issued = 0  # how many keys, from the first on, have ever been used
        self._keys, self._connected, self._clock = keys, connected, clock
        self._by_attachment: dict[str, dict[Lease, int]] = {}
        self._freed_at: dict[int, float] = {}  # oldest first

    def restore(self, leases: Mapping[int, Lease], issued: int) -> None:
        """Start from what was stored. Any other key that was used may have been freed just now."""
        for key, lease in leases.items():
            self._by_attachment.setdefault(lease.attachment, {})[lease] = key
        highest = max(leases, default=self._keys.start - 1)
        self.issued = min(max(issued, highest + 1 - self._keys.start), len(self._keys))
        held, now = self.keys(), self._clock()
        self._freed_at = {key: now for key in self._keys[: self.issued] if key not in held}

    def attachments(self) -> set[str]:
        return set(self._by_attachment)

    def keys(self) -> set[int]:
        return {key for leases in self._by_attachment.values() for key in leases.values()}

    def held(self, attachment: str, among: Collection[Lease] | None = None) -> dict[Lease, int]:
        keys = self._by_attachment.get(attachment, {})
        return dict(keys) if among is None else {each: keys[each] for each in among if each in keys}

    def take(self, leases: Sequence[Lease]) -> None:
        """Give a key to each of `leases` that has none, for as long as there are any."""
        lacking = [it for it in leases if it not in self._by_attachment.get(it.attachment, ())]
        keys = list(self._keys[self.issued : self.issued + len(lacking)])
        reused = self._reusable()[: len(lacking) - len(keys)] if len(keys) < len(lacking) else []
        self.issued += len(keys)
        for lease, key in zip(lacking, keys + reused, strict=False):
            self._freed_at.pop(key, None)
            self._by_attachment.setdefault(lease.attachment, {})[lease] = key

    def rename(self, old: Lease, new: Lease) -> None:
        """Pass a key, if `old` has one, to another lease of the same attachment."""
        if old in (leases := self._by_attachment.get(old.attachment, {})) and new not in leases:
            leases[new] = leases.pop(old)

    def free(self, lease: Lease) -> None:
        """Take back a key, once its lease has no flows."""
        self._freed_at[self._by_attachment[lease.attachment].pop(lease)] = self._clock()
        if not self._by_attachment[lease.attachment]:
            del self._by_attachment[lease.attachment]

    def _reusable(self) -> list[int]:
        latest = self._clock() - QUARANTINE_S
        rested = [key for key, freed_at in self._freed_at.items() if freed_at <= latest]
        connected = set(self._connected()) if rested else set()
        return [key for key in rested if key not in connected]


def labels(meta: MetaRange, leases: Mapping[Lease, int]) -> dict[str, str]:
    """Return the external ids that store these leases, each of which is given with its key."""
    return {
        _LEASE + meta.ipv4(key): " ".join([FORMAT, meta.mac(key), *lease])
        for lease, key in leases.items()
    }


def issued_label(meta: MetaRange, issued: int) -> dict[str, str]:
    return {_ISSUED: f"{FORMAT} {meta} {issued}"}


def read_issued(meta: MetaRange, external_ids: Mapping[str, str]) -> int | None:
    """Return how many keys were used; None if nothing is stored for this range and format."""
    number = external_ids.get(_ISSUED, "").removeprefix(f"{FORMAT} {meta} ")
    return int(number) if number.isascii() and number.isdecimal() and len(number) < 6 else None


def read_leases(meta: MetaRange, links: Iterable[Mapping[str, str]]) -> dict[int, Lease]:
    """Return the leases by key. What is garbled, or stored twice, is nobody's."""
    found: dict[int, list[Lease]] = {}
    for external_ids in links:
        for name, text in external_ids.items():
            key = meta.key_of(name.removeprefix(_LEASE)) if name.startswith(_LEASE) else None
            words = text.split(" ", 4)
            if key and len(words) == 5 and words[:2] == [FORMAT, meta.mac(key)]:
                found.setdefault(key, []).append(Lease(*words[2:]))
    return {key: leases[0] for key, leases in found.items() if len(leases) == 1}
