"""Plain bridges on br-meta: a patch pair for each bridge, and one haproxy for all.

A guest is known by its OpenFlow port. Nothing in its frames is believed. A site is one ofport of
one bridge, so a guest that takes over an ofport is a change of that site, and ends the old lease.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence

from ovn_metadata import witness
from ovn_metadata.config import Config
from ovn_metadata.datapath.base import LookAgain, Provisioned
from ovn_metadata.datapath.meta_bridge import MARK, NOT_SWITCHED, is_open
from ovn_metadata.datapath.meta_switch import COMMON, Groups, MetaSwitch, Nic, Plan
from ovn_metadata.errors import Error, HostError
from ovn_metadata.host import localports
from ovn_metadata.host.flow_tables import BRIDGE, COMMON_KEY, Diversion, Guard, PlainPort
from ovn_metadata.host.vswitch import Interface, Vswitch
from ovn_metadata.model import Finding, Site

_THEIR_MARK = "ovn-metadata:bridge"  # on the end of a patch pair that is on the operator's bridge
_NO_OFPORT = 0  # its site stands for a patch pair, when no guest of that bridge is left
# Spanning tree would block a new port for half a minute.
_THEIR_PORT = {**NOT_SWITCHED, "other_config": {"stp-enable": "false", "rstp-enable": "false"}}


def our_end(bridge: str) -> str:
    return f"meta-to-{bridge}"


def their_end(bridge: str) -> str:
    return f"{bridge}-to-meta"


def _place(site: str) -> tuple[str, int]:
    place = witness.place_of(site)
    assert place, site
    return place


def plan(site: Site, ends: tuple[int, int], next_hops: tuple[str, ...]) -> Plan:
    """`ends` are the ofports of the patch pair: on br-meta, and on the site's bridge."""
    [port], (bridge, ofport) = site.ports, _place(site.id)

    def groups(key: int) -> Groups:
        return {
            BRIDGE: PlainPort(key, ends[0], port.macs[0], next_hops),
            bridge: Diversion(key, ends[1], ofport, next_hops),
        }

    return Plan(site, our_end(bridge), [Nic(port, port.macs[0], groups)])


def doubt_about(switch: MetaSwitch, site: Site | None, address: str) -> str:
    """Return why a request from a Meta IP may not be from the guest that is now at its site."""
    if not site or site.ports[0].refusal:
        return f"the port of {address} has left Open vSwitch, or is no longer answered"
    if not switch.is_leased(site.id, address, site.ports[0]):
        return f"port {site.id} has changed hands since it was given {address}"
    return ""


class BridgeDatapath:
    batch_size = 256

    def __init__(
        self, config: Config, vswitch: Vswitch, switch: MetaSwitch, look_again: LookAgain
    ) -> None:
        self._config, self._vswitch = config, vswitch
        self._switch, self._look_again = switch, look_again
        self._lock = threading.Lock()  # held to change `_sites`, and while a patch pair goes
        self._sites: dict[str, set[str]] = {}  # by bridge, those that need its patch pair
        self._refused: set[str] = set()
        vswitch.subscribe(self._follow)

    def _follow(self, changed: list[tuple[Interface | None, Interface | None]]) -> None:
        for before, after in changed:
            for mark in (MARK, _THEIR_MARK):
                if (
                    before
                    and self._sites.get(before.external_ids.get(mark, ""))
                    and not (after and localports.is_intact(before, after, mark))
                ):
                    self._look_again(None)

    def survey(self) -> set[str]:
        self._vswitch.wait_until_loaded()
        patched = {
            bridge
            for port in self._vswitch.interfaces()
            for mark, end in [(MARK, our_end), (_THEIR_MARK, their_end)]
            if port.name == end(bridge := port.external_ids.get(mark, ""))
        }
        with self._lock:
            sites = self._switch.survey(witness.place_of, ()) - {COMMON}
            for site in sites:
                self._sites.setdefault(_place(site)[0], set()).add(site)
            idle = {witness.site_id(bridge, _NO_OFPORT) for bridge in patched - self._sites.keys()}
        return sites | idle or self._switch.survey(witness.place_of, ())

    def provision(self, sites: Sequence[Site]) -> Mapping[str, Provisioned | Exception]:
        batches: dict[str, list[Site]] = {}
        results: dict[str, Provisioned | Exception] = {}

        @contextlib.contextmanager
        def failing(batch: Sequence[Site]) -> Iterator[None]:
            try:
                yield
            except (Error, OSError) as error:
                results.update({site.id: error for site in batch})

        for site in sites:
            if not site.ports[0].refusal:
                batches.setdefault(_place(site.id)[0], []).append(site)
        for bridge, batch in batches.items():
            with failing(batch):
                results.update(self._serve(bridge, batch))
        for site in sites:
            if site.ports[0].refusal:
                with failing([site]):
                    results[site.id] = self._refuse(site.id)
        return results

    def _refuse(self, site: str) -> Provisioned:
        """A port that nobody answers for has no flows: its traffic is the operator's business."""
        if site in self._sites.get(_place(site)[0], ()):
            self.remove(site)
        self._refused.add(site)
        return Provisioned({})

    def _serve(self, bridge: str, sites: Sequence[Site]) -> dict[str, Provisioned | Exception]:
        if bridge == self._vswitch.integration_bridge and self._vswitch.has_ovn:
            raise HostError(
                f"{bridge} is ovn-controller's, which would delete our flows; "
                "use the flow or namespace datapath for it"
            )
        ids = [site.id for site in sites]
        self._refused.difference_update(ids)
        with self._lock:
            self._sites.setdefault(bridge, set()).update(ids)
        changes: dict[str, list[str]] = {site: [] for site in ids}
        changes[ids[0]] = self._switch.enter(ids, self._look_again) + self._patch(bridge)
        if not (ends := self._ends(bridge)):
            raise HostError(f"ovs-vswitchd cannot open the patch pair of {bridge}")
        plans = [plan(site, ends, self._config.flow.next_hops) for site in sites]
        return self._switch.serve(plans, changes, {bridge: Guard(COMMON_KEY, ends[1])})

    def _patch(self, bridge: str) -> list[str]:
        theirs, ours = self._vswitch.bridge(bridge), self._vswitch.bridge(BRIDGE)
        if theirs and ours and theirs.datapath_type != ours.datapath_type:
            raise HostError(
                f"{bridge} has datapath_type {theirs.datapath_type}, but {BRIDGE} has "
                f"{ours.datapath_type}; all of [flow] bridges must have the same"
            )
        near, far = our_end(bridge), their_end(bridge)
        changed = False
        if self._make_room(near, BRIDGE, MARK):
            self._switch.bridge.plug({near: {MARK: bridge}}, _patch_to(far))
            changed = True
        if self._make_room(far, bridge, _THEIR_MARK):
            self._vswitch.plug(bridge, {far: {_THEIR_MARK: bridge}}, _patch_to(near), _THEIR_PORT)
            changed = True
        self._vswitch.wait_until_opened([near, far])
        return ["patch pair"] if changed else []

    def _make_room(self, name: str, bridge: str, mark: str) -> bool:
        """Return whether one end of a patch pair has to be plugged in."""
        if not (found := self._vswitch.interface(name)):
            return True
        if mark not in found.external_ids:
            raise HostError(f"an Open vSwitch port named {name} exists, and is not ours")
        if is_dead := found.bridge != bridge or found.ofport == -1:
            self._vswitch.unplug([name], wait=True)
        return is_dead

    def _ends(self, bridge: str) -> tuple[int, int] | None:
        near, far = map(self._vswitch.interface, (our_end(bridge), their_end(bridge)))
        if near and far and is_open(near) and is_open(far):
            return near.ofport or 0, far.ofport or 0
        return None

    def ready(self, sites: Collection[str]) -> set[str]:
        return set(sites) if self._switch.bridge.is_listening else self._refused & set(sites)

    def remove(self, site: str) -> None:
        self._refused.discard(site)
        if site != COMMON:
            bridge, _ = _place(site)
            has_flows = [bridge] if self._vswitch.bridge(bridge) else []
            self._switch.release(site, our_end(bridge), has_flows)
            with self._lock:
                self._sites.get(bridge, set()).discard(site)
                if not self._sites.get(bridge):
                    self._sites.pop(bridge, None)
                    self._unpatch(bridge)
        self._switch.leave(site)

    def _unpatch(self, bridge: str) -> None:
        ends = [
            name
            for name, mark in [(our_end(bridge), MARK), (their_end(bridge), _THEIR_MARK)]
            if (port := self._vswitch.interface(name)) and mark in port.external_ids
        ]
        # The flows go first: the pair is how a later survey would know of them.
        self._switch.clear(bridge)
        self._vswitch.unplug(ends)

    def inspect(self, site: Site) -> list[Finding]:
        [port], (bridge, ofport) = site.ports, _place(site.id)
        findings = [Finding("OVS port", True, f"{port.name} is port {ofport} of {bridge}")]
        if port.refusal:
            return [*findings, Finding("flows", False, f"it has none: {port.refusal}")]
        pair = [their_end(bridge), our_end(bridge)]
        findings.append(self._switch.bridge.inspect_ports(f"link to {BRIDGE}", pair))
        if ends := self._ends(bridge):
            wanted = plan(site, ends, self._config.flow.next_hops)
            findings += self._switch.inspect(wanted, {bridge: Guard(COMMON_KEY, ends[1])})
        return findings + self._switch.bridge.inspect_listener()


def _patch_to(peer: str) -> dict[str, object]:
    return {"type": "patch", "options": {"peer": peer}}
