"""This host's Open vSwitch database: its interfaces as values, and ports of our own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError, HostError
from ovn_metadata.ovs.database import Changes, Database, Tables
from ovn_metadata.system.compat import atoms, references, string_map

APPLY_TIMEOUT_S = 10
APPLY_TIMEOUT_PER_PORT_S = 0.2

_OWNER = ("iface-id", "vm-uuid", "vm-id")  # the keys that say whose an interface is
_COLUMNS = {
    "Open_vSwitch": ["external_ids", "bridges", "next_cfg", "cur_cfg"],
    "Bridge": ["name", "ports", "datapath_type", "fail_mode", "external_ids"],
    "Port": ["name", "interfaces", "protected", "vlan_mode", "trunks", "other_config"],
    "Interface": [
        "name",
        "type",
        "options",
        "external_ids",
        "ofport",
        "ofport_request",
        "admin_state",
    ],
}


@dataclass(frozen=True)
class Bridge:
    """A Bridge row."""

    name: str
    datapath_type: str
    is_secure: bool  # else it acts as a learning switch whenever it starts without flows
    external_ids: Mapping[str, str]


@dataclass(frozen=True)
class Interface:
    """An Interface row, with the name of its bridge."""

    uuid: str  # differs after every replug
    name: str
    bridge: str
    ofport: int | None  # None until ovs-vswitchd has looked; -1 if it could not open the device
    external_ids: Mapping[str, str]
    seen_at: float = field(compare=False)  # when it got its port and instance, by `time.monotonic`
    requested_ofport: int | None = None
    is_down: bool = False
    is_internal: bool = False  # the host's own end of a bridge

    @property
    def iface_id(self) -> str:
        return self.external_ids.get("iface-id", "")

    @property
    def instance(self) -> str:
        """Whom the hypervisor plugged in, if it says: os-vif writes one key, libvirt the other."""
        return (self.external_ids.get("vm-uuid") or self.external_ids.get("vm-id", "")).lower()


Change = tuple[Interface | None, Interface | None]  # before and after
Subscriber = Callable[[list[Change]], None]  # called in the connection's thread, even with none


class Vswitch:
    """A copy of the bridges and interfaces, for any thread to read, and our edits of them."""

    def __init__(self, remote: Remote) -> None:
        self.database = Database(remote, "Open_vSwitch", _COLUMNS, on_change=self._copy)
        self.has_ovn = False  # whether ovn-controller is configured here
        self.system_id, self.integration_bridge = "", "br-int"
        self._subscribers: list[Subscriber] = []
        self._changed = threading.Condition()
        self._applied = 0
        self._by_name: dict[str, Interface] = {}
        self._by_uuid: dict[UUID, Interface] = {}
        self._bridges: dict[UUID, tuple[Bridge, set[Any]]] = {}  # each with its ports
        self._loaded = threading.Event()
        self._bridge_of: dict[UUID, UUID] = {}  # by port
        self._port_of: dict[UUID, UUID] = {}  # by interface

    @property
    def loaded(self) -> bool:
        """Whether the subscribers have been told of the first dump."""
        return self._loaded.is_set()

    def subscribe(self, subscriber: Subscriber) -> None:
        """Subscribe before `database.start()`."""
        self._subscribers.append(subscriber)

    def interface(self, name: str) -> Interface | None:
        return self._by_name.get(name)

    def interfaces(self) -> list[Interface]:
        with self._changed:
            return list(self._by_name.values())

    def bridge(self, name: str) -> Bridge | None:
        with self._changed:
            return next((each for each, _ in self._bridges.values() if each.name == name), None)

    def wait_until_loaded(self) -> None:
        if not self._loaded.wait(APPLY_TIMEOUT_S):
            raise DatabaseError(f"no answer from {self.database}: {self.database.problem}")

    def wait_until_opened(self, names: Collection[str]) -> None:
        """Wait until ovs-vswitchd has given each of these interfaces an ofport, or failed to."""
        pending = list(names)

        def none_pending() -> bool:
            while pending and not ((found := self.interface(pending[-1])) and not found.ofport):
                pending.pop()
            return not pending

        self._wait_for(none_pending, len(names))

    def _wait_for(self, applied: Callable[[], bool], ports: int) -> None:
        with self._changed:
            if not self._changed.wait_for(
                applied, APPLY_TIMEOUT_S + ports * APPLY_TIMEOUT_PER_PORT_S
            ):
                raise HostError("ovs-vswitchd does not apply changes; is it running?")

    def put_secure_bridge(
        self, name: str, datapath_type: str, external_ids: Mapping[str, str]
    ) -> None:
        """Create or repair a bridge. In one transaction, so that it never has a NORMAL flow."""

        def edit(txn: Any, tables: Tables) -> None:
            if (row := _bridge_row(tables, name)) is None:
                row = txn.insert(tables["Bridge"])
                row.name, row.external_ids = name, dict(external_ids)
                row.ports = [_new_port(txn, tables, name, {"type": "internal"}, {})]
                _root(tables).addvalue("bridges", row)
            row.fail_mode, row.datapath_type = "secure", datapath_type

        self.database.transact(edit)

    def delete_bridge(self, name: str) -> None:
        """Delete a bridge with its ports, and wait until ovs-vswitchd has let go of it."""

        def edit(txn: Any, tables: Tables) -> None:
            if (row := _bridge_row(tables, name)) is not None:
                _root(tables).delvalue("bridges", row)

        self._transact_and_wait(edit, 0)

    def _transact_and_wait(self, edit: Callable[[Any, Tables], None], ports: int) -> None:
        def counted(txn: Any, tables: Tables) -> Any:
            edit(txn, tables)
            _root(tables).increment("next_cfg")
            return txn

        number = self.database.transact(counted).get_increment_new_value()
        self._wait_for(lambda: self._applied >= (number or 0), ports)

    def label(self, changes: Mapping[str, Mapping[str, str | None]]) -> None:
        """Set external ids of interfaces, by name. None removes a key."""

        def edit(txn: Any, tables: Tables) -> None:
            for name, external_ids in changes.items():
                if not (interface := self.interface(name)):
                    raise HostError(f"the Open vSwitch port {name} has vanished")
                _label(tables, interface, external_ids)

        if changes:
            self.database.transact(edit)

    def plug(
        self,
        bridge: str,
        ports: Mapping[str, Mapping[str, str]],
        interface_columns: Mapping[str, object] | None = None,
        port_columns: Mapping[str, object] | None = None,
    ) -> None:
        """Add links to a bridge unless they are on it, and set these of their external ids.

        The further columns are for the rows that have to be made.
        """

        def edit(txn: Any, tables: Tables) -> None:
            if (bridge_row := _bridge_row(tables, bridge)) is None:
                raise HostError(f"Open vSwitch has no bridge {bridge}")
            for name, external_ids in ports.items():
                if existing := self.interface(name):
                    _label(tables, existing, external_ids)
                    continue
                columns = {**(interface_columns or {}), "external_ids": dict(external_ids)}
                port = _new_port(txn, tables, name, columns, port_columns or {})
                bridge_row.addvalue("ports", port)

        if ports:
            self.database.transact(edit)

    def unplug(self, names: Collection[str], *, wait: bool = False) -> None:
        """Remove ports. To plug one in again, `wait`: else ovs-vswitchd keeps the dead device."""

        def edit(txn: Any, tables: Tables) -> None:
            for interface in filter(None, map(self.interface, names)):
                port = self._port_of[UUID(interface.uuid)]
                tables["Bridge"].rows[self._bridge_of[port]].delvalue(
                    "ports", tables["Port"].rows[port]
                )

        if names and wait:
            self._transact_and_wait(edit, len(names))
        elif names:
            self.database.transact(edit)

    def _copy(self) -> None:
        changed: list[Change] = []
        if self.database.live:
            with self.database.read() as tables, self._changed:
                changed = self._copy_rows(tables, self.database.take_changes())
                self._changed.notify_all()
        for subscriber in self._subscribers:
            subscriber(changed)
        if self.database.live:
            self._loaded.set()

    def _copy_rows(self, tables: Tables, changes: Changes | None) -> list[Change]:
        if changes is None:
            changes = {name: set(table.rows) for name, table in tables.items()}
            changes["Bridge"].update(self._bridges)
            changes["Interface"].update(self._by_uuid)
        for row in tables["Open_vSwitch"].rows.values():
            ids, self._applied = row.external_ids, row.cur_cfg
            self.has_ovn = "ovn-remote" in ids
            self.system_id = ids.get("system-id", "")
            self.integration_bridge = ids.get("ovn-bridge", "br-int")
        interfaces = set(changes.get("Interface", ()))
        for port in self._copy_bridges(tables, changes.get("Bridge", ())).union(
            changes.get("Port", ())
        ):
            if row := tables["Port"].rows.get(port):
                members = references(row, "interfaces")
                self._port_of.update(dict.fromkeys(members, port))
                interfaces.update(members)
        pairs = [
            self._copy_interface(uuid, tables["Interface"].rows.get(uuid)) for uuid in interfaces
        ]
        return [(before, after) for before, after in pairs if before != after]

    def _copy_bridges(self, tables: Tables, bridges: Iterable[UUID]) -> set[UUID]:
        """Return the ports that joined one of them."""
        joined = set()
        for uuid in bridges:
            _, before = self._bridges.pop(uuid, (None, set()))
            ports = set()
            if row := tables["Bridge"].rows.get(uuid):
                ports, ids = atoms(row, "ports"), string_map(row, "external_ids")
                kind, is_secure = row.datapath_type or "system", row.fail_mode == ["secure"]
                self._bridges[uuid] = (Bridge(row.name, kind, is_secure, ids), ports)
            for port in (atom.value for atom in before - ports):
                if self._bridge_of.get(port) == uuid:
                    del self._bridge_of[port]
            added = {atom.value for atom in ports - before}
            self._bridge_of.update(dict.fromkeys(added, uuid))
            joined |= added
        return joined

    def _copy_interface(self, uuid: UUID, row: Any) -> Change:
        before = self._by_uuid.pop(uuid, None)
        if before and self._by_name.get(before.name) is before:
            del self._by_name[before.name]
        if row is None:
            self._port_of.pop(uuid, None)
            return before, None
        ids = string_map(row, "external_ids")
        same_port = before and all(before.external_ids.get(key) == ids.get(key) for key in _OWNER)
        after = Interface(
            str(uuid),
            row.name,
            self._bridges[self._bridge_of[self._port_of[uuid]]][0].name,
            next(iter(row.ofport), None),
            ids,
            before.seen_at if before and same_port else time.monotonic(),
            next(iter(row.ofport_request), None),
            row.admin_state == ["down"],
            row.type == "internal",
        )
        self._by_uuid[uuid] = self._by_name[after.name] = after
        return before, after


def _root(tables: Tables) -> Any:
    for row in tables["Open_vSwitch"].rows.values():
        return row
    raise HostError("the Open vSwitch database is empty; run 'ovs-vsctl init'")


def _bridge_row(tables: Tables, name: str) -> Any:
    return next((row for row in tables["Bridge"].rows.values() if row.name == name), None)


def _label(tables: Tables, interface: Interface, external_ids: Mapping[str, str | None]) -> None:
    row = tables["Interface"].rows[UUID(interface.uuid)]
    for key, value in external_ids.items():
        if value is None:
            row.delkey("external_ids", key)
        else:
            row.setkey("external_ids", key, value)


def _new_port(
    txn: Any,
    tables: Tables,
    name: str,
    interface_columns: Mapping[str, object],
    port_columns: Mapping[str, object],
) -> Any:
    interface, port = txn.insert(tables["Interface"]), txn.insert(tables["Port"])
    for row, columns in [(interface, interface_columns), (port, port_columns)]:
        for column, value in {"name": name, **columns}.items():
            setattr(row, column, value)
    port.interfaces = [interface]
    return port
