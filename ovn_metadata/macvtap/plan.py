"""Decides which links an instance needs, and whether the host has room for them. No I/O."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovn_metadata import config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.store.instance import Instance, Nic

# A link cannot be given an alias as it is created, but it can be put in a group. It stays in this
# one only until it has its alias, so a crash in between leaves a link that is provably ours.
UNFINISHED_GROUP = 0x69FEA9FE


class Wanted(NamedTuple):
    nic: Nic
    lower: str
    mode: str
    queues: int
    vhost: bool | None


def is_ours(link: Link) -> bool:
    return link.kind == "macvtap" and (bool(link.instance) or link.group == UNFINISHED_GROUP)


def wanted(instance: Instance, defaults: config.Macvtap) -> list[Wanted]:
    """Return an instance's macvtap NICs, with the defaults filled in."""
    nics = []
    for nic in instance.nics:
        if own := nic.macvtap:
            lower, mode = own.link or defaults.default_link, own.mode or defaults.default_mode
            if not lower:
                raise InputError(
                    f"{instance.file}: NIC {nic.mac} names no lower link; set its "
                    "macvtap.link, or default_link in [macvtap]"
                )
            nics.append(Wanted(nic, lower, mode, own.queues, own.vhost))
    if not nics:
        raise InputError(
            f"{instance.file}: instance {instance.name} has no macvtap NIC; give a "
            "NIC a line such as 'macvtap: {link: eth0}'"
        )
    return nics


def check(
    nics: Sequence[Wanted], lowers: Sequence[Link], present: Sequence[Link], stale: Sequence[Link]
) -> None:
    """Raise unless each NIC can be made on its lower link, once the stale links have gone."""
    # A stale passthru device takes its MAC back from the lower link, and from that link's VLANs.
    lent = {(link.mac, link.lower) for link in stale if link.mode == "passthru"}
    staying = [
        link
        for link in present
        if link not in stale and lent.isdisjoint([(link.mac, link.ifindex), (link.mac, link.lower)])
    ]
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
        # If another's passthru device has lent the MAC to this link, name that device.
        lenders = (upper for upper in staying if upper.mode == "passthru" and upper.is_on(link))
        if link.mac == each.nic.mac and not is_shared and not any(lenders):
            yield f"the MAC is in use by {_describe(link)}"
    for master in (link for link in staying if link.ifindex == lower.master and link.kind != "vrf"):
        yield f"it is a port of {master.name}; use that as the lower link"
    if each.nic.mtu and each.nic.mtu > lower.mtu:
        yield f"its MTU is {lower.mtu}, and the NIC's is {each.nic.mtu}"


def _describe(link: Link) -> str:
    return f"{link.name} (instance {link.instance})" if link.instance else link.name
