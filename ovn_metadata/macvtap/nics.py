"""Makes and removes macvtap links. Whoever changes them holds `lock`."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pyroute2 import NetlinkError

from ovn_metadata.errors import Error, HostError
from ovn_metadata.host import rtnetlink
from ovn_metadata.host.rtnetlink import Link
from ovn_metadata.macvtap import device, plan
from ovn_metadata.macvtap.plan import Wanted
from ovn_metadata.store.instance import Instance

# Not below state_path: commands with different config files still share the host's links.
_LOCK = "/run/ovn-metadata-macvtap.lock"
_NO_ETHERNET = "it is no Ethernet link, or cannot carry macvtap devices"
_REFUSALS = {
    errno.EBUSY: "it belongs to a bridge, a bond, Open vSwitch or an ipvlan device",
    errno.EADDRINUSE: "the MAC is in use on it, perhaps in another namespace",
    errno.EINVAL: f"{_NO_ETHERNET}, or passthru mode conflicts with a device in another namespace",
    errno.EOPNOTSUPP: "the kernel has no macvtap module",
}


@contextlib.contextmanager
def lock() -> Iterator[None]:
    if not device.sees_all_processes():
        raise Error(
            "changing macvtap NICs needs root, which alone can tell whether a guest "
            "holds one open; run this with sudo"
        )
    descriptor = os.open(_LOCK, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def ours() -> list[Link]:
    with rtnetlink.session("list the macvtap links") as netlink:
        return list(filter(plan.is_ours, rtnetlink.links(netlink, "macvtap")))


def create(instance: Instance, nics: Sequence[Wanted]) -> list[Link]:
    """Make all of `nics` or none, in place of what an earlier run of the instance left."""
    with rtnetlink.session(f"make the NICs of {instance.name}") as netlink:
        links = rtnetlink.links(netlink)
        lowers = [_lower_of(netlink, each) for each in nics]
        stale = plan.in_the_way(instance, nics, links)
        require_unheld(stale, "end that guest first")
        plan.check(nics, lowers, _without(stale, links))
        remove(stale)
        names = plan.free_names(_without(stale, links))
        with contextlib.ExitStack() as undo:
            undo.callback(_remove_unfinished)
            made = []
            for each, lower in zip(nics, lowers, strict=True):
                link = _add(netlink, each, lower, names)
                undo.callback(remove, [link])
                made.append(_finish(netlink, link, each, instance))
            undo.pop_all()
        return made


def remove(links: Sequence[Link]) -> None:
    """Remove those of `links` that still exist. The kernel gives a passthru link its MAC back."""
    with rtnetlink.session("remove a macvtap link") as netlink:
        for link in links:
            now = rtnetlink.find(netlink, link.index)
            if now and plan.is_ours(now):
                rtnetlink.delete(netlink, now)


def unheld(links: Sequence[Link]) -> list[Link]:
    holders = device.holders(links)
    return [link for link in links if not holders[link.index]]


def require_unheld(links: Sequence[Link], advice: str) -> None:
    holders = device.holders(links)
    for link in links:
        if pids := holders[link.index]:
            raise Error(
                f"{link.name} with MAC {link.mac} is in use by a running guest, process "
                f"{pids[0]}; {advice}"
            )


def _remove_unfinished() -> None:
    remove([link for link in ours() if not link.instance])


def _without(stale: Sequence[Link], links: Sequence[Link]) -> list[Link]:
    """Return the links as they will be, less those whose MAC is on loan from a stale one."""
    lenders = [link for link in stale if link.mode == "passthru"]
    return [
        link
        for link in links
        if link not in stale
        and not any(
            link.mac == lender.mac and lender.lower in (link.index, link.lower)
            for lender in lenders
        )
    ]


def _lower_of(netlink: Any, each: Wanted) -> Link:
    if lower := rtnetlink.find(netlink, each.lower):
        return lower
    raise Error(
        f"cannot make NIC {each.nic.mac}: its lower link {each.lower} does not exist; "
        "'ip link' lists those that do"
    )


def _add(netlink: Any, each: Wanted, lower: Link, names: Iterator[str]) -> Link:
    while True:
        name = next(names)
        try:
            netlink.link(
                "add",
                ifname=name,
                kind="macvtap",
                link=lower.index,
                macvtap_mode=each.mode,
                address=each.nic.mac,
                group=plan.UNFINISHED_GROUP,
                num_tx_queues=each.queues,
                num_rx_queues=each.queues,
            )
        except NetlinkError as error:
            if error.code != errno.EEXIST:  # else someone has just taken the name
                raise HostError(
                    f"cannot make NIC {each.nic.mac} on {lower.name}: "
                    f"{_REFUSALS.get(error.code, os.strerror(error.code))}"
                ) from error
        else:
            return _require(netlink, name)


def _finish(netlink: Any, link: Link, each: Wanted, instance: Instance) -> Link:
    # While no guest holds the link, the host would speak on it, with the guest's MAC and so with
    # the guest's link-local address.
    with contextlib.suppress(OSError):  # a host without IPv6
        Path("/proc/sys/net/ipv6/conf", link.name, "disable_ipv6").write_text("1")
    netlink.link(
        "set",
        index=link.index,
        flags=rtnetlink.IFF_NOARP,
        change=rtnetlink.IFF_NOARP,
        mtu=each.nic.mtu or link.mtu,
    )
    try:
        # Passthru mode ignores the MAC at creation, and passes it down only while it is up.
        netlink.link("set", index=link.index, state="up")
        if link.mac != each.nic.mac:
            netlink.link("set", index=link.index, address=each.nic.mac)
    except NetlinkError as error:
        reason = (
            _REFUSALS[error.code] if error.code == errno.EADDRINUSE else os.strerror(error.code)
        )
        raise HostError(f"cannot bring NIC {each.nic.mac} up on {each.lower}: {reason}") from error
    # The mark comes last, for it tells the agent that the link is as it should be.
    netlink.link("set", index=link.index, ifalias=rtnetlink.NIC_MARK + instance.id, group=0)
    return _require(netlink, link.index)


def _require(netlink: Any, which: int | str) -> Link:
    if link := rtnetlink.find(netlink, which):
        return link
    raise HostError(f"someone removed the new macvtap link {which}")
