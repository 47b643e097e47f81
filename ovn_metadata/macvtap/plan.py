"""Decides which links an instance needs, and whether the host has room for them. No I/O."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ovn_metadata import config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.store.instance import Instance, Nic

NAME_PREFIX = "vtap"
# A link cannot be given an alias as it is created, but it can be put in a group. It stays in this
# one only until it has its alias, so a crash in between leaves a link that is provably ours.
UNFINISHED_GROUP = 0x69FEA9FE


@dataclass(frozen=True)
class Wanted:
    nic: Nic
    lower: str
    mode: str
    queues: int
    vhost: bool | None


def is_ours(link: Link) -> bool:
    return link.kind == "macvtap" and (bool(link.instance) or link.group == UNFINISHED_GROUP)


def wanted(instance: Instance, defaults: config.Macvtap) -> list[Wanted]:
    """Return an instance's macvtap NICs, with the defaults filled in."""
    nics = [
        Wanted(
            nic,
            own.link or defaults.default_link,
            own.mode or defaults.default_mode,
            own.queues,
            own.vhost,
        )
        for nic in instance.nics
        if (own := nic.macvtap)
    ]
    if not nics:
        raise InputError(
            f"{instance.file}: instance {instance.name} has no macvtap NIC; give a "
            "NIC a line such as 'macvtap: {link: eth0}'"
        )
    for each in nics:
        if not each.lower:
            raise InputError(
                f"{instance.file}: NIC {each.nic.mac} names no lower link; set its "
                "macvtap.link, or default_link in [macvtap]"
            )
    return nics


def in_the_way(instance: Instance, nics: Sequence[Wanted], links: Sequence[Link]) -> list[Link]:
    """Return our links that must go before these NICs are made."""
    macs = {each.nic.mac for each in nics}
    return [
        link
        for link in links
        if is_ours(link) and (link.instance in ("", instance.id) or link.mac in macs)
    ]


def check(nics: Sequence[Wanted], lowers: Sequence[Link], staying: Sequence[Link]) -> None:
    """Raise unless each NIC can be made on its lower link, beside the links that are staying."""
    for each, lower in zip(nics, lowers, strict=True):
        what = f"cannot make NIC {each.nic.mac} on {lower.name}"
        if lowers.count(lower) > 1 and each.mode == "passthru":
            raise InputError(
                f"{what}: a passthru link takes one device, and the instance has another NIC on it"
            )
        if obstacle := next(_obstacles(each, lower, staying), ""):
            raise Error(f"{what}: {obstacle}")


def _obstacles(each: Wanted, lower: Link, staying: Sequence[Link]) -> Iterator[str]:
    for link in staying:
        if link.kind in ("macvtap", "macvlan") and link.is_on(lower):
            if link.mode == "passthru":
                yield f"{_describe(link)} has it in passthru mode, which allows no second device"
            elif each.mode == "passthru":
                yield f"passthru mode needs it alone, and {_describe(link)} is on it"
    for link in staying:
        # A passthru device shares its MAC with the lower link, and so with that link's VLANs.
        is_shared = each.mode == "passthru" and (link == lower or link.is_on(lower))
        if link.mac == each.nic.mac and not is_shared and not _has_borrowed(link, staying):
            yield f"the MAC is in use by {_describe(link)}"
    for master in (link for link in staying if link.ifindex == lower.master and link.kind != "vrf"):
        yield f"it is a port of {master.name}; use that as the lower link"
    if each.nic.mtu and each.nic.mtu > lower.mtu:
        yield f"its MTU is {lower.mtu}, and the NIC's is {each.nic.mtu}"


def _has_borrowed(link: Link, staying: Sequence[Link]) -> bool:
    """A passthru device lends its MAC to the lower link. Name the device, not that link."""
    return any(upper.mode == "passthru" and upper.is_on(link) for upper in staying)


def _describe(link: Link) -> str:
    return f"{link.name} (instance {link.instance})" if link.instance else link.name


def free_names(links: Sequence[Link]) -> Iterator[str]:
    taken = {link.name for link in links}
    names = (f"{NAME_PREFIX}{number}" for number in itertools.count())
    return (name for name in names if name not in taken)
