"""One namespace and one haproxy for all macvtap guests, and a veth pair for each of their NICs.

A guest is known by the link that its frames come from. Nothing in them is believed.
"""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.datapath.base import LookAgain, Provisioned
from ovn_metadata.datapath.redirect import link_events, macvtap_wiring, nft
from ovn_metadata.datapath.redirect.macvtap_namespace import NAME as NAMESPACE
from ovn_metadata.errors import HostError
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host import drift, links, netns, rtnetlink
from ovn_metadata.host.haproxy import Haproxies
from ovn_metadata.model import Attachment, Finding, macvtap_attachment_id, macvtap_ifindex

LOG = logging.getLogger(__name__)

SCOPE = "macvtap"
AUDIT_INTERVAL_S = 1
AUDIT_SHARE = 0.05  # of one core at most, however many NICs there are

_COMMON = "common"  # an attachment that stands for the namespace and haproxy, when no NIC is left
_DELETIONS = (link_events.DELETED_LINK, link_events.DELETED_QDISC, link_events.DELETED_FILTER)


class _Wired(NamedTuple):
    nic: tuple[int, str]
    outer: int  # the index of its veth


def _nic(attachment: Attachment) -> tuple[int, str]:
    return macvtap_ifindex(attachment.id), attachment.ports[0].macs[0]


def _link(attachment: Attachment) -> links.Link | None:
    with rtnetlink.session(f"look at {attachment.ports[0].name}") as route:
        return links.get(route, macvtap_ifindex(attachment.id))


def entries(attachment: Attachment) -> dict[Key, Entry]:
    return {
        Key(SCOPE, address): Entry(attachment.ports[0])
        for address in nft.identities(macvtap_ifindex(attachment.id))
    }


class MacvtapDatapath:
    batch_size = 16

    def __init__(self, config: Config, drift_watch: drift.Watch, look_again: LookAgain) -> None:
        self._look_again = look_again
        self._lock = threading.Lock()  # held to change `_on_host`, and while its last one goes
        self._on_host: set[str] = set()
        self._wired: dict[str, _Wired] = {}
        self._is_watching = self._has_drifted = False
        self._haproxies = Haproxies(config, NAMESPACE.__eq__, lambda _: self._look_at_all())
        drift_watch.subscribe(self._namespace_drifted)

    def resync(self) -> set[str]:
        with self._lock:
            found = set(map(macvtap_attachment_id, macvtap_wiring.resync_macvtaps()))
            self._on_host |= found
            has_common = self._haproxies.resync() or NAMESPACE in netns.names()
            return {_COMMON} if has_common and not self._on_host else set(self._on_host)

    def provision(self, attachments: Sequence[Attachment]) -> Mapping[str, Provisioned | Exception]:
        with self._lock:
            self._on_host.update(attachment.id for attachment in attachments)
        self._start_watching()
        outcomes = macvtap_wiring.wire_macvtaps([_nic(attachment) for attachment in attachments])
        started = ["haproxy"] if self._haproxies.start(NAMESPACE, scope=SCOPE) else []
        self._haproxies.confirm(NAMESPACE)
        results: dict[str, Provisioned | Exception] = {}
        for attachment, outcome in zip(attachments, outcomes, strict=True):
            if "error" in outcome:
                self._wired.pop(attachment.id, None)
                error = HostError(f"{attachment.ports[0].name}: {outcome['error']}")
                # A link's filters go just before it does, which looks like drift, and is no fault.
                results[attachment.id] = error if _link(attachment) else Provisioned({})
            else:
                self._wired[attachment.id] = _Wired(_nic(attachment), outcome["outer"])
                results[attachment.id] = Provisioned(
                    entries(attachment), [*outcome["changes"], *started]
                )
        return results

    def ready(self, attachments: Collection[str]) -> set[str]:
        if not self._haproxies.is_running(NAMESPACE):
            return set()
        with rtnetlink.session("look at the macvtap links") as route:
            return {
                attachment
                for attachment in attachments
                if (wired := self._wired.get(attachment))
                and all(
                    (link := links.get(route, index)) and link.has_carrier
                    for index in (wired.nic[0], wired.outer)
                )
            }

    def remove(self, attachment: str) -> None:
        self._wired.pop(attachment, None)
        if attachment != _COMMON:
            macvtap_wiring.unwire_macvtap(macvtap_ifindex(attachment))
        with self._lock:
            self._on_host.discard(attachment)
            if not self._on_host:
                self._haproxies.stop(NAMESPACE)
                macvtap_wiring.remove_macvtap_namespace()

    def inspect(self, attachment: Attachment) -> list[Finding]:
        nic, name, link = _nic(attachment), attachment.ports[0].name, _link(attachment)
        if not link or not link.up:
            fault = f"{name} is down or gone"
        else:
            fault = (
                "" if link.has_carrier else f"{name} has no carrier, for its lower link has none"
            )
        hops = [
            ("macvtap link", fault, f"{name} is up, in {link.mode if link else ''} mode"),
            (
                "tc filters",
                macvtap_wiring.fault_of_macvtap_filters(nic[0]),
                "they divert its requests, and keep them off the wire",
            ),
            (
                "namespace",
                macvtap_wiring.faults_in_macvtap_namespace([nic])[0],
                f"{NAMESPACE} knows it as {' and '.join(nft.identities(nic[0]))}",
            ),
        ]
        return [
            *(Finding(hop, not fault, fault or fine) for hop, fault, fine in hops),
            self._haproxies.inspect(NAMESPACE),
        ]

    def _start_watching(self) -> None:
        """Not before there is a NIC: an agent for another datapath has one of these too."""
        if not self._is_watching:
            link_events.listen(link_events.LINKS | link_events.TC, self._on_host_event)
            threading.Thread(target=self._audit, name="macvtap-audit", daemon=True).start()
            self._is_watching = True

    def _look_at_all(self) -> None:
        for attachment in list(self._wired):
            self._look_again(attachment)

    def _on_host_event(self, event: link_events.Event | None) -> None:
        if not event:
            self._look_at_all()
        elif event.kind in _DELETIONS or (
            event.kind == link_events.NEW_LINK and not event.flags & rtnetlink.IFF_LOWER_UP
        ):
            for attachment, wired in list(self._wired.items()):
                if event.ifindex in (wired.nic[0], wired.outer):
                    self._look_again(attachment)

    def _namespace_drifted(self, namespace: str | None) -> None:
        self._has_drifted |= namespace in (None, NAMESPACE)

    def _audit(self) -> None:
        """Find the NICs that a change in the namespace has harmed, and leave the rest alone."""
        audited, pause_s = None, 0.0
        while True:
            time.sleep(max(AUDIT_INTERVAL_S, pause_s))
            started, wired = time.monotonic(), dict(self._wired)
            try:
                generation = macvtap_wiring.macvtap_rules_generation() if wired else None
                if wired and (self._has_drifted or generation != audited):
                    self._has_drifted, audited = False, generation
                    faults = macvtap_wiring.faults_in_macvtap_namespace(
                        [each.nic for each in wired.values()]
                    )
                    for attachment in (
                        attachment for attachment, fault in zip(wired, faults, strict=True) if fault
                    ):
                        self._look_again(attachment)
                pause_s = min((time.monotonic() - started) / AUDIT_SHARE, 30)
            except Exception as error:  # the helper or the namespace has just gone
                LOG.debug("cannot audit %s: %s", NAMESPACE, error)
                self._has_drifted = True
