"""Looks a port up in the southbound, wherever it is bound, and reads its logical flows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ovn_metadata import model
from ovn_metadata.config import Remote
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.ovn.southbound.bindings import Binding, binding_of, network_id_of
from ovn_metadata.ovs.database import Database, references

CONNECT_TIMEOUT_S = 5
DUMP_TIMEOUT_S = 120  # for every binding of a large cloud

_COLUMNS = {
    "Chassis": ["name", "hostname"],
    "Datapath_Binding": ["external_ids"],
    "Logical_Flow": ["match", "actions", "logical_datapath", "tags"],
    "Port_Binding": [
        *("logical_port", "type", "datapath", "chassis", "additional_chassis"),
        *("parent_port", "mac", "external_ids", "options"),
    ],
}
_CHASSIS_COLUMNS = ("chassis", "additional_chassis")


class Bound(NamedTuple):
    """A binding, with its references looked up."""

    binding: Binding
    network: str
    chassis: dict[str, str]  # by name, the host name
    requested_chassis: str


def _uuid(column: str, uuids: Iterable[object]) -> list[Any]:
    return [[column, "==", ["uuid", str(uuid)]] for uuid in uuids]


def _key(column: str, key: str, value: str) -> list[Any]:
    return [column, "includes", ["map", [[key, value]]]]


class Southbound:
    """Each question fetches just its rows, for the database may be a large cloud's."""

    def __init__(self, remote: Remote) -> None:
        self._database = Database(
            remote, "OVN_Southbound", _COLUMNS, conditions={table: [] for table in _COLUMNS}
        )
        self._database.start()
        self._database.wait_until_settled(CONNECT_TIMEOUT_S)

    def _fetch(self, table: str, clauses: list[Any]) -> list[Any]:
        self._database.watch(table, clauses)
        self._database.wait_until_settled(DUMP_TIMEOUT_S)
        with self._database.read() as tables:
            return list(tables[table].rows.values())

    def has_chassis(self, name: str) -> bool:
        return bool(self._fetch("Chassis", [["name", "==", name]]))

    def find(self, query: Query, local_ports: Iterable[str], most: int) -> list[Bound]:
        """Addresses repeat between networks, so one that a local port has means that port."""
        clauses = [
            *(["logical_port", "==", name] for name in sorted(query.ports)),
            *(_key("external_ids", "neutron:device_id", each) for each in sorted(query.instances)),
            _key("external_ids", "neutron:port_name", query.text),
        ]
        rows = [(row.uuid, self._copy(row)) for row in self._fetch("Port_Binding", clauses)]
        if query.address:
            local = [["logical_port", "==", name] for name in sorted(local_ports)]
            rows += self._with_address(query, local)
            # A server cannot search within a column's text.
            rows = rows or self._with_address(query, [["logical_port", "!=", ""]])
        return [
            self._resolve(*copy)
            for copy in sorted(dict(rows).values(), key=lambda copy: copy[0].name)[:most]
        ]

    def _with_address(self, query: Query, clauses: list[Any]) -> list[Any]:
        return [
            (row.uuid, self._copy(row))
            for row in self._fetch("Port_Binding", clauses)
            if query.is_among(" ".join([*row.mac, binding_of(row).dynamic]).split())
        ]

    def _copy(self, row: Any) -> tuple[Binding, list[Any], str]:
        columns = [column for column in _CHASSIS_COLUMNS if hasattr(row, column)]
        holders = [uuid for column in columns for uuid in references(row, column)]
        return binding_of(row), holders, row.options.get("requested-chassis", "")

    def _resolve(self, binding: Binding, holders: list[Any], requested: str) -> Bound:
        datapaths = self._fetch(
            "Datapath_Binding", _uuid("_uuid", filter(None, [binding.datapath]))
        )
        chassis = self._fetch("Chassis", _uuid("_uuid", holders))
        network = "".join(map(network_id_of, datapaths))
        return Bound(binding, network, {row.name: row.hostname for row in chassis}, requested)

    def localport(self, bound: Bound) -> Binding | None:
        device = _key("external_ids", "neutron:device_id", model.namespace_of(bound.network))
        found = map(binding_of, self._fetch("Port_Binding", [device]))
        return min(
            (
                each
                for each in found
                if (each.type, each.datapath) == ("localport", bound.binding.datapath)
            ),
            default=None,
        )

    def dhcp_reply(self, binding: Binding) -> str | None:
        """Return the arguments of the action that answers a port's DHCPv4, if there is one."""
        if not binding.type and self._database.has_column("Logical_Flow", "tags"):
            clauses = [_key("tags", "in_out_port", binding.name)]
        else:
            clauses = _uuid("logical_datapath", [binding.datapath])
        for flow in self._fetch("Logical_Flow", clauses):
            found = re.search(r"put_dhcp_opts\((.*)\)", flow.actions)
            if found and f'"{binding.name}"' in flow.match:
                return found[1]
        return None

    def router_has_route(self, binding: Binding) -> bool:
        """Whether a router on the port's switch has a route for the metadata address alone."""
        peers = [
            ["logical_port", "==", row.options["peer"]]
            for row in self._fetch("Port_Binding", _uuid("datapath", [binding.datapath]))
            if "peer" in row.options
        ]
        routers = {binding_of(row).datapath for row in self._fetch("Port_Binding", peers)}
        return any(
            f"ip4.dst == {model.METADATA_IPV4}/32" in flow.match
            for flow in self._fetch("Logical_Flow", _uuid("logical_datapath", routers))
        )
