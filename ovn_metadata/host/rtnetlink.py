"""Links as the kernel reports them, for the macvtap commands and datapath. Anyone may read them."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyroute2 import IPRoute, NetlinkError
from pyroute2.netlink import NLM_F_DUMP, NLM_F_REQUEST
from pyroute2.netlink.rtnl import RTM_GETLINK
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from ovn_metadata.errors import HostError

IFF_UP, IFF_NOARP, IFF_LOWER_UP = 0x1, 0x80, 0x10000
_SEQUENCE = 1  # below those that pyroute2 gives its own requests

# The alias of a macvtap link that we made, followed by its instance's id. 1 is the version.
NIC_MARK = "ovn-metadata:1:instance:"


@dataclass(frozen=True)
class Link:
    index: int
    name: str
    kind: str
    mac: str
    mtu: int
    flags: int
    alias: str
    group: int
    master: int
    lower: int  # or a veth's peer; 0 if there is none
    lower_is_elsewhere: bool  # `lower` is an index in another namespace
    mode: str  # of a macvtap or a macvlan

    @property
    def is_up(self) -> bool:
        return bool(self.flags & IFF_UP)

    @property
    def has_carrier(self) -> bool:
        return bool(self.flags & IFF_LOWER_UP)

    @property
    def instance(self) -> str:
        """The instance that `ovn-metadata macvtap` made this link for, if it did."""
        is_marked = self.kind == "macvtap" and self.alias.startswith(NIC_MARK)
        return self.alias.removeprefix(NIC_MARK) if is_marked else ""

    def is_on(self, other: Link) -> bool:
        return self.lower == other.index != self.index and not self.lower_is_elsewhere


def parse(message: Any) -> Link:
    kind = message.get(("linkinfo", "kind")) or ""
    mode = ""
    if kind in ("macvtap", "macvlan"):
        details = message.get(("linkinfo", "data"))
        mode = details.get_attr("IFLA_MACVTAP_MODE") or details.get_attr("IFLA_MACVLAN_MODE")
    return Link(
        index=message["index"],
        name=str(message.get("ifname")),
        kind=kind,
        mac=message.get("address") or "",
        mtu=message.get("mtu"),
        flags=message["flags"],
        alias=str(message.get("ifalias") or ""),
        group=message.get("group") or 0,
        master=message.get("master") or 0,
        lower=message.get("link") or 0,
        lower_is_elsewhere=message.get("link_netnsid") is not None,
        mode=str(mode),
    )


def links(netlink: Any, kind: str = "") -> list[Link]:
    """Return all links, or those of one kind. The kernel filters: decoding is what costs."""
    request = ifinfmsg()
    if kind:
        request["attrs"] = [["IFLA_LINKINFO", {"attrs": [["IFLA_INFO_KIND", kind]]}]]
    netlink.put(request, RTM_GETLINK, NLM_F_REQUEST | NLM_F_DUMP, msg_seq=_SEQUENCE)
    replies = netlink.get(msg_seq=_SEQUENCE)
    # It does not filter by a kind whose module is not loaded.
    return [link for link in map(parse, replies) if kind in ("", link.kind)]


def find(netlink: Any, which: int | str) -> Link | None:
    """Return the link with this index or name."""
    try:
        key = "index" if isinstance(which, int) else "ifname"
        return parse(netlink.link("get", **{key: which})[0])
    except NetlinkError as error:
        if error.code != errno.ENODEV:
            raise
        return None


def delete(netlink: Any, link: Link) -> None:
    with tolerating(errno.ENODEV):
        netlink.link("del", index=link.index)


@contextlib.contextmanager
def tolerating(*codes: int) -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        if error.code not in codes:
            raise


@contextlib.contextmanager
def session(action: str) -> Iterator[Any]:
    """Yield a socket in this thread's namespace; a refusal becomes "cannot `action`: why"."""
    try:
        with IPRoute(groups=0) as netlink:
            yield netlink
    except NetlinkError as error:
        hint = "; run this as root" if error.code == errno.EPERM else ""
        raise HostError(f"cannot {action}: {os.strerror(error.code)}{hint}") from error


def site_id(index: int) -> str:
    """Return the id of a macvtap link's site. A name could be another link's by now."""
    return f"if{index}"


def site_index(site: str) -> int:
    return int(site.removeprefix("if"))
