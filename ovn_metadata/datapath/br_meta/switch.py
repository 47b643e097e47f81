"""What the flow and bridge datapaths share: br-meta, the Meta IPs, and the flows of each port.

A lease is stored before it has flows, and has flows before it is in the guest table. It ends the
other way round. So whatever a crash leaves behind, a Meta IP never stands for two guests.

br-meta is built for the first attachment and removed with the last, whichever datapath has them.
"""

from __future__ import annotations

import logging
import random
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.br_meta import flow_mods, flow_tables, listener, pool
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.bridge import SCOPE, MetaBridge
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, COMMON_KEY, Group
from ovn_metadata.datapath.br_meta.pool import QUARANTINE_S, Lease, MetaPool, lease_for
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import HostError
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host import namespaces, openflow
from ovn_metadata.model import Attachment, Finding, Port
from ovn_metadata.system import watcher

LOG = logging.getLogger(__name__)

COMMON = "common"  # an attachment that stands for br-meta and its listener, when no link is left
WATCH_INTERVAL_S = 0.75  # flows are to be back within 2 s

Entries = Mapping[Key, Entry]
Groups = Mapping[str, Group]  # by bridge
_TABLES = {BRIDGE: flow_tables.Common()}


class Nic(NamedTuple):
    """One MAC of a port. `groups(key)` returns its flows."""

    port: Port
    mac: str
    groups: Callable[[int], Groups]


class Plan(NamedTuple):
    """The NICs that one attachment is to have on br-meta."""

    attachment: Attachment
    link: str  # the port of br-meta by which its requests arrive
    nics: Sequence[Nic]
    shared: Groups  # a group for each other bridge on which the NICs have flows
    served: Entries | None = None  # if `nics` are further ones: the others, which are left alone
    by_owner: bool = True  # a NIC's lease, and so its connections, end when it changes hands

    def leases(self) -> dict[Lease, Nic]:
        name = self.attachment.id
        return {lease_for(name, n.port, n.mac, by_owner=self.by_owner): n for n in self.nics}


class MetaSwitch:
    """The leases and flows of all attachments on br-meta. Safe in any thread.

    Set-up holds the lock throughout; teardown, only to keep the books.
    """

    def __init__(self, parts: Parts) -> None:
        self.range = MetaRange(parts.config.flow)
        self._vswitch = parts.vswitch
        self._lock = threading.RLock()
        self._watch = watcher.Task(self._check)
        self.bridge = MetaBridge(parts, self._watch.wake)
        self._pool = MetaPool(self.range.keys, self._connected_keys)
        self._flows: dict[str, flow_mods.BridgeFlows] = {}  # of the bridges that have been read
        self._users: dict[str, RequestResync] = {}  # by attachment, from `enter` to `release`
        self._also_counted: dict[openflow.Query, tuple[int, Callable[[], None]]] = {}
        self._is_loaded = False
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
            keys = [key for each in attachments for key in self._pool.held(each).values()]
            for flows in self._flows.values():
                flows.invalidate([COMMON_KEY, *keys])
            return attachments or ({COMMON} if has_common and not self._is_in_use() else set())

    def _load(self, has_common: bool) -> None:
        port = self._vswitch.interface(listener.OUTER)
        issued = pool.read_issued(self.range, port.external_ids if port else {})
        if issued is not None:
            links = [link.external_ids for _, link in self.bridge.links()]
            self._pool.restore(pool.read_leases(self.range, links), issued)
        self._is_inherited = has_common and issued is None
        self._is_loaded = True

    def _connected_keys(self) -> set[int]:
        """Return the keys that have a connection. Not every kernel lets us abort one."""
        found = namespaces.describe_namespace(listener.NAMESPACE)
        return set(filter(None, map(self.range.key_of, found["connected"] if found else ())))

    def attachments(self) -> set[str]:
        """Return those that have entered or have leases. It never waits."""
        return {*self._users, *self._pool.attachments()}

    def _is_in_use(self) -> bool:
        return bool(self._users or self.bridge.links())

    def enter(self, attachments: Iterable[str], request_resync: RequestResync) -> list[str]:
        """Make br-meta and the listener match, for these attachments. Return what did not."""
        self._users.update(dict.fromkeys(attachments, request_resync))  # which cuts a `leave` short
        with self._lock:
            self._watch.wake(WATCH_INTERVAL_S)
            if self._is_inherited:  # its connections could be anybody's
                self._remove_common()
            changes = self.bridge.build(pool.issued_label(self.range, self._pool.issued))
            if self._put(BRIDGE, [_TABLES]):
                changes.append("br-meta's tables")
            return changes

    def _put(self, bridge: str, groups: Iterable[Groups]) -> set[int]:
        """Make those of the groups match that are on a bridge. Return the keys that did not."""
        if bridge not in self._flows:
            keep = [COMMON_KEY, *self._pool.keys()]
            self._flows[bridge] = flow_mods.BridgeFlows(bridge, self.range, keep)
        return self._flows[bridge].put([each[bridge] for each in groups if bridge in each])

    def serve(self, plans: Sequence[Plan], done: Mapping[str, list[str]]) -> dict[str, Provisioned]:
        """Give each NIC of the plans a lease and flows, and end their attachments' other leases.

        `done` has the changes that were made for each attachment so far.
        """
        with self._lock:
            wanted = [(plan, plan.leases()) for plan in plans]
            for plan, leases in wanted:
                for lease, nic in () if plan.by_owner else leases.items():  # as version 1 had them
                    self._pool.rename(lease_for(lease.attachment, nic.port, nic.mac), lease)
            self._pool.take([lease for _, leases in wanted for lease in leases])
            kept: list[tuple[Plan, dict[int, Nic]]] = []
            labels = {listener.OUTER: pool.issued_label(self.range, self._pool.issued)}
            for plan, leases in wanted:
                held = self._pool.held(plan.attachment.id, None if plan.served is None else leases)
                lost = {lease: held.pop(lease) for lease in held.keys() - leases.keys()}
                self._end({plan.link: lost}, list(plan.shared))
                kept.append((plan, {key: leases[lease] for lease, key in held.items()}))
                labels.setdefault(plan.link, {}).update(pool.labels(self.range, held))
            self._store(labels)
            shared = {bridge: group for plan in plans for bridge, group in plan.shared.items()}
            groups = [shared, *(nic.groups(key) for _, nics in kept for key, nic in nics.items())]
            put = {key for bridge in [BRIDGE, *shared] for key in self._put(bridge, groups)}
            results = {}
            for plan, nics in kept:
                changes = done[plan.attachment.id] + (["flows"] if put & nics.keys() else [])
                results[plan.attachment.id] = self._outcome(plan, nics, changes)
            return results

    def _store(self, labels: Mapping[str, Mapping[str, str | None]]) -> None:
        """Write those of the ports' external ids that differ. None removes one."""
        changes = {}
        for name, wanted in labels.items():
            stored = port.external_ids if (port := self._vswitch.interface(name)) else {}
            if differing := {key: text for key, text in wanted.items() if stored.get(key) != text}:
                changes[name] = differing
        self._vswitch.label(changes)

    def _outcome(self, plan: Plan, nics: Mapping[int, Nic], changes: Sequence[str]) -> Provisioned:
        """Return a plan's result. One that is short of keys serves the NICs that have one."""
        failure = None
        if len(nics) < len(plan.nics):
            served = {nic.port.name for nic in nics.values()}
            lacking = [nic.port.name for nic in plan.nics if nic.port.name not in served]
            failure = HostError(
                f"[flow] provider_cidr {self.range.network} is exhausted: no Meta IP is left "
                f"for {', '.join(map(repr, lacking[:3])) or 'a further MAC'}. It has room for "
                f"{len(self.range.keys)}, and a freed one rests for {QUARANTINE_S} s; "
                "configure a larger range"
            )
        entries = dict(plan.served or {})
        for key, nic in nics.items():
            entries.update({Key(SCOPE, ip): Entry(nic.port) for ip in self.range.ips(key)})
        return Provisioned(entries, changes, failure)

    def release(self, links: Mapping[str, str], bridges: Sequence[str] = ()) -> None:
        """End the leases of attachments, each given with its link. `bridges` have flows too."""
        by_link: dict[str, dict[Lease, int]] = {}
        with self._lock:
            for attachment, link in links.items():
                self._users.pop(attachment, None)
                by_link.setdefault(link, {}).update(self._pool.held(attachment))
        self._end(by_link, bridges)

    def _end(self, by_link: Mapping[str, Mapping[Lease, int]], bridges: Sequence[str]) -> None:
        """End leases: first their connections and flows, then their records."""
        held = {lease: key for leases in by_link.values() for lease, key in leases.items()}
        if not (keys := list(held.values())):
            return
        with self._lock:
            self._leaving.update(keys)
            for flows in self._flows.values():
                flows.invalidate(keys)
        try:
            for bridge in [*([BRIDGE] if self.bridge.exists else []), *bridges]:
                flow_mods.change_flows(bridge, drop=keys)
            labels = {link: pool.labels(self.range, by_link[link]) for link in by_link}
            self._store({link: dict.fromkeys(labels[link]) for link in labels})
            with self._lock:
                for lease, key in held.items():
                    self._pool.free(lease)
                    for flows in self._flows.values():
                        flows.counts.pop(key, None)
        finally:
            self._leaving.difference_update(keys)

    def clear(self, bridge: str) -> None:
        """Delete all our flows from a plain bridge, on which no set-up may run meanwhile."""
        with self._lock:
            if self._is_inherited:  # its clients are to hear of its end, which takes these flows
                self._remove_common()
            self._flows.pop(bridge, None)
        if self._vswitch.bridge(bridge):
            flow_mods.change_flows(bridge, keep_only=[])

    def leave(self) -> None:
        """Remove br-meta, if nothing is left of any attachment."""
        with self._lock:
            if not self._is_in_use():
                self._remove_common(is_wanted=self._is_in_use)

    def _remove_common(self, is_wanted: Callable[[], bool] = bool) -> None:
        """Remove br-meta. A guest that arrives meanwhile waits one step, and the rest stays."""
        self._flows.pop(BRIDGE, None)
        for step in self.bridge.steps_to_remove():
            if is_wanted():
                return
            step()
        self._is_inherited = False

    def inspect(self, links: Sequence[str], plan: Plan | None) -> list[Finding]:
        """Describe the hops from an attachment's links on. It has a `plan` if they are open."""
        link = self.bridge.inspect_ports(f"link to {BRIDGE}", links)
        return [link, *(self._inspect_plan(plan) if plan else ()), *self.bridge.inspect_listener()]

    def _inspect_plan(self, plan: Plan) -> list[Finding]:
        held, leases = self._pool.held(plan.attachment.id), plan.leases()
        nics = {held[lease]: nic for lease, nic in leases.items() if lease in held}
        if len(nics) < len(leases):
            detail = f"{len(leases) - len(nics)} port(s) have none from {self.range.network}"
        else:
            named = [f"{nic.port.name} is {self.range.ipv4(key)}" for key, nic in nics.items()]
            detail = "; ".join(named[:4]) + (f"; and {len(named) - 4} more" if named[4:] else "")
        groups = [plan.shared, _TABLES, *(nic.groups(key) for key, nic in nics.items())]
        meta_ip = Finding("Meta IP", len(nics) == len(leases), detail or "no port needs one")
        return [meta_ip, *(_inspect_flows(bridge, groups) for bridge in [*plan.shared, BRIDGE])]

    def expect(self, query: openflow.Query, count: int, on_drift: Callable[[], None]) -> None:
        """Count these flows too from now on, and call `on_drift` if there are more or fewer."""
        self._also_counted[query] = count, on_drift
        self._watch.wake(WATCH_INTERVAL_S)

    def _check(self) -> float | None:
        with self._lock:
            try:
                self._notice_drift()
            except Exception as error:  # the helper is being replaced
                LOG.debug("cannot count the flows: %s", error)
            return WATCH_INTERVAL_S if self._users or self._also_counted else None

    def _notice_drift(self) -> None:
        """Count our flows, since ovs-vswitchd starts without any and tells nobody."""
        if self._users and not self.bridge.is_trusted:
            # Any set-up repairs what all attachments share. Not always the same: it may be leaving.
            attachment, request_resync = random.choice(list(self._users.items()))
            request_resync(attachment)
        leaving, also, read = set(self._leaving), self._also_counted.copy(), self._flows.copy()
        counts = openflow.count_flows([*also, *((it, *flow_mods.cookies_on(it), 0) for it in read)])
        for (expected, on_drift), count in zip(also.values(), counts, strict=False):
            if count not in (None, expected):
                on_drift()
        for (name, flows), count in zip(read.items(), counts[len(also) :], strict=True):
            if count is not None and not flows.count(leaving) <= count <= flows.count():
                LOG.warning("%s has %d flows of ours instead of %d", name, count, flows.count())
                del self._flows[name]
                for request_resync in set(self._users.values()):
                    request_resync(None)


def _inspect_flows(bridge: str, groups: Iterable[Groups]) -> Finding:
    packed = flow_mods.pack(each[bridge] for each in groups if bridge in each)
    try:
        wrong, _ = flow_mods.change_flows(bridge, verify=packed, dry_run=True)
    except HostError as error:
        return Finding(f"flows on {bridge}", False, str(error))
    cookies = ", ".join(f"{flow_tables.COOKIE | key:#x}" for key in wrong[:4])
    detail = f"those with cookie {cookies} are missing or changed" if wrong else "all are in place"
    return Finding(f"flows on {bridge}", not wrong, detail)
