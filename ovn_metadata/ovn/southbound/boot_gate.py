"""Waits until the chassis that hold some ports have published their networks.

The southbound is watched in stages, by condition: the ports by name, then their datapaths and
chassis, then each network's localport, which only serves to say why a network is missing.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from ovn_metadata import model
from ovn_metadata.config import Remote
from ovn_metadata.ovn.northbound.rows import DYNAMIC_ADDRESSES
from ovn_metadata.ovn.southbound.chassis import published_networks
from ovn_metadata.ovs.database import Database, Tables, references

FIRST_LOOK_S = 2.0  # however short the time-out, the rows get this long to arrive

_COLUMNS = {
    "Port_Binding": [
        "logical_port",
        "type",
        "mac",
        "datapath",
        "chassis",
        "additional_chassis",
        "external_ids",
    ],
    "Datapath_Binding": ["external_ids"],
    "Chassis": ["name", "external_ids"],
}


@dataclass(frozen=True)
class Readiness:
    port: str
    missing: str = ""  # empty once the port can be answered
    network: str | None = None
    chassis: tuple[str, ...] = ()


def wait(remote: Remote, ports: Sequence[str], timeout_s: float) -> list[Readiness]:
    """Return each port's state as soon as all are ready, or else after `timeout_s`."""
    return _Gate(remote, list(dict.fromkeys(ports))).wait(timeout_s)


class _Gate:
    def __init__(self, remote: Remote, ports: list[str]) -> None:
        self._ports = ports
        self._by_name = [["logical_port", "==", port] for port in ports]
        self._watched: dict[str, list[Any]] = {
            "Port_Binding": self._by_name,
            "Datapath_Binding": [],
            "Chassis": [],
        }
        self._database = Database(
            remote, "OVN_Southbound", _COLUMNS, on_change=self._look, conditions=self._watched
        )
        self._changed = threading.Condition()
        self._found: list[Readiness] | None = None  # from the last whole view, while connected

    def wait(self, timeout_s: float) -> list[Readiness]:
        started = time.monotonic()
        with contextlib.closing(self._database), self._changed:
            self._database.start()
            self._changed.wait_for(
                lambda: self._found and not any(port.missing for port in self._found), timeout_s
            )
            self._changed.wait_for(lambda: self._found, started + FIRST_LOOK_S - time.monotonic())
            cause = f"no answer from {self._database}: {self._database.problem or 'timed out'}"
            return self._found or [Readiness(port, cause) for port in self._ports]

    def _look(self) -> None:
        found = None
        if self._database.live:
            tables = self._database.tables
            rows = {row.logical_port: row for row in tables["Port_Binding"].rows.values()}
            self._follow(tables, [rows[port] for port in self._ports if port in rows])
            if not self._database.settled:
                return
            found = [_readiness(tables, port, rows.get(port)) for port in self._ports]
        with self._changed:
            self._found = found
            self._changed.notify_all()

    def _follow(self, tables: Tables, bindings: list[Any]) -> None:
        datapaths = {uuid for row in bindings for uuid in references(row, "datapath")}
        chassis = {uuid for row in bindings for uuid in _holders(row)}
        networks = {_network(row) for row in tables["Datapath_Binding"].rows.values()}
        localports = [
            ["external_ids", "includes", ["map", [["neutron:device_id", device]]]]
            for device in sorted(map(model.namespace_of, networks))
        ]
        wanted: dict[str, list[Any]] = {
            "Datapath_Binding": _by_uuid(datapaths),
            "Chassis": _by_uuid(chassis),
            "Port_Binding": [*self._by_name, *localports],
        }
        for table, clauses in wanted.items():
            if clauses != self._watched[table]:
                self._watched[table] = clauses
                self._database.watch(table, clauses)


def _by_uuid(uuids: set[UUID]) -> list[Any]:
    return [["_uuid", "==", ["uuid", str(uuid)]] for uuid in sorted(uuids)]


def _holders(binding: Any) -> list[UUID]:
    """Return the UUIDs of the port's chassis, and during a live migration of its target."""
    return [
        uuid
        for column in ("chassis", "additional_chassis")
        if hasattr(binding, column)
        for uuid in references(binding, column)
    ]


def _network(datapath: Any) -> str:
    ids = datapath.external_ids
    return model.network_id(ids.get("name", ""), ids.get("logical-switch", ""))


def _readiness(tables: Tables, port: str, binding: Any) -> Readiness:
    datapaths = tables["Datapath_Binding"].rows
    datapath = binding and next(map(datapaths.get, references(binding, "datapath")), None)
    if not datapath:
        return Readiness(
            port,
            "no such port in the southbound; check its name with "
            "'ovn-nbctl show', and that ovn-northd runs",
        )
    network = _network(datapath)
    chassis = [row for row in map(tables["Chassis"].rows.get, _holders(binding)) if row]
    return Readiness(
        port,
        _missing(tables, binding, network, chassis),
        network,
        tuple(row.name for row in chassis),
    )


def _missing(tables: Tables, binding: Any, network: str, chassis: list[Any]) -> str:
    if binding.type not in ("", "external"):
        return f"its type is {binding.type!r}, so it is not a guest's port"
    if not chassis:
        return (
            "no chassis holds it; plug it into the integration bridge with its name as "
            "external_ids:iface-id, and check that ovn-controller runs"
        )
    silent = [row.name for row in chassis if network not in published_networks(row.external_ids)]
    if silent:
        advice = (
            "check there that the agent runs, with [metadata] publish_networks on"
            if _has_localport(tables, network)
            else "it has no metadata localport; without Neutron, run 'ovn-metadata northbound sync'"
        )
        return f"chassis {', '.join(silent)} has not published network {network}: {advice}"
    if (
        any("dynamic" in entry.split() for entry in binding.mac)
        and DYNAMIC_ADDRESSES not in binding.external_ids
    ):
        return (
            "its dynamic address has not reached the southbound; check that it has one, "
            "and run 'ovn-metadata northbound sync'"
        )
    return ""


def _has_localport(tables: Tables, network: str) -> bool:
    return any(
        row.type == "localport"
        and row.external_ids.get("neutron:device_id") == model.namespace_of(network)
        for row in tables["Port_Binding"].rows.values()
    )
