"""Whose a macvtap link is, by the instance files: it has its guest's MAC."""

from __future__ import annotations

from ovn_metadata.host.kernel.links import Link
from ovn_metadata.source.links.plan import Claim
from ovn_metadata.store.directory.instances import InstanceDirectory


def claim(directory: InstanceDirectory, link: Link, was_served: bool) -> Claim | None:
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
