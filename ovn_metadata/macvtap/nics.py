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
from ovn_metadata.host.kernel import links, rtnetlink
from ovn_metadata.host.kernel.links import Link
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
    with rtnetlink.session("list the macvtap links") as route:
        return list(filter(plan.is_ours, links.of_kind(route, "macvtap")))


def create(instance: Instance, nics: Sequence[Wanted]) -> list[Link]:
    """Make all of `nics` or none, in place of what an earlier run of the instance left."""
    with rtnetlink.session(f"make the NICs of {instance.name}") as route:
        present = links.every(route)
        lowers = [_lower_of(route, each) for each in nics]
        stale = plan.in_the_way(instance, nics, present)
        require_unheld(stale, "end that guest first")
        plan.check(nics, lowers, _without(stale, present))
        remove(stale)
        names = plan.free_names(_without(stale, present))
        with contextlib.ExitStack() as undo:
            undo.callback(_remove_unfinished)
            made = []
            for each, lower in zip(nics, lowers, strict=True):
                link = _add(route, each, lower, names)
                undo.callback(remove, [link])
                made.append(_finish(route, link, each, instance))
            undo.pop_all()
        return made


def remove(macvtaps: Sequence[Link]) -> None:
    """Remove those that still exist. The kernel gives a passthru link its MAC back."""
    with rtnetlink.session("remove a macvtap link") as route:
        for link in macvtaps:
            now = links.get(route, link.ifindex)
            if now and plan.is_ours(now):
                links.delete(route, now)


def unheld(macvtaps: Sequence[Link]) -> list[Link]:
    holders = device.holders(macvtaps)
    return [link for link in macvtaps if not holders[link.ifindex]]


def require_unheld(macvtaps: Sequence[Link], advice: str) -> None:
    holders = device.holders(macvtaps)
    for link in macvtaps:
        if pids := holders[link.ifindex]:
            raise Error(
                f"{link.name} with MAC {link.mac} is in use by a running guest, process "
                f"{pids[0]}; {advice}"
            )


def _remove_unfinished() -> None:
    remove([link for link in ours() if not link.instance])


def _without(stale: Sequence[Link], present: Sequence[Link]) -> list[Link]:
    """Return the links as they will be, less those whose MAC is on loan from a stale one."""
    lenders = [link for link in stale if link.mode == "passthru"]
    return [
        link
        for link in present
        if link not in stale
        and not any(
            link.mac == lender.mac and lender.lower in (link.ifindex, link.lower)
            for lender in lenders
        )
    ]


def _lower_of(route: Any, each: Wanted) -> Link:
    if lower := links.get(route, each.lower):
        return lower
    raise Error(
        f"cannot make NIC {each.nic.mac}: its lower link {each.lower} does not exist; "
        "'ip link' lists those that do"
    )


def _add(route: Any, each: Wanted, lower: Link, names: Iterator[str]) -> Link:
    while True:
        name = next(names)
        try:
            route.link(
                "add",
                ifname=name,
                kind="macvtap",
                link=lower.ifindex,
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
            return _require(route, name)


def _finish(route: Any, link: Link, each: Wanted, instance: Instance) -> Link:
    # While no guest holds the link, the host would speak on it, with the guest's MAC and so with
    # the guest's link-local address.
    with contextlib.suppress(OSError):  # a host without IPv6
        Path("/proc/sys/net/ipv6/conf", link.name, "disable_ipv6").write_text("1")
    route.link(
        "set",
        index=link.ifindex,
        flags=rtnetlink.IFF_NOARP,
        change=rtnetlink.IFF_NOARP,
        mtu=each.nic.mtu or link.mtu,
    )
    try:
        # Passthru mode ignores the MAC at creation, and passes it down only while it is up.
        route.link("set", index=link.ifindex, state="up")
        if link.mac != each.nic.mac:
            route.link("set", index=link.ifindex, address=each.nic.mac)
    except NetlinkError as error:
        reason = (
            _REFUSALS[error.code] if error.code == errno.EADDRINUSE else os.strerror(error.code)
        )
        raise HostError(f"cannot bring NIC {each.nic.mac} up on {each.lower}: {reason}") from error
    # The mark comes last, for it tells the agent that the link is as it should be.
    route.link("set", index=link.ifindex, ifalias=links.NIC_MARK + instance.id, group=0)
    return _require(route, link.ifindex)


def _require(route: Any, which: int | str) -> Link:
    if link := links.get(route, which):
        return link
    raise HostError(f"someone removed the new macvtap link {which}")
