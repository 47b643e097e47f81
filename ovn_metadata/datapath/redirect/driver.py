"""One namespace and one haproxy for a datapath's guests, and a veth pair for each of their NICs.

A guest is known by the link that its frames come from. Nothing in them is believed.
"""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Collection, Mapping, Sequence

from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.redirect import fence, link_types, nft, wiring
from ovn_metadata.datapath.redirect.link_types import GuestLink, Wired, attachment_id, ifindex
from ovn_metadata.datapath.redirect.namespace import Nic
from ovn_metadata.errors import HostError
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host import namespaces
from ovn_metadata.host.haproxy.haproxies import Haproxies
from ovn_metadata.host.kernel import netlink, netns
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.model import METADATA_IPV4, Finding
from ovn_metadata.system import watcher
from ovn_metadata.system.supervisor import Supervisor

LOG = logging.getLogger(__name__)

AUDIT_INTERVAL_S = 1
AUDIT_SHARE = 0.05  # of one core at most, however many NICs there are

# Attachments that stand for what no NIC needs any more: the namespace and haproxy, and the fence.
_COMMON, _FENCE = "common", "fence"


def _nic(attachment: GuestLink) -> Nic:
    return Nic(ifindex(attachment.id), attachment.ports[0].macs[0], attachment.lease)


def _link(index: int) -> Link | None:
    with netlink.Socket() as route:
        return route.link(index)


def _lease_hop(address: str, ages_s: Sequence[int | None] | None) -> Finding:
    if not address or not ages_s:
        cause = "the DHCP server does not answer" if address else "it is withheld"
        return Finding("DHCP lease", False, f"{cause}; the guest keeps an address that it has")
    given = (
        "not asked for since the agent started" if ages_s[0] is None else f"given {ages_s[0]} s ago"
    )
    return Finding("DHCP lease", True, f"{address}, with a route to {METADATA_IPV4}; {given}")


class RedirectDatapath:
    """The driver of the tap or the macvtap datapath."""

    batch_size = 32

    def __init__(self, name: str, parts: Parts, request_resync: RequestResync) -> None:
        link_type = link_types.named(name)
        self._name, self._namespace = name, link_type.namespace
        self._drift, self._request_resync = parts.drift, request_resync
        self._lock = threading.Lock()  # held to change `_on_host`, and while its last one goes
        self._on_host: set[str] = set()
        self._wired: dict[str, Wired] = {}
        self._settling: dict[str, float] = {}  # until when libvirt may be replacing its qdiscs
        self._has_drifted = False
        self._audited: int | None = None  # `Survey.foreign_changes` at the last audit
        self._haproxies = Haproxies(
            parts.config, self._namespace.__eq__, lambda _: self._resync_all()
        )
        self._fence = fence.Fence(link_type, parts, self._wired)
        self._auditor = watcher.Task(self._audit)
        self._dhcp = Supervisor("dhcp", self._ping_dhcp, self._replace_dhcp, 5, misses=(1, 2))
        self._dhcp_pid = 0
        if self._name in parts.config.datapaths:
            self._events = netlink.Events(tc=True)
            parts.drift.subscribe(self._namespace_drifted)
            parts.at_start.append(self._start)

    def _start(self) -> None:
        self._fence.start()
        watcher.Task(self._on_events).follow(self._events.fileno())
        self._auditor.wake()

    def _survey(self, nics: Sequence[Nic] | None, *, ask_dhcp: bool = False) -> wiring.Survey:
        return wiring.Survey(*wiring.survey(self._name, nics, ask_dhcp))

    def resync(self) -> set[str]:
        with self._lock:
            survey = self._survey(None)
            self._on_host.update(map(attachment_id, survey.wired))
            has_common = self._haproxies.resync() or self._namespace in netns.names()
            found = {_COMMON} if has_common and not self._on_host else set(self._on_host)
        return found | {_FENCE} if self._fence.is_left_over(survey.fence) else found

    def provision(self, attachments: Sequence[GuestLink]) -> Mapping[str, Provisioned | Exception]:
        with self._lock:
            self._on_host.update(attachment.id for attachment in attachments)
        with self._drift.changing(self._namespace):
            dhcp_pid, outcomes = wiring.wire(self._name, list(map(_nic, attachments)))
        self._follow_dhcp(dhcp_pid)
        started = ["haproxy"] if self._haproxies.start(self._namespace, scope=self._name) else []
        self._haproxies.confirm(self._namespace)
        results: dict[str, Provisioned | Exception] = {}
        for attachment, outcome in zip(attachments, outcomes, strict=True):
            [port] = attachment.ports
            link = _link(ifindex(attachment.id))
            if not link or "error" in outcome:
                self._wired.pop(attachment.id, None)
                # A link's filters go just before it does, which looks like drift, and is no fault.
                error = HostError(f"{port.name}: {outcome.get('error')}")
                results[attachment.id] = error if link else Provisioned({})
                continue
            self._wired[attachment.id] = Wired(attachment, link, outcome["outer"])
            entries = {Key(self._name, ip): Entry(port) for ip in nft.identities(link.ifindex)}
            is_lacking = attachment.lease and attachment.lease.address and not dhcp_pid
            failure = HostError("the DHCP server cannot be started") if is_lacking else None
            results[attachment.id] = Provisioned(entries, [*outcome["changes"], *started], failure)
        self._fence.refresh()
        return results

    def ready(self, attachments: Collection[str]) -> set[str]:
        if not self._haproxies.is_running(self._namespace):
            return set()
        return {
            attachment
            for attachment in attachments
            if (wired := self._wired.get(attachment))
            and all(
                (link := _link(index)) and link.has_carrier
                for index in (wired.link.ifindex, wired.outer)
            )
        }

    def remove(self, *attachments: str) -> None:
        if _FENCE in attachments:
            self._fence.remove()
        for attachment in attachments:
            self._wired.pop(attachment, None)
        self._fence.refresh()
        if links := set(attachments) - {_COMMON, _FENCE}:
            wiring.unwire(self._name, list(map(ifindex, links)))
        with self._lock:
            self._on_host.difference_update(attachments)
            if not self._on_host:
                self._drift.forget(self._namespace)
                self._haproxies.stop(self._namespace)
                wiring.unwire(self._name, None)
                namespaces.remove_namespaces([self._namespace])

    def inspect(self, attachment: GuestLink) -> list[Finding]:
        nic, name, link = _nic(attachment), attachment.ports[0].name, _link(ifindex(attachment.id))
        fault = f"{name} is down or gone"
        if link and link.up:
            fault = "" if link.has_carrier else f"{name} has no carrier"
        mode = f", in {link.mode} mode" if link and link.mode else ""
        survey = self._survey([nic], ask_dhcp=bool(nic.lease))
        [(of_filters, in_namespace)] = survey.faults
        identities = " and ".join(nft.identities(nic.ifindex))
        hops = [
            (f"{self._name} link", fault, f"{name} is up{mode}"),
            ("tc filters", of_filters, "they divert its requests, and keep them off the wire"),
            ("namespace", in_namespace, f"{self._namespace} knows it as {identities}"),
        ]
        return [
            *(Finding(hop, not fault, fault or fine) for hop, fault, fine in hops),
            *([_lease_hop(nic.lease.address, survey.lease_ages_s)] if nic.lease else []),
            self._haproxies.inspect(self._namespace),
        ]

    def _follow_dhcp(self, pid: int) -> None:
        """Supervise the DHCP server. A new one must be told of every lease."""
        if pid != self._dhcp_pid:
            self._dhcp.forget(self._dhcp_pid)
            self._dhcp_pid = pid
            self._replace_dhcp(pid, False)
            with contextlib.suppress(OSError):  # there is none, or it has ended already
                self._dhcp.follow(pid, f"the DHCP server of the {self._name} datapath", 1)

    def _ping_dhcp(self, pids: list[int]) -> list[int]:
        return pids if self._survey([], ask_dhcp=True).lease_ages_s is None else []

    def _replace_dhcp(self, _pid: int, is_hung: bool) -> None:
        if is_hung:
            wiring.unwire(self._name, None)
        for attachment, wired in self._wired.copy().items():
            if wired.attachment.lease:
                self._request_resync(attachment)

    def _resync_all(self) -> None:
        for attachment in list(self._wired):
            self._request_resync(attachment)

    def _on_events(self) -> None:
        if (events := self._events.take()) is None:
            self._fence.refresh()
            self._resync_all()
        by_veth = {each.outer: key for key, each in self._wired.copy().items()}
        for kind, index, link in events or ():
            # A link counts from before it is wired, or a change right after that would be missed.
            if (attachment := by_veth.get(index, attachment_id(index))) not in self._on_host:
                self._fence.refresh()  # it may be a lower link, or have a MAC of the host's
            elif kind == netlink.DELETE_QDISC and index == ifindex(attachment):
                self._settling[attachment] = time.monotonic() + link_types.LIBVIRT_SETTLES_S
                self._auditor.wake(link_types.LIBVIRT_SETTLES_S)
            elif kind in (netlink.DELETE_LINK, netlink.DELETE_QDISC, netlink.DELETE_FILTER) or (
                link and not link.has_carrier
            ):
                self._request_resync(attachment)

    def _namespace_drifted(self, namespace: str | None) -> None:
        self._has_drifted |= namespace in (None, self._namespace)

    def _audit(self) -> float:
        """Find what has drifted with no event to say so, and leave the sound NICs alone."""
        started = time.monotonic()
        for attachment, until in self._settling.copy().items():
            if until <= started:
                del self._settling[attachment]
                self._request_resync(attachment)
        try:
            survey = self._survey([])
            self._fence.verify(survey.fence)
            if self._has_drifted or survey.foreign_changes != self._audited:
                self._has_drifted, self._audited = False, survey.foreign_changes
                wired = self._wired.copy()
                faults = self._survey([_nic(each.attachment) for each in wired.values()]).faults
                for attachment, (_, in_namespace) in zip(wired, faults, strict=True):
                    if in_namespace:
                        self._request_resync(attachment)
        except Exception as error:  # the helper or the namespace has just gone
            LOG.debug("cannot audit %s: %s", self._namespace, error)
            self._has_drifted = True
        now = time.monotonic()
        pause_s = min(max(AUDIT_INTERVAL_S, (now - started) / AUDIT_SHARE), 30)
        return min([pause_s, *(until - now for until in self._settling.copy().values())])
