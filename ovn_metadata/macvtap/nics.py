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
    with open(os.open(_LOCK, os.O_RDONLY | os.O_CREAT, 0o600), "rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def ours() -> list[Link]:
    with netlink.Socket() as route:
        return list(filter(plan.is_ours, route.links()))


def lower_of(link: Link) -> Link | None:
    with netlink.Socket() as route:
        return None if link.lower_is_elsewhere else route.link(link.lower)


def create(instance: Instance, nics: Sequence[Wanted]) -> list[Link]:
    """Make all of `nics` or none, in place of what an earlier run of the instance left."""
    macs = {each.nic.mac for each in nics}

    def is_in_the_way(link: Link) -> bool:
        return plan.is_ours(link) and (link.instance in ("", instance.id) or link.mac in macs)

    with netlink.Socket() as route:
        present, lowers = route.links(), [_named_lower(route, each) for each in nics]
        stale = list(filter(is_in_the_way, present))
        require_unheld(stale, "end that guest first")
        plan.check(nics, lowers, present, stale)
        remove(stale)
        try:
            return [_make(route, instance, *pair) for pair in zip(nics, lowers, strict=True)]
        except BaseException:
            remove(list(filter(is_in_the_way, ours())))
            raise


def remove(macvtaps: Sequence[Link]) -> None:
    """Remove those that still exist. The kernel gives a passthru link its MAC back."""
    with netlink.Socket() as route:
        for link in macvtaps:
            if (now := route.link(link.ifindex)) and plan.is_ours(now):
                route.delete_links([link.ifindex])


def unheld(macvtaps: Sequence[Link]) -> list[Link]:
    return [link for link, pids in device.holders(macvtaps).items() if not pids]


def require_unheld(macvtaps: Sequence[Link], advice: str) -> None:
    for link, pids in device.holders(macvtaps).items():
        if pids:
            raise Error(
                f"{link.name} with MAC {link.mac} is in use by a running guest, process "
                f"{pids[0]}; {advice}"
            )


def _named_lower(route: netlink.Socket, each: Wanted) -> Link:
    if lower := len(each.lower.encode()) < 16 and route.link(each.lower):
        return lower
    raise Error(
        f"cannot make NIC {each.nic.mac}: its lower link {each.lower} does not exist; "
        "'ip link' lists those that do"
    )


def _make(route: netlink.Socket, instance: Instance, each: Wanted, lower: Link) -> Link:
    """Create a link. The kernel gives it the first free name, and it is the only unfinished one."""
    settings = {"macvtap_mode": each.mode, "address": each.nic.mac, "group": plan.UNFINISHED_GROUP}
    settings |= {"num_tx_queues": each.queues, "num_rx_queues": each.queues}
    try:
        with IPRoute(groups=0) as creator:
            creator.link("add", ifname="vtap%d", kind="macvtap", link=lower.ifindex, **settings)
    except NetlinkError as error:
        reason = _REFUSALS.get(error.code, os.strerror(error.code))
        raise HostError(f"cannot make NIC {each.nic.mac} on {lower.name}: {reason}") from error
    if not (link := next((link for link in ours() if not link.instance), None)):
        raise HostError(f"someone removed the new macvtap link on {lower.name}")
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
        cause = _REFUSALS[error.errno] if error.errno == errno.EADDRINUSE else error.strerror
        raise HostError(f"cannot bring NIC {each.nic.mac} up on {each.lower}: {cause}") from error
    if not (made := route.link(link.ifindex)):
        raise HostError(f"someone removed the new macvtap link {link.name}")
    return made
