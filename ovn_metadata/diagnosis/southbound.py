"""What `explain` asks the southbound beyond a lookup: ports by any name, and logical flows."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from ovn_metadata import model
from ovn_metadata.config import Remote
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.ovn.southbound import bindings
from ovn_metadata.ovn.southbound.bindings import Binding, by_key, by_uuid
from ovn_metadata.ovn.southbound.lookup import Bound, Lookup

CONNECT_TIMEOUT_S = 5
DUMP_TIMEOUT_S = 120  # for every binding of a large cloud

_COLUMNS = {
    "Logical_DP_Group": ["datapaths"],
    "Logical_Flow": [
        *("match", "actions", "priority", "external_ids", "tags"),
        *("logical_datapath", "logical_dp_group"),
    ],
    "Port_Binding": [*bindings.COLUMNS["Port_Binding"], "options", "tag"],
}


class LogicalFlow(NamedTuple):
    """A Logical_Flow row."""

    cookie: int  # of the OpenFlow flows that are made from it
    stage: str
    hint: str  # how the UUID of its northbound row begins
    priority: int
    match: str
    actions: str


def _by_name(names: Iterable[str]) -> list[Any]:
    return [["logical_port", "==", name] for name in sorted(names)]


class Southbound(Lookup):
    """A lookup that is connected once it has been made, or else raises DatabaseError."""

    def __init__(self, remote: Remote) -> None:
        super().__init__(remote, DUMP_TIMEOUT_S, _COLUMNS)
        self.database.wait_until_settled(CONNECT_TIMEOUT_S)

    def has_chassis(self, name: str) -> bool:
        return bool(self.fetch("Chassis", [["name", "==", name]], bool))

    def find(self, query: Query, local_ports: Iterable[str]) -> list[Bound]:
        """Return the ports that a query means. An address that a local port has means that port."""

        def has_address(binding: Binding) -> bool:
            return query.is_among(" ".join([*binding.macs, binding.dynamic]).split())

        found = self.ports(
            [
                *_by_name(query.ports),
                *(by_key("external_ids", "neutron:device_id", each) for each in query.instances),
                by_key("external_ids", "neutron:port_name", query.text),
            ]
        )
        if query.address:
            found += self.ports(_by_name(local_ports), has_address)
            # A server cannot search within a column's text.
            found = found or self.ports([["logical_port", "!=", ""]], has_address)
        return sorted(set(found), key=lambda bound: bound.binding.name)

    def vlan(self, subport: Binding) -> int:
        tags = self.fetch("Port_Binding", _by_name([subport.name]), lambda row: sum(row.tag))
        return int(sum(tags))

    def _flows(self, clauses: list[Any]) -> list[LogicalFlow]:
        def copy(row: Any) -> LogicalFlow:
            stage, hint = (row.external_ids.get(f"stage-{key}", "") for key in ("name", "hint"))
            return LogicalFlow(row.uuid.time_low, stage, hint, row.priority, row.match, row.actions)

        return self.fetch("Logical_Flow", clauses, copy)

    def flows_of(self, datapath: str) -> list[LogicalFlow]:
        """Return a switch's flows, with those that it shares with others."""
        member = [["datapaths", "includes", ["set", [["uuid", datapath]]]]]
        groups = self.fetch("Logical_DP_Group", member, lambda row: row.uuid)
        return self._flows(
            by_uuid("logical_datapath", [datapath]) + by_uuid("logical_dp_group", groups)
        )

    def dhcp_reply(self, binding: Binding) -> str | None:
        """Return the arguments of the action that answers a port's DHCPv4, if there is one."""
        if not binding.type and self.database.has_column("Logical_Flow", "tags"):
            clauses = [by_key("tags", "in_out_port", binding.name)]
        else:
            clauses = by_uuid("logical_datapath", [binding.datapath])
        for flow in self._flows(clauses):
            found = re.search(r"put_dhcp_opts\((.*)\)", flow.actions)
            if found and f'"{binding.name}"' in flow.match:
                return found[1]
        return None

    def router_has_route(self, binding: Binding) -> bool:
        """Whether a router on the port's switch has a route for the metadata address alone."""
        on_switch = by_uuid("datapath", [binding.datapath])
        peers = self.fetch("Port_Binding", on_switch, lambda row: row.options.get("peer"))
        ends = self.fetch("Port_Binding", _by_name(filter(None, peers)), bindings.binding_of)
        return any(
            f"ip4.dst == {model.METADATA_IPV4}/32" in flow.match
            for flow in self._flows(by_uuid("logical_datapath", {end.datapath for end in ends}))
        )
