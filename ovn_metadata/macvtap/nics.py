"""Makes and removes macvtap links. Whoever changes them holds `lock`."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Iterator, Sequence

from pyroute2 import IPRoute, NetlinkError

from ovn_metadata.errors import Error, HostError
from ovn_metadata.host.kernel import links, netlink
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
    with netlink.Socket() as route:
        return list(filter(plan.is_ours, route.links()))


def lower_of(link: Link) -> Link | None:
    with netlink.Socket() as route:
        return None if link.lower_is_elsewhere else route.link(link.lower)


def create(instance: Instance, nics: Sequence[Wanted]) -> list[Link]:
    """Make all of `nics` or none, in place of what an earlier run of the instance left."""
    with netlink.Socket() as route, contextlib.ExitStack() as undo:
        present, lowers = route.links(), [_named_lower(route, each) for each in nics]
        stale = plan.in_the_way(instance, nics, present)
        require_unheld(stale, "end that guest first")
        plan.check(nics, lowers, _without(stale, present))
        remove(stale)
        names, made = plan.free_names(_without(stale, present)), []
        undo.callback(lambda: remove([link for link in ours() if not link.instance]))
        for each, lower in zip(nics, lowers, strict=True):
            link = _require(route, _add(each, lower, names))
            undo.callback(remove, [link])
            made.append(_finish(route, link, each, instance))
        undo.pop_all()
    return made


def remove(macvtaps: Sequence[Link]) -> None:
    """Remove those that still exist. The kernel gives a passthru link its MAC back."""
    with netlink.Socket() as route:
        for link in macvtaps:
            if (now := route.link(link.ifindex)) and plan.is_ours(now):
                route.delete_links([link.ifindex])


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


def _named_lower(route: netlink.Socket, each: Wanted) -> Link:
    if lower := len(each.lower.encode()) < 16 and route.link(each.lower):
        return lower
    raise Error(
        f"cannot make NIC {each.nic.mac}: its lower link {each.lower} does not exist; "
        "'ip link' lists those that do"
    )


def _add(each: Wanted, lower: Link, names: Iterator[str]) -> str:
    """Create a link under the first name that is still free, and return that."""
    settings = {"macvtap_mode": each.mode, "address": each.nic.mac, "group": plan.UNFINISHED_GROUP}
    settings |= {"num_tx_queues": each.queues, "num_rx_queues": each.queues}
    with IPRoute(groups=0) as route:
        while True:
            try:
                name = next(names)
                route.link("add", ifname=name, kind="macvtap", link=lower.ifindex, **settings)
                return name
            except NetlinkError as error:
                if error.code != errno.EEXIST:
                    reason = _REFUSALS.get(error.code, os.strerror(error.code))
                    message = f"cannot make NIC {each.nic.mac} on {lower.name}: {reason}"
                    raise HostError(message) from error


def _finish(route: netlink.Socket, link: Link, each: Wanted, instance: Instance) -> Link:
    # While no guest holds the link, the host would speak on it, with the guest's MAC and so with
    # the guest's link-local address.
    with contextlib.suppress(OSError):  # /proc/sys is read-only in a container
        links.ensure_sysctls({f"ipv6/conf/{link.name}/disable_ipv6": 1})
    try:
        route.set_link(link.ifindex, arp=False, mtu=each.nic.mtu or link.mtu)
        # Passthru mode ignores the MAC at creation, and passes it down only while it is up.
        route.set_link(link.ifindex, up=True)
        route.ensure_link(link, mac=each.nic.mac)
        # The mark comes last, for it tells the agent that the link is as it should be.
        route.set_link(link.ifindex, alias=links.NIC_MARK + instance.id, group=0)
    except OSError as error:
        reason = _REFUSALS[error.errno] if error.errno == errno.EADDRINUSE else error.strerror
        raise HostError(f"cannot bring NIC {each.nic.mac} up on {each.lower}: {reason}") from error
    return _require(route, link.ifindex)


def _require(route: netlink.Socket, which: int | str) -> Link:
    if link := route.link(which):
        return link
    raise HostError(f"someone removed the new macvtap link {which}")
