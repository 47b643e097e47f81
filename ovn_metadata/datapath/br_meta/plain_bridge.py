"""Plain bridges on br-meta: a patch pair for each bridge, and one haproxy for all.

A guest is known by its OpenFlow port. Nothing in its frames is believed. An attachment is one
ofport of one bridge, so a guest that takes over an ofport changes it, and ends the old lease.
"""

from __future__ import annotations

import collections
import re
import threading
from collections.abc import Collection, Mapping, Sequence

from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.br_meta import flow_tables
from ovn_metadata.datapath.br_meta.bridge import MARK, NOT_SWITCHED
from ovn_metadata.datapath.br_meta.fence import Fences
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, COMMON_KEY, Diversion, PlainPort
from ovn_metadata.datapath.br_meta.switch import COMMON, Groups, MetaSwitch, Nic, Plan
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import Error, HostError
from ovn_metadata.host import localports
from ovn_metadata.host.localports import Plug
from ovn_metadata.model import Attachment, Finding

_THEIR_MARK = "ovn-metadata:bridge"  # on the end of a patch pair that is on the operator's bridge
_NO_OFPORT = 0  # its attachment stands for a patch pair, when no guest of that bridge is left
# Spanning tree would block a new port for half a minute.
_THEIR_PORT = {**NOT_SWITCHED, "other_config": {"stp-enable": "false", "rstp-enable": "false"}}
_FENCE = ":fence"  # after a bridge's name: the attachment that stands for an unwanted fence

is_plain = re.compile(r".+:\d{1,5}", re.ASCII).fullmatch  # whether an attachment is one of these


def attachment_id(bridge: str, ofport: int) -> str:
    return f"{bridge}:{ofport}"


def place_of(attachment: str) -> tuple[str, int]:
    """Return the bridge and the ofport of an attachment."""
    bridge, _, ofport = attachment.rpartition(":")
    return bridge, int(ofport)


def our_end(bridge: str) -> str:
    return f"meta-to-{bridge}"


def their_end(bridge: str) -> str:
    return f"{bridge}-to-meta"


def plan(attachment: Attachment, ends: tuple[int, int], next_hops: tuple[str, ...]) -> Plan:
    """Return a port's flows. `ends` are the patch pair's ofports, on br-meta and on its bridge."""
    [port], (bridge, ofport) = attachment.ports, place_of(attachment.id)

    def groups(key: int) -> Groups:
        return {
            BRIDGE: PlainPort(key, ends[0], port.macs[0], next_hops),
            bridge: Diversion(key, ends[1], ofport, next_hops),
        }

    # Without a MAC not even a refusal can be sent, and the port is left to the fence.
    nics = [Nic(port, mac, groups) for mac in port.macs]
    guard = {bridge: flow_tables.Guard(COMMON_KEY, ends[1])}
    # A guest that waits for us to learn whose it is must keep its connection when we do.
    return Plan(attachment, our_end(bridge), nics, guard, by_owner=False)


class BridgeDatapath:
    """The `Datapath` for `bridge`."""

    batch_size = 256

    def __init__(self, parts: Parts, request_resync: RequestResync) -> None:
        self._next_hops, self._vswitch = parts.config.flow.next_hops, parts.vswitch
        self._fences = Fences(parts)
        self._switch, self._request_resync = parts.shared(MetaSwitch), request_resync
        if "bridge" in parts.config.datapaths:
            parts.at_start.append(self._fences.start)
        # By bridge: held while its patch pair goes, so that no set-up there counts on it.
        self._unpatching: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)
        for mark in (MARK, _THEIR_MARK):
            localports.follow(self._vswitch, mark, self._patch_drifted)

    def _bridges_in_use(self) -> set[str]:
        return {place_of(each)[0] for each in filter(is_plain, self._switch.attachments())}

    def _patch_drifted(self, bridge: str) -> None:
        if bridge in self._bridges_in_use():
            self._request_resync(None)

    def _patch_ends(self) -> list[tuple[str, str]]:
        """Return the bridge and the name of each end of a patch pair of ours."""
        return [
            (bridge, port.name)
            for mark, end in [(MARK, our_end), (_THEIR_MARK, their_end)]
            for bridge, port in localports.marked(self._vswitch, mark)
            if port.name == end(bridge)
        ]

    def resync(self) -> set[str]:
        found = self._switch.resync(is_plain, ())
        unused = {bridge for bridge, _ in self._patch_ends()} - self._bridges_in_use()
        idle = {attachment_id(bridge, _NO_OFPORT) for bridge in unused}
        fences = {bridge + _FENCE for bridge in self._fences.left_over()}
        return fences | ((found - {COMMON}) | idle or found)

    def provision(self, attachments: Sequence[Attachment]) -> Mapping[str, Provisioned | Exception]:
        batches: dict[str, list[Attachment]] = {}
        for attachment in attachments:
            batches.setdefault(place_of(attachment.id)[0], []).append(attachment)
        results: dict[str, Provisioned | Exception] = {}
        for bridge, batch in batches.items():
            try:
                results |= self._serve(bridge, batch)
            except (Error, OSError) as error:
                results |= {attachment.id: error for attachment in batch}
        return results

    def _serve(self, bridge: str, attachments: Sequence[Attachment]) -> dict[str, Provisioned]:
        if bridge == self._vswitch.integration_bridge and self._vswitch.has_ovn:
            raise HostError(
                f"{bridge} is ovn-controller's, which would delete our flows; "
                "use the flow or namespace datapath for it"
            )
        changes: dict[str, list[str]] = {attachment.id: [] for attachment in attachments}
        common = self._switch.enter(changes, self._request_resync)
        with self._unpatching[bridge]:
            changes[attachments[0].id] = common + self._patch(bridge)
        if not all(ends := self._ends(bridge)):
            raise HostError(f"ovs-vswitchd cannot open the patch pair of {bridge}")
        plans = [plan(attachment, ends, self._next_hops) for attachment in attachments]
        return self._switch.serve(plans, changes)

    def _patch(self, bridge: str) -> list[str]:
        theirs, ours = self._vswitch.bridge(bridge), self._vswitch.bridge(BRIDGE)
        if theirs and ours and theirs.datapath_type != ours.datapath_type:
            raise HostError(
                f"{bridge} has datapath_type {theirs.datapath_type}, but {BRIDGE} has "
                f"{ours.datapath_type}; all of [flow] bridges must have the same"
            )
        near, far = our_end(bridge), their_end(bridge)
        localports.refuse_if_foreign(self._vswitch, near, MARK)
        localports.refuse_if_foreign(self._vswitch, far, _THEIR_MARK)
        differed = self._switch.bridge.plug({near: Plug({MARK: bridge})}, **_patch_to(far))
        plugs = {far: Plug({_THEIR_MARK: bridge})}
        differed |= localports.plug(self._vswitch, bridge, plugs, _patch_to(near), _THEIR_PORT)
        self._vswitch.wait_until_opened([near, far])
        return ["patch pair"] if differed else []

    def _ends(self, bridge: str) -> tuple[int, int]:
        ofport = self._switch.bridge.ofport
        return ofport(our_end(bridge)), ofport(their_end(bridge))

    def ready(self, attachments: Collection[str]) -> set[str]:
        return set(attachments if self._switch.bridge.is_listening else ())

    def remove(self, *attachments: str) -> None:
        by_bridge: dict[str, set[str]] = {}
        for attachment in set(attachments) - {COMMON}:
            if attachment.endswith(_FENCE):
                self._fences.remove(attachment.removesuffix(_FENCE))
            else:
                by_bridge.setdefault(place_of(attachment)[0], set()).add(attachment)
        for bridge, leaving in by_bridge.items():
            has_flows = [bridge] if self._vswitch.bridge(bridge) else []
            self._switch.release(dict.fromkeys(leaving, our_end(bridge)), has_flows)
            with self._unpatching[bridge]:
                if bridge not in self._bridges_in_use():
                    # The flows go first: the pair is how a later resync would know of them.
                    self._switch.clear(bridge)
                    self._vswitch.unplug([name for of, name in self._patch_ends() if of == bridge])
        self._switch.leave()

    def inspect(self, attachment: Attachment) -> list[Finding]:
        [port], (bridge, ofport) = attachment.ports, place_of(attachment.id)
        findings = [Finding("OVS port", True, f"{port.name} is port {ofport} of {bridge}")]
        if not port.macs:
            return [*findings, Finding("flows", False, f"it has none: {port.refusal}")]
        ends = self._ends(bridge)
        wanted = plan(attachment, ends, self._next_hops) if all(ends) else None
        return findings + self._switch.inspect([their_end(bridge), our_end(bridge)], wanted)


def _patch_to(peer: str) -> dict[str, object]:
    return {"type": "patch", "options": {"peer": peer}}
