"""One namespace and one haproxy for a datapath's guests, and a veth pair for each of their NICs.

A guest is known by the link that its frames come from. Nothing in them is believed.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.redirect import link_events, link_types, nft, tc, wiring
from ovn_metadata.datapath.redirect.link_types import (
    LIBVIRT_SETTLES_S,
    LinkType,
    attachment_id,
    ifindex,
)
from ovn_metadata.errors import HostError
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host.haproxy.haproxies import Haproxies
from ovn_metadata.host.kernel import drift, netlink, netns, rtnetlink
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.model import Attachment, Finding

LOG = logging.getLogger(__name__)

AUDIT_INTERVAL_S = 1
AUDIT_SHARE = 0.05  # of one core at most, however many NICs there are

_COMMON = "common"  # an attachment that stands for the namespace and haproxy, when no NIC is left


class _Wired(NamedTuple):
    nic: tuple[int, str]
    outer: int  # the index of its veth


def _nic(attachment: Attachment) -> tuple[int, str]:
    return ifindex(attachment.id), attachment.ports[0].macs[0]


def _link(attachment: Attachment) -> Link | None:
    with netlink.Socket() as route:
        return route.link(ifindex(attachment.id))


def _identities(attachment: Attachment) -> list[str]:
    return [str(address) for address in nft.identities(ifindex(attachment.id))]


class RedirectDatapath:
    batch_size = 32

    def __init__(
        self,
        link_type: LinkType,
        drift_watch: drift.Watch,
        request_resync: RequestResync,
        config: Config,
    ) -> None:
        self.link_type = link_type
        self._name, self._namespace = self.link_type.datapath, self.link_type.namespace
        self._request_resync = request_resync
        self._lock = threading.Lock()  # held to change `_on_host`, and while its last one goes
        self._on_host: set[str] = set()
        self._wired: dict[str, _Wired] = {}
        self._by_link: dict[int, str] = {}  # the attachment of a guest's link, or of our veth
        self._events: link_events.Listener | None = None
        self._has_drifted = False
        self._haproxies = Haproxies(config, self._namespace.__eq__, lambda _: self._look_at_all())
        drift_watch.subscribe(self._namespace_drifted)

    def resync(self) -> set[str]:
        with self._lock:
            self._on_host.update(map(attachment_id, wiring.find_wired(self._name)))
            has_common = self._haproxies.resync() or self._namespace in netns.names()
            return {_COMMON} if has_common and not self._on_host else set(self._on_host)

    def provision(self, attachments: Sequence[Attachment]) -> Mapping[str, Provisioned | Exception]:
        with self._lock:
            self._on_host.update(attachment.id for attachment in attachments)
        self._start_watching()
        outcomes = wiring.wire(self._name, [_nic(attachment) for attachment in attachments])
        started = ["haproxy"] if self._haproxies.start(self._namespace, scope=self._name) else []
        self._haproxies.confirm(self._namespace)
        results: dict[str, Provisioned | Exception] = {}
        for attachment, outcome in zip(attachments, outcomes, strict=True):
            [port] = attachment.ports
            self._forget(attachment.id)
            if "error" in outcome:
                error = HostError(f"{port.name}: {outcome['error']}")
                # A link's filters go just before it does, which looks like drift, and is no fault.
                results[attachment.id] = error if _link(attachment) else Provisioned({})
                continue
            self._wired[attachment.id] = wired = _Wired(_nic(attachment), outcome["outer"])
            self._by_link |= dict.fromkeys([wired.nic[0], wired.outer], attachment.id)
            entries = {Key(self._name, address): Entry(port) for address in _identities(attachment)}
            results[attachment.id] = Provisioned(entries, [*outcome["changes"], *started])
        return results

    def ready(self, attachments: Collection[str]) -> set[str]:
        if not self._haproxies.is_running(self._namespace):
            return set()
        with netlink.Socket() as route:
            return {
                attachment
                for attachment in attachments
                if (wired := self._wired.get(attachment))
                and all(
                    (link := route.link(index)) and link.has_carrier
                    for index in (wired.nic[0], wired.outer)
                )
            }

    def remove(self, attachment: str) -> None:
        self._forget(attachment)
        if attachment != _COMMON:
            wiring.unwire(self._name, ifindex(attachment))
        with self._lock:
            self._on_host.discard(attachment)
            if not self._on_host:
                self._haproxies.stop(self._namespace)
                wiring.remove_namespace(self._name)

    def inspect(self, attachment: Attachment) -> list[Finding]:
        nic, name, link = _nic(attachment), attachment.ports[0].name, _link(attachment)
        fault = f"{name} is down or gone"
        if link and link.up:
            fault = "" if link.has_carrier else f"{name} has no carrier"
        mode = f", in {link.mode} mode" if link and link.mode else ""
        hops = [
            (f"{self._name} link", fault, f"{name} is up{mode}"),
            (
                "tc filters",
                wiring.fault_of_filters(self._name, nic[0]),
                "they divert its requests, and keep them off the wire",
            ),
            (
                "namespace",
                wiring.faults_in_namespace(self._name, [nic])[0],
                f"{self._namespace} knows it as {' and '.join(_identities(attachment))}",
            ),
        ]
        return [
            *(Finding(hop, not fault, fault or fine) for hop, fault, fine in hops),
            self._haproxies.inspect(self._namespace),
        ]

    def _forget(self, attachment: str) -> None:
        if wired := self._wired.pop(attachment, None):
            for index in (wired.nic[0], wired.outer):
                self._by_link.pop(index, None)

    def _start_watching(self) -> None:
        """Not before there is a NIC: an agent for another datapath has one of these too."""
        if not self._events:
            self._events = link_events.Listener(link_events.LINKS | link_events.TC, self._hear)
            self._events.start()
            threading.Thread(target=self._audit, name=f"{self._name}-audit", daemon=True).start()

    def _look_at_all(self) -> None:
        for attachment in list(self._wired):
            self._request_resync(attachment)

    def _hear(self) -> None:
        if (events := self._events and self._events.take()) is None:
            self._look_at_all()
        for kind, body in events or ():
            index, flags = netlink.index_and_flags(body)
            if not (attachment := self._by_link.get(index)):
                continue
            if kind == tc.DELETE_QDISC and index == ifindex(attachment):
                later = threading.Timer(LIBVIRT_SETTLES_S, self._request_resync, [attachment])
                later.daemon = True
                later.start()
            elif kind in (netlink.DELETE_LINK, tc.DELETE_QDISC, tc.DELETE_FILTER) or (
                kind == netlink.NEW_LINK and not flags & rtnetlink.IFF_LOWER_UP
            ):
                self._request_resync(attachment)

    def _namespace_drifted(self, namespace: str | None) -> None:
        self._has_drifted |= namespace in (None, self._namespace)

    def _audit(self) -> None:
        """Find the NICs that a change in the namespace has harmed, and leave the rest alone."""
        audited, pause_s = None, 0.0
        while True:
            time.sleep(max(AUDIT_INTERVAL_S, pause_s))
            started = time.monotonic()
            try:
                changes = wiring.foreign_rule_changes(self._name) if self._wired else None
                if self._wired and (self._has_drifted or changes != audited):
                    self._has_drifted, audited, wired = False, changes, dict(self._wired)
                    nics = [each.nic for each in wired.values()]
                    faults = wiring.faults_in_namespace(self._name, nics)
                    for attachment, fault in zip(wired, faults, strict=True):
                        if fault:
                            self._request_resync(attachment)
                pause_s = min((time.monotonic() - started) / AUDIT_SHARE, 30)
            except Exception as error:  # the helper or the namespace has just gone
                LOG.debug("cannot audit %s: %s", self._namespace, error)
                self._has_drifted = True


def make(name: str, parts: Parts, request_resync: RequestResync) -> RedirectDatapath:
    link_type = link_types.TAP if name == "tap" else link_types.MACVTAP
    return RedirectDatapath(link_type, parts.drift, request_resync, parts.config)
