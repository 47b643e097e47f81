"""The networks with a guest on this host: the southbound's bindings, joined with local OVS ports.

A guest counts only while it is both bound here and plugged in here. Unplugging thus revokes it
whatever the southbound says. A new OVS port counts once the southbound has been heard from since
it appeared, because until then the port may have changed hands without our knowing.

A server that answers may still be stale. So a guest waits while its port's device id is not the
instance that the hypervisor plugged in. An external port leaves no such record here, and waits
unless the southbound has been heard from within EXTERNAL_FRESH_S.

If the first full view is late, the last known bindings stand in, for the OVS ports that they had.

While a binding is expected, unknown addresses wait. Nothing is removed:
- soon after the first view, while a binding is expected, for all of OVN may have just started;
- soon after our Chassis row, or the whole database, has gone or been made again;
- from then on, until each port that had a binding has it again, for ovn-northd may be slow.
"""

from __future__ import annotations

import logging
import math
import queue
import re
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ovn_metadata.model import Attachment
from ovn_metadata.ovn.southbound.bindings import Binding, LocalBinding, Replica
from ovn_metadata.ovs.vswitch import Change, Interface, Vswitch
from ovn_metadata.source.base import View
from ovn_metadata.source.ovn.last_bindings import LastBindings
from ovn_metadata.source.ovn.networks import BindingIndex, FromFile
from ovn_metadata.system import conditions

LOG = logging.getLogger(__name__)

WAIT_TIMEOUT_S = 2  # at start, before the last known bindings stand in for the southbound's
BINDING_TIME_S = 15  # for ovn-controller to claim a new port, or all ports for a new Chassis row
SILENCE_S = 10  # before the operator is told that a new port waits for the southbound
LONGEST_WAIT_S = 300  # for the southbound to come back, or be filled again; 404 is final
SEARCH_AFTER_S = (2, 6)  # when a plugged port that lacks its binding is searched for
EXTERNAL_PING_S, EXTERNAL_FRESH_S = 3, 10

_NEUTRONS_VETH = re.compile(r"tap[0-9a-f]{8}-[0-9a-f]0")


@dataclass
class _Plug:
    """An OVS port with an iface-id."""

    interface: Interface
    expected_until: float  # its binding is, until this time; 0 once it has one
    is_new: bool = True  # the southbound has not been heard from since it appeared
    was_bound: bool = False
    search_at: list[float] = field(default_factory=list)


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
        self._interface_changes: queue.SimpleQueue[Change] = queue.SimpleQueue()
        self._files_changed = False
        self._bindings: dict[str, LocalBinding] = {}  # by row
        self._behind: dict[str, dict[str, Binding]] = {}  # by iface-id and row
        self._plugs: dict[str, dict[str, _Plug]] = {}  # by iface-id and row
        self._pending: dict[str, _Plug] = {}  # by row: those that are new, expected or searched for
        self._dirty: set[str] = set()  # binding rows
        self._externals: set[str] = set()  # binding rows
        self._is_fresh, self._ping_at = False, 0.0  # both for the sake of those
        self._chassis: str | None = None  # our row at the last full view; None before the first
        self._stand_in_at = clock() + WAIT_TIMEOUT_S
        self._starting_until = self._restoring_until = 0.0
        self._bridge = ""
        replica.database.position = last.position()
        vswitch.subscribe(self._on_interfaces)

    def instance_files_changed(self) -> None:
        self._files_changed = True
        self._wake()

    def _on_interfaces(self, changed: list[Change]) -> None:
        self._replica.set_chassis_name(self._vswitch.system_id)
        for pair in changed:
            self._interface_changes.put(pair)
        self._wake()

    def poll(self) -> View:
        if not self._vswitch.loaded:
            return View({}, loaded=False, complete=False)
        now, updates = self._clock(), self._replica.take_updates()
        while not self._interface_changes.empty():
            self._take_interface(*self._interface_changes.get())
        if not updates:
            self._stand_in(now)
            changed = self._changed_attachments()
            return View(changed, bool(self._bindings), False, bool(self._expected(now)))
        if self._chassis is None:
            self._chassis, self._starting_until = updates.chassis, now + BINDING_TIME_S
            self._take(dict.fromkeys(self._bindings))  # the stand-ins
            self._last.save({}, self._replica.database.position)
        self._take(updates.bindings)
        if updates.settled and updates.chassis != self._chassis:
            self._chassis = updates.chassis
            self._expect_all_again(now)
        for plug in list(self._pending.values()):  # only now: a stand-in may be a previous owner's
            self._advance(plug, updates.heard_at, now)
        self._check_freshness(updates.heard_at, now)
        self._report_silence(now)
        expected = self._expected(now)
        holds = now < self._restoring_until or any(
            plug.was_bound or now < self._starting_until for plug in expected
        )
        is_whole = updates.settled and bool(updates.chassis) and self._vswitch.database.live
        is_arriving = self._replica.database.live and not updates.settled
        expecting = bool(expected) or holds or is_arriving
        return View(self._changed_attachments(), True, is_whole and not holds, expecting)

    def _stand_in(self, now: float) -> None:
        is_late = now > self._stand_in_at or self._replica.database.has_failed
        if self._stand_in_at == math.inf or not is_late:
            return
        self._stand_in_at, stand_ins = math.inf, self._last.load()
        if stand_ins:
            LOG.warning("serving the guests last known, until the southbound answers")
        for row in stand_ins:
            if plug := self._plugs.get(_iface_id(row.binding), {}).get(row.plug_id):
                plug.is_new, plug.was_bound, plug.expected_until = False, True, 0
        self._take({row.binding.name: row for row in stand_ins})

    def _expect_all_again(self, now: float) -> None:
        self._restoring_until = now + BINDING_TIME_S  # external ports leave no sign here
        for plug in (plug for group in self._plugs.values() for plug in group.values()):
            if plug.was_bound:
                self._pending[plug.interface.uuid], plug.expected_until = plug, now + LONGEST_WAIT_S

    def _advance(self, plug: _Plug, heard_at: float, now: float) -> None:
        """Note what a pending plug has got, and have a binding that is late searched for."""
        interface, bindings = plug.interface, self._behind.get(plug.interface.iface_id, {})
        if plug.is_new:
            if interface.seen_at >= heard_at:
                return
            plug.is_new, plug.expected_until = False, interface.seen_at + BINDING_TIME_S
            self._dirty.update(bindings)
        if bindings:
            plug.was_bound, plug.expected_until = True, 0
        if not (self._is_a_guests(interface) and all(map(self._why_pending, bindings.values()))):
            plug.search_at.clear()
        elif plug.search_at and now >= plug.search_at[0]:
            del plug.search_at[0]
            self._replica.search()
        if now >= plug.expected_until and not plug.search_at:
            del self._pending[interface.uuid]

    def _check_freshness(self, heard_at: float, now: float) -> None:
        if self._externals and now >= max(self._ping_at, heard_at + EXTERNAL_PING_S):
            self._ping_at = now + EXTERNAL_PING_S
            self._replica.database.ping()
        if self._is_fresh != (is_fresh := bool(heard_at) and now < heard_at + EXTERNAL_FRESH_S):
            self._is_fresh = is_fresh
            self._dirty |= self._externals

    def _expected(self, now: float) -> list[_Plug]:
        waiting = (plug for plug in self._pending.values() if now < plug.expected_until)
        return [plug for plug in waiting if self._is_a_guests(plug.interface)]

    def _report_silence(self, now: float) -> None:
        database = self._replica.database
        new = (plug.interface for plug in self._pending.values() if plug.is_new)
        if database.live and any(now > interface.seen_at + SILENCE_S for interface in new):
            conditions.set("database_silent", f"{database} is silent, so new ports are not served")
        else:
            conditions.clear("database_silent")

    def _is_a_guests(self, interface: Interface) -> bool:
        is_on_ovn = interface.bridge == self._vswitch.integration_bridge
        return is_on_ovn and not _seems_a_localport(interface)

    def _take_interface(self, before: Interface | None, after: Interface | None) -> None:
        plug = None
        if before and before.iface_id:
            plug = _pop(self._plugs, before.iface_id, before.uuid)
            self._pending.pop(before.uuid, None)
            self._touch(before.iface_id)
        if after and after.iface_id:
            was = plug.interface if plug else after
            if not plug or (was.seen_at, was.bridge) != (after.seen_at, after.bridge):
                plug = _Plug(after, after.seen_at + LONGEST_WAIT_S)
                self._replica.database.ping()
            plug.interface = after
            self._plugs.setdefault(after.iface_id, {})[after.uuid] = plug
            self._touch(after.iface_id)

    def _take(self, changed: Mapping[str, LocalBinding | None]) -> None:
        for row, after in changed.items():
            if after == self._bindings.get(row):
                continue
            self._dirty.add(row)
            if before := self._bindings.pop(row, None):
                _pop(self._behind, _iface_id(before.binding), row)
                self._externals.discard(row)
                self._touch(_iface_id(before.binding))
            if after:
                self._bindings[row] = after
                self._behind.setdefault(_iface_id(after.binding), {})[row] = after.binding
                self._externals |= {row} if after.binding.type == "external" else set()
                self._touch(_iface_id(after.binding))

    def _touch(self, iface_id: str) -> None:
        """Have the bindings and the plugs of an iface-id looked at again."""
        self._dirty.update(self._behind.get(iface_id, ()))
        for row, plug in self._plugs.get(iface_id, {}).items():
            plug.search_at = [self._clock() + after_s for after_s in SEARCH_AFTER_S]
            self._pending[row] = plug

    def _changed_attachments(self) -> dict[str, Attachment | None]:
        if self._files_changed or self._bridge != self._vswitch.integration_bridge:
            self._files_changed, self._bridge = False, self._vswitch.integration_bridge
            self._dirty.update(self._bindings)
        rows, self._dirty = {row: self._present(row) for row in self._dirty}, set()
        if rows and self._chassis is not None:
            self._last.save(rows, self._replica.database.position)
        return self._binding_index.update(rows)

    def _present(self, row: str) -> LocalBinding | None:
        """Return a binding if it counts: a guest's only while its port is plugged in."""
        if not (local := self._bindings.get(row)):
            return None
        binding, plug_id = local.binding, ""
        if not binding.type:  # an external port is behind a physical NIC
            here = [
                plug for plug in self._plugs_of(binding) if plug.interface.bridge == self._bridge
            ]
            # A previous owner's row may linger beside the new one, and must not stand in for it.
            if not here or any(plug.is_new for plug in here):
                return None
            plug_id = min(plug.interface.uuid for plug in here)
        return LocalBinding(binding, local.network, plug_id, self._why_pending(binding))

    def _plugs_of(self, binding: Binding) -> Collection[_Plug]:
        return self._plugs.get(_iface_id(binding), {}).values()

    def _why_pending(self, binding: Binding) -> str:
        """Return why a binding may be a previous owner's; empty if nothing suggests that."""
        if binding.type == "external" and not self._is_fresh:
            return "it is an external port, and the southbound cannot confirm whose it is now"
        if binding.type or not binding.device_id:
            return ""
        for interface in (plug.interface for plug in self._plugs_of(binding)):
            if interface.ofport != -1 and interface.instance not in ("", binding.device_id.lower()):
                return (
                    f"the southbound gives it to instance {binding.device_id!r}, but this host "
                    f"has plugged in {interface.instance!r} as {interface.name}"
                )
        return ""


def _pop(groups: dict[str, dict[str, Any]], key: str, member: str) -> Any:
    """Remove and return a member, and its group with the last one."""
    value = groups[key].pop(member)
    if not groups[key]:
        del groups[key]
    return value


def _seems_a_localport(interface: Interface) -> bool:
    """Return whether it is ours or Neutron's agent's, which names a veth after its network."""
    return any(key.startswith("ovn-metadata:") for key in interface.external_ids) or bool(
        _NEUTRONS_VETH.fullmatch(interface.name)
        and not interface.iface_id.startswith(interface.name.removeprefix("tap"))
    )


def _iface_id(binding: Binding) -> str:
    """Return the iface-id of a binding's OVS port. A trunk's subport uses its parent's."""
    return binding.parent or binding.name
