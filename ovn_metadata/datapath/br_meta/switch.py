"""What the flow and bridge datapaths share: br-meta, the Meta IPs, and the flows of each port.

A lease is stored before it has flows, and has flows before it is in the guest table. It ends the
other way round. So whatever a crash leaves behind, a Meta IP never stands for two guests.

br-meta is built for the first attachment and removed with the last, whichever datapath has them.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.br_meta import flow_mods, flow_tables, lease_store, listener
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.bridge import SCOPE, MetaBridge
from ovn_metadata.datapath.br_meta.flow_cache import BridgeFlows
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, COMMON_KEY, Group
from ovn_metadata.datapath.br_meta.pool import QUARANTINE_S, Lease, MetaPool, lease_for
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import HostError
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host.kernel import drift
from ovn_metadata.model import Attachment, Finding, Port
from ovn_metadata.ovs.vswitch import Vswitch

LOG = logging.getLogger(__name__)

COMMON = "common"  # an attachment that stands for br-meta and its listener, when no link is left
WATCH_INTERVAL_S = 0.75  # flows are to be back within 2 s

Groups = Mapping[str, Group]  # by bridge


class Nic(NamedTuple):
    """One MAC of a port. `groups(key)` returns its flows."""

    port: Port
    mac: str
    groups: Callable[[int], Groups]


class Plan(NamedTuple):
    attachment: Attachment
    link: str  # the port of br-meta by which its requests arrive
    nics: Sequence[Nic]
    is_addition: bool = False  # these are further NICs; the other leases are left alone

    def leases(self) -> dict[Lease, Nic]:
        return {lease_for(self.attachment.id, nic.port, nic.mac): nic for nic in self.nics}


class MetaSwitch:
    """Safe in any thread. Set-up holds the lock throughout; teardown, only to keep the books."""

    def __init__(self, config: Config, vswitch: Vswitch, drift_watch: drift.Watch) -> None:
        self.range = MetaRange(config.flow)
        self._vswitch = vswitch
        self._lock = threading.RLock()
        self._woken = threading.Event()
        self.bridge = MetaBridge(config, vswitch, drift_watch, self._woken.set)
        self._pool = MetaPool(self.range.keys, listener.connected_keys)
        self._flows: dict[str, BridgeFlows] = {}
        self._users: dict[str, RequestResync] = {}  # by attachment, from `enter` until `leave`
        self._short: dict[str, tuple[Attachment, int]] = {}  # those short of keys: how many got
        self._is_loaded = False
        self._is_watching = False
        self._leaving: set[int] = set()  # keys whose flows a teardown is deleting
        self._is_inherited = False  # what is on the host was made for leases that we do not have

    def resync(self, is_mine: Callable[[str], object], found: Collection[str]) -> set[str]:
        """Return the attachments that the caller has `found`, and those of its that have leases."""
        self._vswitch.wait_until_loaded()
        with self._lock:
            has_common = self.bridge.resync()
            if not self._is_loaded:
                self._load(has_common)
            attachments = {*found, *filter(is_mine, self._pool.attachments())}
            keys = [
                key for attachment in attachments for key in self._pool.held(attachment).values()
            ]
            for flows in self._flows.values():
                flows.invalidate([COMMON_KEY, *keys])
            return attachments or ({COMMON} if has_common and not self._is_in_use() else set())

    def _load(self, has_common: bool) -> None:
        port = self._vswitch.interface(listener.OUTER)
        issued = lease_store.read_issued(self.range, port.external_ids if port else {})
        if issued is not None:
            links = [link.external_ids for link in list(self.bridge.links.values())]
            self._pool.restore(lease_store.read_leases(self.range, links), issued)
        self._is_inherited = has_common and issued is None
        self._is_loaded = True

    def _is_in_use(self) -> bool:
        return bool(self._users or self.bridge.links)

    def enter(self, attachments: Iterable[str], request_resync: RequestResync) -> list[str]:
        """Make br-meta and the listener match, for these attachments. Return what did not."""
        self._users.update(dict.fromkeys(attachments, request_resync))  # which cuts a `leave` short
        with self._lock:
            if not self._is_watching:
                threading.Thread(target=self._watch, name="flows", daemon=True).start()
                self._is_watching = True
            if self._is_inherited:  # its connections could be anybody's
                self._remove_common()
            changes = self.bridge.build(lease_store.issued_label(self.range, self._pool.issued))
            if self._flows_on(BRIDGE).change([flow_tables.Common()]):
                changes.append("br-meta's tables")
            return changes

    def _flows_on(self, bridge: str) -> BridgeFlows:
        if bridge not in self._flows:
            self._flows[bridge] = BridgeFlows(bridge, self.range, self._pool.keys)
        return self._flows[bridge]

    def serve(
        self, plans: Sequence[Plan], changes: Mapping[str, Sequence[str]], shared: Groups
    ) -> dict[str, Provisioned | Exception]:
        """Give each NIC of the plans a lease and flows, and end their attachments' other leases.

        `changes` are what was done for each attachment so far. `shared` has a group for each
        bridge, other than br-meta, on which the NICs have flows.
        """
        with self._lock:
            wanted = {plan.attachment.id: plan.leases() for plan in plans}
            self._pool.take([lease for leases in wanted.values() for lease in leases])
            kept: dict[str, dict[int, Nic]] = {attachment: {} for attachment in wanted}
            lost: dict[Lease, int] = {}
            stored = []
            for plan in plans:
                attachment, leases = plan.attachment.id, wanted[plan.attachment.id]
                held = self._pool.held(attachment, leases if plan.is_addition else None)
                stored.append((plan.link, held))
                for lease, key in held.items():
                    if lease in leases:
                        kept[attachment][key] = leases[lease]
                    else:
                        lost[lease] = key
            self._hang_up(list(lost.values()))
            self._store(stored, lost)
            groups = [nic.groups(key) for nics in kept.values() for key, nic in nics.items()]
            put: set[int] = set()
            for bridge in [BRIDGE, *shared]:
                put |= self._flows_on(bridge).change(
                    [each[bridge] for each in [shared, *groups] if bridge in each], lost.values()
                )
            for lease in lost:
                self._pool.free(lease)
            results = {}
            for plan in plans:
                nics = kept[plan.attachment.id]
                done = [*changes[plan.attachment.id], *(["flows"] if put & nics.keys() else [])]
                results[plan.attachment.id] = self._outcome(plan, nics, done)
            return results

    def _store(
        self, held: Sequence[tuple[str, Mapping[Lease, int]]], lost: Collection[Lease]
    ) -> None:
        """Put these leases in the database, each on its link, or take them out if `lost`."""
        labels: dict[str, dict[str, str | None]] = {link: {} for link, _ in held}
        labels[listener.OUTER] = {**lease_store.issued_label(self.range, self._pool.issued)}
        for link, leases in held:
            for lease, key in leases.items():
                if lease in lost:
                    labels[link][lease_store.lease_key(self.range, key)] = None
                else:
                    labels[link].update(lease_store.lease_label(self.range, key, lease))
        self._vswitch.label(
            {name: news for name in labels if (news := self._unstored(name, labels[name]))}
        )

    def _unstored(self, name: str, labels: Mapping[str, str | None]) -> dict[str, str | None]:
        stored = port.external_ids if (port := self._vswitch.interface(name)) else {}
        return {key: value for key, value in labels.items() if stored.get(key) != value}

    def _hang_up(self, keys: Sequence[int]) -> None:
        """Admit no more, then abort the connections, while there are flows to carry the reset.

        One that was made between the abort and the end of the flows would wait in vain.
        """
        if keys and self.bridge.exists:
            flow_mods.stop_admitting(keys)
        if keys:
            listener.hang_up_meta_ips(keys)

    def _outcome(
        self, plan: Plan, nics: Mapping[int, Nic], changes: Sequence[str]
    ) -> Provisioned | Exception:
        """One that is short of keys first has those that it got published, and then fails."""
        attachment, before = plan.attachment, self._short.pop(plan.attachment.id, None)
        if len(nics) < len(plan.nics):
            self._short[attachment.id] = (attachment, len(nics))
            if not nics or (before and before[0] is attachment and before[1] == len(nics)):
                served = {nic.port.name for nic in nics.values()}
                lacking = [nic.port.name for nic in plan.nics if nic.port.name not in served]
                return HostError(
                    f"[flow] provider_cidr {self.range.network} is exhausted: no Meta IP is left "
                    f"for {', '.join(map(repr, lacking[:3])) or 'a further MAC'}. It has room for "
                    f"{len(self.range.keys)}, and a freed one rests for {QUARANTINE_S} s; "
                    "configure a larger range"
                )
            self._users[attachment.id](attachment.id)
        entries = {
            Key(SCOPE, ip): Entry(nic.port)
            for key, nic in nics.items()
            for ip in self.range.ips(key)
        }
        return Provisioned(entries, changes)

    def release(self, attachment: str, link: str, bridges: Sequence[str] = ()) -> None:
        """End an attachment's leases. `bridges` are those, besides br-meta, with its flows."""
        with self._lock:
            if not (held := self._pool.held(attachment)):
                return
            self._leaving.update(keys := list(held.values()))
            for flows in self._flows.values():
                flows.invalidate(keys)
        try:
            self._hang_up(keys)
            for bridge in [*bridges, *([BRIDGE] if self.bridge.exists else [])]:
                flow_mods.change_flows(bridge, [], keys)
            if link in self.bridge.links:
                names = [lease_store.lease_key(self.range, key) for key in keys]
                self._vswitch.label({link: dict.fromkeys(names)})
            with self._lock:
                for flows in self._flows.values():
                    flows.note_dropped(keys)
                for lease in held:
                    self._pool.free(lease)
        finally:
            self._leaving.difference_update(keys)

    def clear(self, bridge: str) -> None:
        """Delete all our flows from a plain bridge, on which no set-up may run meanwhile."""
        with self._lock:
            if self._is_inherited:  # its clients are to hear of its end, which takes these flows
                self._remove_common()
            self._flows.pop(bridge, None)
        if self._vswitch.bridge(bridge):
            flow_mods.prune_flows(bridge, [])

    def leave(self, attachment: str) -> None:
        """Call this when nothing else is left of an attachment."""
        with self._lock:
            self._users.pop(attachment, None)
            self._short.pop(attachment, None)
            if not self._is_in_use():
                self._remove_common(is_wanted=self._is_in_use)

    def _remove_common(self, is_wanted: Callable[[], bool] = bool) -> None:
        """A guest that arrives meanwhile waits for one step, and the rest stays for it."""
        self._flows.pop(BRIDGE, None)
        for step in self.bridge.steps_to_remove():
            if is_wanted():
                return
            step()
        self._is_inherited = False

    def inspect(self, plan: Plan, shared: Groups) -> list[Finding]:
        held, leases = self._pool.held(plan.attachment.id), plan.leases()
        nics = {held[lease]: nic for lease, nic in leases.items() if lease in held}
        if len(nics) < len(leases):
            detail = f"{len(leases) - len(nics)} port(s) have none from {self.range.network}"
        else:
            named = [f"{nic.port.name} is {self.range.ipv4(key)}" for key, nic in nics.items()]
            detail = "; ".join(named[:4]) + (f"; and {len(named) - 4} more" if named[4:] else "")
        groups = [shared, {BRIDGE: flow_tables.Common()}, *(n.groups(k) for k, n in nics.items())]
        return [
            Finding("Meta IP", len(nics) == len(leases), detail or "no port needs one"),
            *(
                _inspect_flows(bridge, [each[bridge] for each in groups if bridge in each])
                for bridge in [*shared, BRIDGE]
            ),
        ]

    def _watch(self) -> None:
        while True:
            self._woken.wait(WATCH_INTERVAL_S)
            self._woken.clear()
            try:
                with self._lock:
                    self._notice_drift()
            except Exception as error:  # the helper is being replaced
                LOG.debug("cannot count the flows: %s", error)

    def _notice_drift(self) -> None:
        """ovs-vswitchd starts without flows, and tells nobody. Counting them notices that too."""
        if self._users and not self.bridge.is_trusted:
            # Any set-up mends what all attachments share. They take turns: one may be leaving.
            attachment = next(iter(self._users))
            self._users[attachment] = request_resync = self._users.pop(attachment)
            request_resync(attachment)
        read = {name: flows for name, flows in self._flows.items() if flows.is_read}
        leaving = set(self._leaving)
        counts = flow_mods.count_flows(list(read)) if read else ()
        for (name, flows), count in zip(read.items(), counts, strict=True):
            if count is not None and not flows.count(leaving) <= count <= flows.count():
                LOG.warning("%s has %d flows of ours instead of %d", name, count, flows.count())
                flows.forget()
                for request_resync in set(self._users.values()):
                    request_resync(None)


def _inspect_flows(bridge: str, groups: Sequence[Group]) -> Finding:
    try:
        wrong = flow_mods.differing_flows(bridge, flow_mods.pack(groups))
    except HostError as error:
        return Finding(f"flows on {bridge}", False, str(error))
    cookies = ", ".join(f"{flow_tables.COOKIE | key:#x}" for key in wrong[:4])
    detail = f"those with cookie {cookies} are missing or changed" if wrong else "all are in place"
    return Finding(f"flows on {bridge}", not wrong, detail)


def make(parts: Parts) -> MetaSwitch:
    return MetaSwitch(parts.config, parts.vswitch, parts.drift)
