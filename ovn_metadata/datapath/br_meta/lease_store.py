"""The leases as they are stored: in the external ids of our own ports on br-meta.

A lease is kept on the link by which its port's requests arrive:

    ovn-metadata:lease:100.100.0.2 = "1 fa:16:ee:00:00:02 <attachment> <fingerprint> <port>"

and tap-meta says how much of which range has been used:

    ovn-metadata:issued = "1 100.100.0.0/16,fa:16:ee:00:00:00 <number>"

The first word of each is the format.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.pool import Lease

FORMAT = "1"

_LEASE, _ISSUED = "ovn-metadata:lease:", "ovn-metadata:issued"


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
