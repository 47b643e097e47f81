"""Decides whose each link is by the instance files, and which of several claims wins. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.datapath.redirect.link_types import GuestLink, attachment_id
from ovn_metadata.dhcp import lease
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.model import Attachment, Port, Unservable
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance, one_per_mac


class Claim(NamedTuple):
    """What is known of one link's guest."""

    instance: Instance | None
    mac: str  # the guest's, to which replies are sent
    refusal: str = ""  # why there is no instance, or why the link is not to be taken for it
    is_pending: bool = False  # the refusal may pass
    # If it rests on the link's MAC: how well it is proven. Of links with one MAC, the best counts.
    rank: tuple[bool, ...] | None = None

    @classmethod
    def of(cls, owners: Sequence[Instance], mac: str, rank: tuple[bool, ...]) -> Claim:
        """Return the claim of the instances that have a NIC that matches the link's MAC."""
        if why_pending := next((each.refusal for each in owners if each.refusal), ""):
            return cls(None, mac, why_pending, is_pending=True, rank=rank)
        if len(owners) > 1:
            refusal = f"a NIC in {owners[0].file} and one in {owners[1].file} both match its MAC"
            return cls(None, mac, refusal, is_pending=True, rank=rank)
        return cls(owners[0], mac, rank=rank)


def tap_mac(guest_mac: str) -> str:
    """Return the MAC that libvirt gives a NIC's tap. The guest cannot change it."""
    return ("fa" if guest_mac.startswith("fe") else "fe") + guest_mac[2:]


def claim_tap(directory: InstanceDirectory, link: Link) -> Claim | None:
    """Return the claim of a NIC that names the tap, or from whose MAC the tap's is made."""
    # A domain's taps are those that libvirt names, whatever its file says.
    if (named := directory.by_tap(link.name)) and not named.domain_id:
        return Claim(named, next(nic.mac for nic in named.nics if nic.tap == link.name))
    if directory.claimants(("tap", link.name)) and not named:
        return Claim(None, link.mac, directory.why_pending(("tap", link.name)), is_pending=True)
    if directory.ask_libvirt:
        return None  # the MAC may be in the file of a deleted domain
    matching = {  # a virtio NIC and the VF that it stands in for have one MAC
        (instance.file, nic.mac): instance
        for instance in directory.with_mac(link.mac)
        for nic in instance.nics
        if not (nic.port or nic.macvtap or nic.tap) and tap_mac(nic.mac) == link.mac
    }
    return next((Claim.of(list(matching.values()), mac, rank=()) for _, mac in matching), None)


def claim_macvtap(directory: InstanceDirectory, link: Link, was_served: bool) -> Claim | None:
    """Return the claim of the NICs that have the link's MAC."""
    if directory.ask_libvirt and not link.instance:
        return None  # the MAC may be in the file of a deleted domain
    # A file need not say how a NIC is attached if another program, such as libvirt, does that.
    owners = [
        instance
        for instance in directory.with_mac(link.mac)
        if any(nic.mac == link.mac and not nic.port for nic in instance.nics)
    ]
    if declared := directory.by_mac(link.mac):
        owners = [declared]
    if not owners:
        return None
    found = Claim.of(owners, link.mac, rank=(bool(link.instance), was_served, link.up))
    if not found.refusal and link.instance not in ("", owners[0].id):
        refusal = f"it was made for instance {link.instance}, but its MAC is now {owners[0].id}'s"
        return found._replace(refusal=refusal)
    return found


def attachment(
    link: Link,
    claims: Mapping[Link, Claim],
    first_macs: Mapping[int, str],
    answers_dhcp: bool,
    had_lease: bool,
) -> Attachment:
    """Return the attachment of a link. `claims` has all links with its MAC."""

    def has_first_mac(each: Link) -> bool:  # libvirt lets a trusted guest change it
        return first_macs.get(each.ifindex, each.mac) == each.mac

    claim = claims[link]
    refusal = claim.refusal
    if claim.rank is not None:
        rivals = (
            f"{other.name} has the same MAC"
            for other, theirs in claims.items()
            if other != link and has_first_mac(other)
            if theirs.rank is not None and theirs.rank >= claim.rank
        )
        refusal = refusal or next(rivals, "")
        if not has_first_mac(link):
            refusal = f"its MAC has changed from {first_macs[link.ifindex]} to {link.mac}"
    owner = None if refusal else claim.instance
    port = Port(
        link.name,
        owner.id if owner else link.instance,
        owner.project if owner else "",
        plug_id=str(link.ifindex),
        macs=(claim.mac,),
        refusal=refusal,
        is_pending=claim.is_pending and refusal == claim.refusal,
    )
    if link.mode == "source":  # there, a frame from the wire can look like one of our replies
        problem = f"{link.name} is in source mode, which is not served"
        return Unservable(attachment_id(link.ifindex), (port,), problem)
    nics = [nic for nic in one_per_mac(owner.nics if owner else ()) if nic.mac == claim.mac]
    leased = lease.WITHHELD if port.is_pending and had_lease else nics and lease.of(nics[0])
    return GuestLink(attachment_id(link.ifindex), (port,), (answers_dhcp and leased) or None)
