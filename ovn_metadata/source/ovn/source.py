"""The networks with a guest on this host: the southbound's bindings, joined with local OVS ports.

A guest counts only while it is both bound here and plugged in here. Unplugging thus revokes it
whatever the southbound says. A new OVS port counts once the southbound has been heard from since
it appeared, because until then the port may have changed hands without our knowing.

A server that answers may still be stale. So a guest waits while its port's device id is not the
instance that the hypervisor plugged in. An external port leaves no such record here, and waits
unless the southbound has been heard from within EXTERNAL_FRESH_S.

The source as a whole is in one `Phase`:

    CONNECTING   There has been no full view of the southbound. Nobody is served.
                 -> STANDING_IN  after WAIT_TIMEOUT_S, or once connecting has failed
                 -> STARTING     at the first full view
    STANDING_IN  The last known bindings are served, for the OVS ports that they had.
                 -> STARTING     at the first full view
    STARTING     All of OVN may have just started, so nothing is removed while a port is expected.
                 -> FOLLOWING    after BINDING_TIME_S
    FOLLOWING    What the southbound lacks is gone, once no port is AWAITED.
    RESTORING    Nothing is removed, for the sake of external ports, which leave no sign here.
                 -> FOLLOWING    after BINDING_TIME_S
    The last three -> RESTORING  when our Chassis row, or the whole database, goes or is made again

Each OVS port with an iface-id is in one `State`. Only a NEW one keeps its binding from counting.
While a guest's port is NEW, UNBOUND or AWAITED it is expected, and unknown addresses wait.

    NEW      The southbound has not been heard from since it appeared.
             -> UNBOUND  once it has
             -> CLAIMED  if the last known bindings stand in, and name this very port
    UNBOUND  ovn-controller may be about to claim it.
             -> CLAIMED  when it has a binding
             -> IDLE     BINDING_TIME_S after it appeared
    IDLE     It has never had a binding.
             -> CLAIMED  when it has one
    CLAIMED  It has a binding, or has had one.
             -> AWAITED  when the source begins RESTORING
    AWAITED  Its binding should come back, but ovn-northd may be slow.
             -> CLAIMED  when it has, or after LONGEST_WAIT_S
"""

from __future__ import annotations

import enum
import logging
import queue
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ovn_metadata.model import Attachment
from ovn_metadata.ovn.southbound.bindings import Binding, Replica, Updates
from ovn_metadata.ovs.vswitch import Interface, Vswitch
from ovn_metadata.source.base import View
from ovn_metadata.source.ovn.binding_index import BindingIndex, FromFile
from ovn_metadata.source.ovn.last_bindings import LastBindings, LocalBinding
from ovn_metadata.system import conditions

LOG = logging.getLogger(__name__)

WAIT_TIMEOUT_S = 2  # at start, before the last known bindings stand in for the southbound's
BINDING_TIME_S = 15  # for ovn-controller to claim a new port, or all ports for a new Chassis row
SILENCE_S = 10  # before the operator is told that a new port waits for the southbound
LONGEST_WAIT_S = 300  # for the southbound to come back, or be filled again; 404 is final
SEARCH_AFTER_S = (2, 6)  # when a plugged port that lacks its binding is searched for
EXTERNAL_PING_S, EXTERNAL_FRESH_S = 3, 10

_NEUTRONS_VETH = re.compile(r"tap[0-9a-f]{8}-[0-9a-f]0")

V = TypeVar("V")

Phase = enum.Enum("Phase", "CONNECTING STANDING_IN STARTING FOLLOWING RESTORING")
State = enum.Enum("State", "NEW UNBOUND IDLE CLAIMED AWAITED")


@dataclass
class _Plug:
    interface: Interface
    state: State = State.NEW
    expected_until: float = 0.0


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


class OvnSource:
    """Joins the replica with the OVS ports. `from_file` finds a plain OVN port's instance."""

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
        self._phase, self._phase_ends_at = Phase.CONNECTING, clock() + WAIT_TIMEOUT_S
        self._interface_changes: queue.SimpleQueue[tuple[Interface | None, Interface | None]] = (
            queue.SimpleQueue()
        )
        self._files_changed = False
        self._early = Updates()  # what arrives before the first full view
        self._bindings: dict[str, Binding] = {}  # by row
        self._network_ids: dict[str, str] = {}  # by datapath
        self._on_datapath: _Index[Binding] = _Index()
        self._behind_iface_id: _Index[Binding] = _Index()
        self._plugs: _Index[_Plug] = _Index()  # by iface-id
        self._pending: dict[str, _Plug] = {}  # by row: those that are NEW, UNBOUND or AWAITED
        self._dirty: set[str] = set()  # binding rows
        self._chassis = ""  # our row at the last full view, if it was there
        self._bridge = ""
        self._externals: set[str] = set()  # binding rows
        self._is_fresh, self._ping_at = False, 0.0  # both for the sake of those
        self._searches: dict[str, list[float]] = {}  # by iface-id: when
        replica.database.position = last.position()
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
        now, updates = self._clock(), self._replica.take_updates()
        self._take_interfaces()
        if not self._has_synced and not updates.settled:
            self._before_first_view(updates, now)
            changed = self._changed_attachments()
            return View(changed, bool(self._bindings), complete=False, expecting=self._expects(now))
        if not self._has_synced:
            self._replace_stand_ins(updates, now)
        self._take(updates)
        self._follow_chassis(updates, now)
        for plug in list(self._pending.values()):  # only now: a stand-in may be a previous owner's
            self._advance(plug, updates.heard_at, now)
        self._check_freshness(updates.heard_at, now)
        self._search(now)
        self._report_silence(now)
        expecting = self._expects(now)
        holding = (
            self._phase is Phase.RESTORING
            or (self._phase is Phase.STARTING and expecting)
            or any(plug.state is State.AWAITED for plug in self._pending.values())
        )
        return View(
            self._changed_attachments(),
            True,
            updates.settled
            and bool(updates.chassis)
            and not holding
            and self._vswitch.database.live,
            expecting or holding or (self._replica.database.live and not updates.settled),
        )

    @property
    def _has_synced(self) -> bool:
        return self._phase not in (Phase.CONNECTING, Phase.STANDING_IN)

    def _before_first_view(self, updates: Updates, now: float) -> None:
        self._early.bindings |= updates.bindings
        self._early.networks |= updates.networks
        is_late = now > self._phase_ends_at or self._replica.database.has_failed
        if self._phase is Phase.STANDING_IN or not is_late:
            return
        self._phase, stand_ins = Phase.STANDING_IN, self._last.load()
        if stand_ins:
            LOG.warning("serving the guests last known, until the southbound answers")
        for row in stand_ins:
            plug = self._pending.get(row.plug_id)
            if plug and plug.interface.iface_id == _iface_id(row.binding):
                self._move(plug, State.CLAIMED)
        self._take(
            Updates(
                {row.binding.name: row.binding for row in stand_ins},
                {row.binding.datapath: row.network for row in stand_ins},
            )
        )

    def _replace_stand_ins(self, updates: Updates, now: float) -> None:
        self._phase, self._phase_ends_at = Phase.STARTING, now + BINDING_TIME_S
        self._take(Updates(dict.fromkeys(self._bindings), dict.fromkeys(self._network_ids)))
        self._take(self._early)
        self._early, self._chassis = Updates(), updates.chassis
        self._last.save({}, self._replica.database.position)

    def _follow_chassis(self, updates: Updates, now: float) -> None:
        if updates.settled and updates.chassis != self._chassis:
            self._phase, self._phase_ends_at = Phase.RESTORING, now + BINDING_TIME_S
            self._chassis = updates.chassis
            for plug in (plug for group in self._plugs.groups.values() for plug in group.values()):
                if plug.state in (State.CLAIMED, State.AWAITED) and self._is_a_guests(plug):
                    self._move(plug, State.AWAITED, now + LONGEST_WAIT_S)
        elif now >= self._phase_ends_at:
            self._phase = Phase.FOLLOWING

    def _move(self, plug: _Plug, state: State, expected_until: float = 0.0) -> None:
        if State.NEW in (plug.state, state):
            self._touch_iface_id(plug.interface.iface_id)
        plug.state, plug.expected_until = state, expected_until
        if state in (State.IDLE, State.CLAIMED):
            self._pending.pop(plug.interface.uuid, None)
        else:
            self._pending[plug.interface.uuid] = plug

    def _advance(self, plug: _Plug, heard_at: float, now: float) -> None:
        if plug.state is State.NEW:
            if plug.interface.seen_at >= heard_at:
                return
            self._move(plug, State.UNBOUND, plug.interface.seen_at + BINDING_TIME_S)
        bindings = self._behind_iface_id.get(plug.interface.iface_id)
        if any(binding.datapath in self._network_ids for binding in bindings):
            self._move(plug, State.CLAIMED)
        elif now >= plug.expected_until:
            self._move(plug, State.IDLE if plug.state is State.UNBOUND else State.CLAIMED)

    def _check_freshness(self, heard_at: float, now: float) -> None:
        if self._externals and now >= max(self._ping_at, heard_at + EXTERNAL_PING_S):
            self._ping_at = now + EXTERNAL_PING_S
            self._replica.database.ping()
        if self._is_fresh != (is_fresh := bool(heard_at) and now < heard_at + EXTERNAL_FRESH_S):
            self._is_fresh = is_fresh
            self._dirty |= self._externals

    def _search(self, now: float) -> None:
        """Have the replica look further while a guest's port lacks a binding that matches it."""
        for iface_id, times in list(self._searches.items()):
            if now < times[0]:
                continue
            is_late = any(map(self._is_a_guests, self._plugs.get(iface_id))) and all(
                map(self._why_pending, self._behind_iface_id.get(iface_id))
            )
            if is_late:
                self._replica.search()
            del times[0]
            if not (is_late and times):
                del self._searches[iface_id]

    def _expects(self, now: float) -> bool:
        pending = self._pending.values()
        return any(now < plug.expected_until and self._is_a_guests(plug) for plug in pending)

    def _report_silence(self, now: float) -> None:
        database = self._replica.database
        new = (plug.interface for plug in self._pending.values() if plug.state is State.NEW)
        if database.live and any(now > interface.seen_at + SILENCE_S for interface in new):
            conditions.set("database_silent", f"{database} is silent, so new ports are not served")
        else:
            conditions.clear("database_silent")

    def _is_a_guests(self, plug: _Plug) -> bool:
        is_on_ovn = plug.interface.bridge == self._vswitch.integration_bridge
        return is_on_ovn and not _seems_a_localport(plug.interface)

    def _take_interfaces(self) -> None:
        while not self._interface_changes.empty():
            before, after = self._interface_changes.get()
            if (
                before
                and after
                and (before.seen_at, before.bridge) == (after.seen_at, after.bridge)
            ):
                if same := self._plugs.groups.get(after.iface_id, {}).get(after.uuid):
                    same.interface = after
                if (before.ofport == -1) != (after.ofport == -1):
                    self._touch_iface_id(after.iface_id)
                continue
            if before:
                self._plugs.drop(before.iface_id, before.uuid)
                self._pending.pop(before.uuid, None)
                self._touch_iface_id(before.iface_id)
            if after and after.iface_id:
                self._plugs.put(after.iface_id, after.uuid, plug := _Plug(after))
                self._move(plug, State.NEW, after.seen_at + LONGEST_WAIT_S)
                self._replica.database.ping()

    def _take(self, updates: Updates) -> None:
        for datapath, network in updates.networks.items():
            self._network_ids.pop(datapath, None)
            if network:
                self._network_ids[datapath] = network
            self._dirty.update(self._on_datapath.groups.get(datapath, ()))
        for row, binding in updates.bindings.items():
            if before := self._bindings.pop(row, None):
                self._on_datapath.drop(before.datapath, row)
                self._behind_iface_id.drop(_iface_id(before), row)
                self._externals.discard(row)
                self._search_later(_iface_id(before))
            if binding:
                self._bindings[row] = binding
                self._on_datapath.put(binding.datapath, row, binding)
                self._behind_iface_id.put(_iface_id(binding), row, binding)
                if binding.type == "external":
                    self._externals.add(row)
            self._dirty.add(row)

    def _touch_iface_id(self, iface_id: str) -> None:
        self._dirty.update(self._behind_iface_id.groups.get(iface_id, ()))
        self._search_later(iface_id)

    def _search_later(self, iface_id: str) -> None:
        self._searches[iface_id] = [self._clock() + after_s for after_s in SEARCH_AFTER_S]

    def _changed_attachments(self) -> dict[str, Attachment | None]:
        if self._files_changed or self._bridge != self._vswitch.integration_bridge:
            self._files_changed, self._bridge = False, self._vswitch.integration_bridge
            self._dirty.update(self._bindings)
        rows = {row: self._present(row) for row in self._dirty}
        self._dirty = set()
        for present in filter(None, rows.values()):
            for plug in self._plugs.get(_iface_id(present.binding)):
                if plug.state is State.IDLE:
                    self._move(plug, State.CLAIMED)
        if rows and self._has_synced:
            self._last.save(rows, self._replica.database.position)
        return self._binding_index.update(rows)

    def _present(self, row: str) -> LocalBinding | None:
        """Return a binding if it counts: a localport, or a guest's port that is plugged in."""
        binding = self._bindings.get(row)
        if not binding or not (network := self._network_ids.get(binding.datapath)):
            return None
        if (plug_id := self._plug_id(binding)) is None:
            return None
        return LocalBinding(binding, network, plug_id, self._why_pending(binding))

    def _why_pending(self, binding: Binding) -> str:
        """Return why a binding may be a previous owner's; empty if nothing suggests that."""
        if binding.type == "external" and not self._is_fresh:
            return "it is an external port, and the southbound cannot confirm whose it is now"
        if binding.type or not binding.device_id:
            return ""
        for interface in (plug.interface for plug in self._plugs.get(_iface_id(binding))):
            if interface.ofport != -1 and interface.instance not in ("", binding.device_id.lower()):
                return (
                    f"the southbound gives it to instance {binding.device_id!r}, but this host "
                    f"has plugged in {interface.instance!r} as {interface.name}"
                )
        return ""

    def _plug_id(self, binding: Binding) -> str | None:
        if binding.type:  # an external port is behind a physical NIC
            return ""
        here = {
            plug.interface.uuid: plug.state
            for plug in self._plugs.get(_iface_id(binding))
            if plug.interface.bridge == self._bridge
        }
        # A previous owner's row may linger beside the new one, and must not stand in for it.
        return None if State.NEW in here.values() else min(here, default=None)


def _seems_a_localport(interface: Interface) -> bool:
    """Nova names a tap after its port; Neutron's agent, after the network."""
    return any(key.startswith("ovn-metadata:") for key in interface.external_ids) or bool(
        _NEUTRONS_VETH.fullmatch(interface.name)
        and not interface.iface_id.startswith(interface.name.removeprefix("tap"))
    )


def _iface_id(binding: Binding) -> str:
    """A trunk's subport comes through its parent's OVS port."""
    return binding.parent or binding.name
