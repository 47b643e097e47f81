"""Whose a tap is, by the instance files: a NIC names it, or its MAC is made from the NIC's."""

from __future__ import annotations

from ovn_metadata.host.kernel.links import Link
from ovn_metadata.source.links.plan import Claim
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Nic


def tap_mac(guest_mac: str) -> str:
    """Return the MAC that libvirt gives a NIC's tap. The guest cannot change it."""
    return ("fa" if guest_mac.startswith("fe") else "fe") + guest_mac[2:]


def _has_only_a_mac(nic: Nic) -> bool:
    return not (nic.port or nic.macvtap or nic.tap)


def claim(directory: InstanceDirectory, link: Link, was_served: bool) -> Claim | None:
    # A domain's taps are those that libvirt names, whatever its file says.
    if (named := directory.by_tap(link.name)) and not named.domain_id:
        return Claim(named, next(nic.mac for nic in named.nics if nic.tap == link.name))
    if directory.claimants(("tap", link.name)) and not named:
        return Claim(None, link.mac, directory.why_pending(("tap", link.name)), is_pending=True)
    if directory.ask_libvirt:
        return None  # the MAC may be in the file of a deleted domain
    fitting = [
        (instance, nic.mac)
        for instance in directory.with_mac(link.mac)
        for nic in instance.nics
        if _has_only_a_mac(nic) and tap_mac(nic.mac) == link.mac
    ]
    return Claim.of([each for each, _ in fitting], fitting[0][1], rank=()) if fitting else None
