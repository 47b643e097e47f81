"""Decides whose each link is, given what the instances claim. No I/O."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.datapath.redirect.link_types import attachment_id
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.model import Attachment, Port, Unservable
from ovn_metadata.store.instance import Instance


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
        """Return the claim of the instances that have a NIC which fits the link's MAC."""
        if why_pending := next((each.refusal for each in owners if each.refusal), ""):
            return cls(None, mac, why_pending, is_pending=True, rank=rank)
        if len(owners) > 1:
            refusal = f"a NIC in {owners[0].file} and one in {owners[1].file} both fit its MAC"
            return cls(None, mac, refusal, is_pending=True, rank=rank)
        return cls(owners[0], mac, rank=rank)


def attachment(link: Link, claims: Mapping[Link, Claim], first_mac: str | None) -> Attachment:
    """`claims` has all links with this one's MAC; `first_mac` is that with which it was served."""
    claim = claims[link]
    refusal = claim.refusal
    if claim.rank is not None:
        rivals = (
            f"{other.name} has the same MAC"
            for other, theirs in claims.items()
            if other != link and theirs.rank is not None and theirs.rank >= claim.rank
        )
        refusal = refusal or next(rivals, "")
        if first_mac not in (None, link.mac):  # libvirt lets a trusted guest do that
            refusal = f"its MAC has changed from {first_mac} to {link.mac}"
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
    return Attachment(attachment_id(link.ifindex), (port,))
