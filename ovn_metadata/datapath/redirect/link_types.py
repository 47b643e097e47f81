"""How a macvtap and a tap differ: chiefly, in which direction the guest's frames pass."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ovn_metadata.datapath.redirect import bpf
from ovn_metadata.dhcp.lease import Lease
from ovn_metadata.errors import HostError
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.host.kernel.netlink import Filter
from ovn_metadata.model import Attachment


@dataclass(frozen=True)
class GuestLink(Attachment):
    """A tap or a macvtap. It has one port."""

    lease: Lease | None = None  # with one, the link's DHCP comes to us


class Wired(NamedTuple):
    """An attachment that the driver has connected."""

    attachment: GuestLink
    link: Link
    outer: int  # the index of its veth


class LinkType(NamedTuple):
    """What the datapath of one kind of link needs to know of it."""

    datapath: str
    kind: str  # as the kernel calls it
    from_guest: str  # tc's hooks
    to_guest: str
    families: tuple[str, ...]  # of the fence's tables
    drops: tuple[Filter, ...]  # with these alone a guest has no metadata, nor any from a stranger

    @property
    def namespace(self) -> str:
        return f"ovn-metadata-{self.datapath}"

    def filters(self, link: int, veth: int, has_lease: bool) -> list[tuple[int, list[Filter]]]:
        """Return for our veth, and then for the guest's link: its index and filters."""
        program = bpf.REQUESTS_AND_DHCP if has_lease else bpf.REQUESTS
        requests = Filter(self.from_guest, 169, program, ("egress", veth))
        replies = Filter("ingress", 169, bpf.EVERYTHING, (self.to_guest, link))
        return [(veth, [replies]), (link, [*self.drops, requests])]


MACVTAP = LinkType(
    "macvtap",
    "macvtap",
    from_guest="egress",
    to_guest="ingress",
    families=("netdev",),
    drops=(
        Filter("egress", 254, bpf.DROP_METADATA),
        Filter("ingress", 254, bpf.DROP_METADATA_UNLESS_REDIRECTED),
    ),
)
# Nothing filters what a tap's guest receives. A stranger sees no request that it could answer.
TAP = LinkType(
    "tap",
    "tun",
    from_guest="ingress",
    to_guest="egress",
    families=("bridge", "inet"),
    drops=(Filter("ingress", 254, bpf.DROP_METADATA),),
)
BY_DATAPATH = {each.datapath: each for each in (MACVTAP, TAP)}


def named(datapath: str) -> LinkType:
    if isinstance(datapath, str) and datapath in BY_DATAPATH:
        return BY_DATAPATH[datapath]
    raise HostError(f"{datapath!r} is not a type of link")


# libvirt sets a bandwidth limit by deleting a link's qdiscs and adding its own, one command at a
# time. It fails if ours comes in between, so we leave it this long.
LIBVIRT_SETTLES_S = 0.5


def attachment_id(index: int) -> str:
    """A name could be another link's by now."""
    return f"if{index}"


def ifindex(attachment: str) -> int:
    return int(attachment.removeprefix("if"))
