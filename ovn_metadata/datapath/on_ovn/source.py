"""The networks with a guest on this host: the southbound's bindings, joined with local OVS ports.

A guest counts only while it is both bound here and plugged in here. Unplugging thus revokes it
whatever the southbound says. A new OVS port counts once the southbound has been heard from since
it appeared, because until then the port may have changed hands without our knowing.
"""

from __future__ import annotations

import logging
import queue
import re
import time
from collections.abc import Callable, Iterable
from typing import Generic, TypeVar

from ovn_metadata.datapath.on_ovn.binding_index import BindingIndex, FromFile
from ovn_metadata.datapath.on_ovn.last_bindings import LastBindings, Remembered
from ovn_metadata.datapath.source import View
from ovn_metadata.model import Attachment
from ovn_metadata.ovn.southbound.bindings import Binding, News, Replica
from ovn_metadata.ovs.vswitch import Interface, Vswitch

LOG = logging.getLogger(__name__)

PATIENCE_S = 2  # at start, before the last known bindings stand in for the southbound's
BINDING_TIME_S = 15  # for ovn-controller to claim a new port, or all ports for a new Chassis row
LONGEST_DOUBT_S = 300  # for the southbound to come back, or be filled again; 404 is final

_NEUTRONS_VETH = re.compile(r"tap[0-9a-f]{8}-[0-9a-f]0")

V = TypeVar("V")


class _Index(Generic[V]):
    """Groups of values by key."""

    def __init__(self) -> None:
        self.groups: dict[str, dict[str, V]] = {}

    def put(self, key: str, member: str, value: V) -> None:
        self.groups.setdefault(key, {})[member] = value

    def drop(self, key: str, member: str) -> None:
        self.groups.get(key, {}).pop(member, None)
        if not self.groups.get(key):
            self.groups.pop(key, None)

    def get(self, key: str) -> Iterable[V]:
        return self.groups.get(key, {}).values()


class Southbound:
    def __init__(
        self,
        replica: Replica,
        vswitch: Vswitch,
        last: LastBindings,
        from_file: Callable[[str], FromFile],
        wake: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._replica, self._vswitch, self._last = replica, vswitch, last
        self._binding_index, self._wake, self._clock = BindingIndex(from_file), wake, clock
        self._started_at = clock()
        self._interface_changes: queue.SimpleQueue[tuple[Interface | None, Interface | None]] = (
            queue.SimpleQueue()
        )
        self._files_changed = False
        self._early = News()  # what arrives before the first full view
        self._synced = False
        self._stand_ins: list[Remembered] | None = None
        self._bindings: dict[str, Binding] = {}  # by row
        self._network_ids: dict[str, str] = {}  # by datapath
        self._on_datapath: _Index[Binding] = _Index()
        self._behind_iface_id: _Index[Binding] = _Index()
        self._interfaces: _Index[Interface] = _Index()  # by iface-id
        self._unconfirmed: dict[str, Interface] = {}  # by row
        self._recent: dict[str, Interface] = {}  # by row, those that may yet be bound
        self._dirty: set[str] = set()  # binding rows
        self._once_bound: set[str] = set()  # interface rows
        self._awaited: dict[str, Interface] = {}  # by row, those whose binding should come back
        self._chassis: str | None = None  # our row at the last full view; empty if it was missing
        self._await_until = self._hold_until = 0.0
        self._bridge = ""
        vswitch.subscribe(self._on_interfaces)

    def instance_files_changed(self) -> None:
        self._files_changed = True
        self._wake()

    def _on_interfaces(self, changed: list[tuple[Interface | None, Interface | None]]) -> None:
        self._replica.set_chassis_name(self._vswitch.system_id)
        for pair in changed:
            self._interface_changes.put(pair)
        self._wake()

    def poll(self) -> View:
        if not self._vswitch.loaded:
            return View({}, loaded=False, complete=False)
        now, news = self._clock(), self._replica.take_news()
        self._take_interfaces()
        if not self._synced and not self._catch_up(news, now):
            loaded = bool(self._stand_ins)
            return View(
                self._changed_attachments(), loaded, complete=False, expecting=self._expecting(now)
            )
        self._take(news)
        self._confirm(news.heard_at)  # only now: a stand-in may be a previous owner's
        if news.settled:
            self._last.vouch()
        expecting = self._expecting(now)
        holding = self._is_holding(news, now)
        complete = (
            news.settled and bool(news.chassis) and not holding and self._vswitch.database.live
        )
        return View(
            self._changed_attachments(),
            True,
            complete,
            expecting or holding or (self._replica.database.live and not news.settled),
        )

    def _is_holding(self, news: News, now: float) -> bool:
        """Whether bindings may be missing only because OVN has yet to restore them."""
        if news.settled and self._chassis != news.chassis:
            if self._chassis is None:  # we have just started, perhaps with all of OVN
                self._awaited, self._await_until = dict(self._recent), now + BINDING_TIME_S
            else:  # our row, or the whole database, is being made again; ovn-northd may be slow
                self._awaited = {
                    interface.uuid: interface
                    for interface in self._vswitch.interfaces()
                    if interface.uuid in self._once_bound
                }
                self._await_until = now + LONGEST_DOUBT_S
                self._hold_until = now + BINDING_TIME_S  # for external ports, which leave no sign
            self._chassis = news.chassis
        self._awaited = {
            uuid: interface
            for uuid, interface in self._awaited.items()
            if now < self._await_until
            and uuid in self._interfaces.groups.get(interface.iface_id, ())
            and not self._has_network(interface)
        }
        return bool(self._awaited) or now < self._hold_until

    def _has_network(self, interface: Interface) -> bool:
        return interface.uuid not in self._unconfirmed and any(
            binding.datapath in self._network_ids
            for binding in self._behind_iface_id.get(interface.iface_id)
        )

    def _catch_up(self, news: News, now: float) -> bool:
        """Before the first full view: return whether `news` now is one, else use stand-ins."""
        self._early.bindings |= news.bindings
        self._early.networks |= news.networks
        if news.settled:
            self._synced = True
            gone = self._stand_ins or []
            news.bindings = {row.binding.name: None for row in gone} | self._early.bindings
            news.networks = {row.binding.datapath: None for row in gone} | self._early.networks
            self._early, self._stand_ins = News(), None
            self._last.save({})
        elif self._stand_ins is None and (
            now > self._started_at + PATIENCE_S or self._replica.database.has_failed
        ):
            self._stand_ins = self._last.load()
            if self._stand_ins:
                LOG.warning("serving the guests last known, until the southbound answers")
            for row in self._stand_ins:
                if (interface := self._unconfirmed.get(row.plug_id)) and (
                    interface.iface_id == _iface_id(row.binding)
                ):
                    del self._unconfirmed[row.plug_id]
            self._take(
                News(
                    {row.binding.name: row.binding for row in self._stand_ins},
                    {row.binding.datapath: row.network for row in self._stand_ins},
                )
            )
        return self._synced

    def _take_interfaces(self) -> None:
        while not self._interface_changes.empty():
            before, after = self._interface_changes.get()
            if (
                before
                and after
                and (before.iface_id, before.bridge) == (after.iface_id, after.bridge)
            ):
                continue
            if before:
                self._interfaces.drop(before.iface_id, before.uuid)
                self._unconfirmed.pop(before.uuid, None)
                self._recent.pop(before.uuid, None)
                self._once_bound.discard(before.uuid)
                self._touch_iface_id(before.iface_id)
            if after and after.iface_id:
                self._interfaces.put(after.iface_id, after.uuid, after)
                self._unconfirmed[after.uuid] = after
                self._touch_iface_id(after.iface_id)
                if not _seems_a_localport(after):
                    self._recent[after.uuid] = after
                self._replica.database.ping()

    def _confirm(self, heard_at: float) -> None:
        for interface in [each for each in self._unconfirmed.values() if each.seen_at < heard_at]:
            del self._unconfirmed[interface.uuid]
            self._touch_iface_id(interface.iface_id)

    def _take(self, news: News) -> None:
        for datapath, network in news.networks.items():
            self._network_ids.pop(datapath, None)
            if network:
                self._network_ids[datapath] = network
            self._dirty.update(self._on_datapath.groups.get(datapath, ()))
        for row, binding in news.bindings.items():
            if before := self._bindings.pop(row, None):
                self._on_datapath.drop(before.datapath, row)
                self._behind_iface_id.drop(_iface_id(before), row)
            if binding:
                self._bindings[row] = binding
                self._on_datapath.put(binding.datapath, row, binding)
                self._behind_iface_id.put(_iface_id(binding), row, binding)
            self._dirty.add(row)

    def _touch_iface_id(self, iface_id: str) -> None:
        self._dirty.update(self._behind_iface_id.groups.get(iface_id, ()))

    def _expecting(self, now: float) -> bool:
        """Whether a port was plugged in a moment ago, and is not bound yet."""
        self._recent = {
            uuid: interface
            for uuid, interface in self._recent.items()
            if self._may_yet_arrive(interface, now)
        }
        return bool(self._recent)

    def _may_yet_arrive(self, interface: Interface, now: float) -> bool:
        if interface.bridge != self._vswitch.integration_bridge:
            return False
        if interface.uuid in self._unconfirmed:
            return now < interface.seen_at + LONGEST_DOUBT_S
        bound = self._behind_iface_id.get(interface.iface_id)
        return not bound and now < interface.seen_at + BINDING_TIME_S

    def _changed_attachments(self) -> dict[str, Attachment | None]:
        if self._files_changed or self._bridge != self._vswitch.integration_bridge:
            self._files_changed, self._bridge = False, self._vswitch.integration_bridge
            self._dirty.update(self._bindings)
        rows = {row: self._present(row) for row in self._dirty}
        self._dirty = set()
        self._once_bound.update(present.plug_id for present in rows.values() if present)
        if rows and self._synced:
            self._last.save(rows)
        return self._binding_index.update(rows)

    def _present(self, row: str) -> Remembered | None:
        """Return a binding if it counts: a localport, or a guest's port that is plugged in."""
        binding = self._bindings.get(row)
        if not binding or not (network := self._network_ids.get(binding.datapath)):
            return None
        plug_id = self._plug_id(binding)
        return None if plug_id is None else Remembered(binding, network, plug_id)

    def _plug_id(self, binding: Binding) -> str | None:
        if binding.type:  # an external port is behind a physical NIC
            return ""
        rows = [
            interface.uuid
            for interface in self._interfaces.get(_iface_id(binding))
            if interface.bridge == self._bridge
        ]
        # A previous owner's row may linger beside the new one, and must not vouch for it.
        return min(rows, default=None) if self._unconfirmed.keys().isdisjoint(rows) else None


def _seems_a_localport(interface: Interface) -> bool:
    """Nova names a tap after its port; Neutron's agent, after the network."""
    return any(key.startswith("ovn-metadata:") for key in interface.external_ids) or bool(
        _NEUTRONS_VETH.fullmatch(interface.name)
        and not interface.iface_id.startswith(interface.name.removeprefix("tap"))
    )


def _iface_id(binding: Binding) -> str:
    """A trunk's subport comes through its parent's OVS port."""
    return binding.parent or binding.name
