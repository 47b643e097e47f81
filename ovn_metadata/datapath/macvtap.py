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
from ovn_metadata.errors import HostError
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host import (
    drift,
    link_events,
    links,
    macvtap_wiring,
    netns,
    nft,
    processes,
    rtnetlink,
)
from ovn_metadata.host.haproxy import Haproxies
from ovn_metadata.host.macvtap_namespace import NAME as NAMESPACE
from ovn_metadata.model import Finding, Site, macvtap_ifindex, macvtap_site_id

LOG = logging.getLogger(__name__)

SCOPE = "macvtap"
AUDIT_INTERVAL_S = 1
AUDIT_SHARE = 0.05  # of one core at most, however many NICs there are

_COMMON = "common"  # a site that stands for the namespace and haproxy, when no NIC is left
_DELETIONS = (link_events.DELETED_LINK, link_events.DELETED_QDISC, link_events.DELETED_FILTER)


class _Wired(NamedTuple):
    nic: tuple[int, str]
    outer: int  # the index of its veth


def _nic(site: Site) -> tuple[int, str]:
    return macvtap_ifindex(site.id), site.ports[0].macs[0]


def _link(site: Site) -> links.Link | None:
    with rtnetlink.session(f"look at {site.ports[0].name}") as route:
        return links.get(route, macvtap_ifindex(site.id))


def entries(site: Site) -> dict[Key, Entry]:
    return {
        Key(SCOPE, address): Entry(site.ports[0])
        for address in nft.identities(macvtap_ifindex(site.id))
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

    @staticmethod
    def has_run(config: Config) -> bool:
        """Return whether an agent with this state directory, and no other, has served NICs."""
        return (config.state.shared / processes.haproxy_config_file(NAMESPACE)).exists()

    def survey(self) -> set[str]:
        with self._lock:
            found = set(map(macvtap_site_id, macvtap_wiring.survey_macvtaps()))
            self._on_host |= found
            has_common = self._haproxies.survey() or NAMESPACE in netns.names()
            return {_COMMON} if has_common and not self._on_host else set(self._on_host)

    def provision(self, sites: Sequence[Site]) -> Mapping[str, Provisioned | Exception]:
        with self._lock:
            self._on_host.update(site.id for site in sites)
        self._start_watching()
        outcomes = macvtap_wiring.wire_macvtaps([_nic(site) for site in sites])
        started = ["haproxy"] if self._haproxies.start(NAMESPACE, scope=SCOPE) else []
        self._haproxies.confirm(NAMESPACE)
        results: dict[str, Provisioned | Exception] = {}
        for site, outcome in zip(sites, outcomes, strict=True):
            if "error" in outcome:
                self._wired.pop(site.id, None)
                error = HostError(f"{site.ports[0].name}: {outcome['error']}")
                # A link's filters go just before it does, which looks like drift, and is no fault.
                results[site.id] = error if _link(site) else Provisioned({})
            else:
                self._wired[site.id] = _Wired(_nic(site), outcome["outer"])
                results[site.id] = Provisioned(entries(site), [*outcome["changes"], *started])
        return results

    def ready(self, sites: Collection[str]) -> set[str]:
        if not self._haproxies.is_running(NAMESPACE):
            return set()
        with rtnetlink.session("look at the macvtap links") as route:
            return {
                site
                for site in sites
                if (wired := self._wired.get(site))
                and all(
                    (link := links.get(route, index)) and link.has_carrier
                    for index in (wired.nic[0], wired.outer)
                )
            }

    def remove(self, site: str) -> None:
        self._wired.pop(site, None)
        if site != _COMMON:
            macvtap_wiring.unwire_macvtap(macvtap_ifindex(site))
        with self._lock:
            self._on_host.discard(site)
            if not self._on_host:
                self._haproxies.stop(NAMESPACE)
                macvtap_wiring.remove_macvtap_namespace()

    def inspect(self, site: Site) -> list[Finding]:
        nic, name, link = _nic(site), site.ports[0].name, _link(site)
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
        for site in list(self._wired):
            self._look_again(site)

    def _on_host_event(self, event: link_events.Event | None) -> None:
        if not event:
            self._look_at_all()
        elif event.kind in _DELETIONS or (
            event.kind == link_events.NEW_LINK and not event.flags & rtnetlink.IFF_LOWER_UP
        ):
            for site, wired in list(self._wired.items()):
                if event.ifindex in (wired.nic[0], wired.outer):
                    self._look_again(site)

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
                    for site in (site for site, fault in zip(wired, faults, strict=True) if fault):
                        self._look_again(site)
                pause_s = min((time.monotonic() - started) / AUDIT_SHARE, 30)
            except Exception as error:  # the helper or the namespace has just gone
                LOG.debug("cannot audit %s: %s", NAMESPACE, error)
                self._has_drifted = True
