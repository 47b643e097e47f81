"""This host's Open vSwitch database: its interfaces as values, and ports of our own."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import UUID

from ovn_metadata.config import Remote
from ovn_metadata.errors import HostError
from ovn_metadata.ovn.database import Changes, Database, Tables, references

APPLY_TIMEOUT_S = 10

_COLUMNS = {
    "Open_vSwitch": ["external_ids", "bridges", "next_cfg", "cur_cfg"],
    "Bridge": ["name", "ports", "datapath_type", "fail_mode", "external_ids"],
    "Port": ["name", "interfaces"],
    "Interface": ["name", "type", "options", "external_ids", "ofport"],
}


@dataclass(frozen=True)
class Interface:
    uuid: str  # differs after every replug
    name: str
    bridge: str
    ofport: int | None  # None until ovs-vswitchd has looked; -1 if it could not open the device
    external_ids: Mapping[str, str]
    seen_at: float = field(compare=False)  # when it got its iface-id, by `time.monotonic`

    @property
    def iface_id(self) -> str:
        return self.external_ids.get("iface-id", "")


# Called in the connection's thread with (before, after) for each interface that changed, if any.
Subscriber = Callable[[list[tuple[Interface | None, Interface | None]]], None]


class Vswitch:
    def __init__(self, remote: Remote) -> None:
        self.database = Database(remote, "Open_vSwitch", _COLUMNS, on_change=self._copy)
        self.loaded = False
        self.system_id, self.integration_bridge = "", "br-int"
        self._subscribers: list[Subscriber] = []
        self._changed = threading.Condition()
        self._applied = 0
        self._by_name: dict[str, Interface] = {}
        self._by_uuid: dict[UUID, Interface] = {}
        self._bridges: dict[UUID, tuple[str, set[UUID]]] = {}  # name and ports
        self._bridge_of: dict[UUID, UUID] = {}  # by port
        self._port_of: dict[UUID, UUID] = {}  # by interface

    def subscribe(self, subscriber: Subscriber) -> None:
        """Subscribe before `database.start()`."""
        self._subscribers.append(subscriber)

    def interface(self, name: str) -> Interface | None:
        return self._by_name.get(name)

    def interfaces(self) -> list[Interface]:
        with self._changed:
            return list(self._by_name.values())

    def plug(self, bridge: str, ports: Mapping[str, Mapping[str, str]]) -> None:
        """Add links to a bridge unless they are on it, and set these of their external ids."""

        def edit(txn: Any, tables: Tables) -> None:
            bridge_row = next(
                (row for row in tables["Bridge"].rows.values() if row.name == bridge), None
            )
            if bridge_row is None:
                raise HostError(f"Open vSwitch has no bridge {bridge}")
            for name, external_ids in ports.items():
                if existing := self.interface(name):
                    for key, value in external_ids.items():
                        tables["Interface"].rows[UUID(existing.uuid)].setkey(
                            "external_ids", key, value
                        )
                    continue
                interface, port = txn.insert(tables["Interface"]), txn.insert(tables["Port"])
                interface.name, interface.external_ids = name, dict(external_ids)
                port.name, port.interfaces = name, [interface]
                bridge_row.addvalue("ports", port)

        if ports:
            self.database.transact(edit)

    def unplug(self, names: Collection[str], *, wait: bool = False) -> None:
        """Remove ports. To plug one in again, `wait`: else ovs-vswitchd keeps the dead device."""

        def edit(txn: Any, tables: Tables) -> Any:
            for interface in filter(None, map(self.interface, names)):
                port = self._port_of[UUID(interface.uuid)]
                tables["Bridge"].rows[self._bridge_of[port]].delvalue(
                    "ports", tables["Port"].rows[port]
                )
            if wait:
                next(iter(tables["Open_vSwitch"].rows.values())).increment("next_cfg")
            return txn

        if not names:
            return
        committed = self.database.transact(edit)
        with self._changed:
            if wait and not self._changed.wait_for(
                lambda: self._applied >= committed.get_increment_new_value(), APPLY_TIMEOUT_S
            ):
                raise HostError("ovs-vswitchd does not apply changes; is it running?")

    def _copy(self) -> None:
        changed: list[tuple[Interface | None, Interface | None]] = []
        if self.database.live:
            with self._changed:
                changed = self._copy_rows(self.database.tables, self.database.take_changes())
                self._changed.notify_all()
        for subscriber in self._subscribers:
            subscriber(changed)
        self.loaded |= self.database.live

    def _copy_rows(
        self, tables: Tables, changes: Changes | None
    ) -> list[tuple[Interface | None, Interface | None]]:
        if changes is None:
            changes = {name: set(table.rows) for name, table in tables.items()}
            changes["Bridge"].update(self._bridges)
            changes["Interface"].update(self._by_uuid)
        for row in tables["Open_vSwitch"].rows.values():
            ids, self._applied = row.external_ids, row.cur_cfg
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
            _, before = self._bridges.pop(uuid, ("", set()))
            ports = set()
            if row := tables["Bridge"].rows.get(uuid):
                ports = set(references(row, "ports"))
                self._bridges[uuid] = (row.name, ports)
            for port in before - ports:
                if self._bridge_of.get(port) == uuid:
                    del self._bridge_of[port]
            self._bridge_of.update(dict.fromkeys(ports - before, uuid))
            joined |= ports - before
        return joined

    def _copy_interface(self, uuid: UUID, row: Any) -> tuple[Interface | None, Interface | None]:
        before = self._by_uuid.pop(uuid, None)
        if before and self._by_name.get(before.name) is before:
            del self._by_name[before.name]
        if row is None:
            self._port_of.pop(uuid, None)
            return before, None
        ids = row.external_ids
        same_port = before and before.iface_id == ids.get("iface-id", "")
        after = Interface(
            str(uuid),
            row.name,
            self._bridges[self._bridge_of[self._port_of[uuid]]][0],
            next(iter(row.ofport), None),
            ids,
            before.seen_at if before and same_port else time.monotonic(),
        )
        self._by_uuid[uuid] = self._by_name[after.name] = after
        return before, after
