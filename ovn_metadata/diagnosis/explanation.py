"""Finds the ports that an operator means, and follows each one's request hop by hop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ovn_metadata.agent import preflight
from ovn_metadata.config import Config
from ovn_metadata.diagnosis import host_hops, overview, ovn_hops
from ovn_metadata.diagnosis.overview import Json
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.southbound import CONNECT_TIMEOUT_S, Bound, Southbound
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import DatabaseError, Error
from ovn_metadata.ovs.vswitch import Interface, Vswitch
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance, Nic
from ovn_metadata.system import control

MOST_PORTS = 32  # an address such as 10.0.0.5 may be on thousands of networks
_OVN_DATAPATHS = ("namespace", "flow")


class Explanation(NamedTuple):
    port: str
    instance: str
    network: str
    datapath: str
    hops: list[Verdict]


def explain(config: Config, query: Query, start_helper: Callable[[], None]) -> list[Explanation]:
    """`start_helper` is called, before any thread, if the host has to be read directly."""
    return _Search(config, query, start_helper).explanations()


class _Search:
    def __init__(self, config: Config, query: Query, start_helper: Callable[[], None]) -> None:
        self._config, self._query = config, query
        self._obstacles: list[Verdict] = []  # what could not be looked at
        self._absence = fault("agent", "it is not running, nor is the proxy", overview.START_IT)
        try:
            self._agent = overview.ask_agent(config)
        except overview.Unresponsive as error:
            self._agent, self._absence = None, fault("agent", str(error), "restart it")
        self._attachments: list[Json] = self._agent["sites"] if self._agent else []
        self._inspect: host_hops.Inspect = functools.partial(
            control.ask, config.state.agent_control, "inspect"
        )
        if not self._agent:
            self._read_host(start_helper)
        self._files = InstanceDirectory(config.instance_dir).load()
        query.learn_from_files(self._files.instances())
        self._vswitch, self._southbound = self._connect()
        if self._vswitch:
            query.learn_from_vswitch(self._vswitch.interfaces())

    def _read_host(self, start_helper: Callable[[], None]) -> None:
        from ovn_metadata.diagnosis import direct  # it brings pyroute2, and every datapath

        try:
            start_helper()
            host = direct.Host(self._config)
            self._attachments, self._inspect = host.attachments(), host.inspect
        except Error as error:
            self._obstacles.append(remark("host", f"cannot read it: {error}", "run this as root"))

    def _connect(self) -> tuple[Vswitch | None, Southbound | None]:
        if self._config.datapaths == ("macvtap",):
            return None, None
        vswitch = Vswitch(self._config.vswitch)
        vswitch.database.start()
        try:
            vswitch.database.wait_until_settled(CONNECT_TIMEOUT_S)
        except DatabaseError as error:
            step = "check that it runs, and [ovs] ovsdb_connection"
            self._obstacles.append(fault("Open vSwitch", str(error), step))
            return None, None
        if not preflight.uses_southbound(self._config):
            return vswitch, None
        try:
            return vswitch, Southbound(self._config.southbound)
        except DatabaseError as error:
            step = (
                "check that it runs, and [ovn] ovn_sb_connection; no new guest is served until then"
            )
            self._obstacles.append(fault("southbound", str(error), step))
            return vswitch, None

    def explanations(self) -> list[Explanation]:
        known = [
            (attachment, port)
            for attachment in self._attachments
            for port in attachment["ports"]
            if self._query.means(port)
        ]
        self._query.ports.update(port["name"] for _, port in known)
        found = list(self._on_ovn(known))
        explained = {each.port for each in found}
        found += [
            self._known(attachment, port)
            for attachment, port in known
            if port["name"] not in explained
        ]
        found += self._absent({each.port for each in found}, known)
        return found[:MOST_PORTS] or [self._unknown()]

    def _on_ovn(self, known: list[tuple[Json, Json]]) -> Iterator[Explanation]:
        if not (self._southbound and self._vswitch):
            return
        datapath = next(name for name in self._config.datapaths if name in _OVN_DATAPATHS)
        ours = {
            port["name"]: (attachment, port)
            for attachment, port in known
            if attachment["datapath"] == datapath
        }
        local = {each.iface_id for each in self._vswitch.interfaces()}
        for bound in self._southbound.find(self._query, local, MOST_PORTS):
            name = bound.binding.name
            attachment, port = ours.get(name, (None, None))
            hops = list(self._ovn_hops(bound, self._southbound, self._vswitch, attachment, port))
            instance = port["instance"] if port else bound.binding.device_id or ""
            yield Explanation(name, instance, bound.network, datapath, hops)

    def _ovn_hops(
        self,
        bound: Bound,
        southbound: Southbound,
        vswitch: Vswitch,
        attachment: Json | None,
        port: Json | None,
    ) -> Iterator[Verdict]:
        yield (binding := ovn_hops.binding(bound, southbound, vswitch))
        if binding.state == "fault":
            return
        localport = southbound.localport(bound)
        yield ovn_hops.localport(bound, localport)
        if not localport:
            return
        next_hops = self._config.flow.next_hops if "flow" in self._config.datapaths else ()
        yield ovn_hops.route(bound.binding, localport, southbound, next_hops)
        if attachment and port:
            yield from self._host_hops(attachment, port)
            return
        yield from self._obstacles
        if self._agent:
            yield fault("agent", "it has not seen this port", "see 'ovn-metadata status'")
        yield from self._service(None)

    def _host_hops(self, attachment: Json, port: Json) -> Iterator[Verdict]:
        yield host_hops.identity(attachment, port)
        yield from host_hops.resources(attachment, self._inspect, agent_runs=bool(self._agent))
        yield from self._service(port)

    def _service(self, port: Json | None) -> Iterator[Verdict]:
        if not self._agent:
            yield self._absence
        yield from host_hops.service(self._config, self._agent, port)

    def _known(self, attachment: Json, port: Json) -> Explanation:
        """A port of which the southbound has nothing to say, or cannot."""
        hops = [
            # The agent goes on serving the guests that it knows.
            *(each._replace(state="remark") for each in self._obstacles),
            ok("binding", "it is plugged in here"),
            *self._host_hops(attachment, port),
        ]
        return Explanation(
            port["name"], port["instance"], attachment["id"], attachment["datapath"], hops
        )

    def _absent(self, explained: set[str], known: list[tuple[Json, Json]]) -> list[Explanation]:
        """The OVS ports and the instance files' NICs that lead to no port."""
        interfaces = [
            each for each in self._query.interfaces if not {each.name, each.iface_id} & explained
        ]
        names = explained | {each.iface_id for each in interfaces}
        macs = {mac for _, port in known for mac in port["macs"]} | {
            each.external_ids.get("attached-mac", "").lower() for each in self._query.interfaces
        }
        return [
            *(
                self._broken(each.iface_id or each.name, "", self._stray(each))
                for each in interfaces
            ),
            *(
                self._broken(nic.port or nic.mac, instance.id, self._unplugged(instance, nic))
                for instance, nic in self._query.nics
                if nic.port not in names and nic.mac not in macs
            ),
        ]

    def _broken(self, port: str, instance: str, binding: Verdict) -> Explanation:
        return Explanation(port, instance, "", "", [*self._obstacles, binding])

    def _stray(self, interface: Interface) -> Verdict:
        where = f"{interface.name} is on bridge {interface.bridge}"
        is_ovn = preflight.uses_southbound(self._config)
        if is_ovn and self._vswitch and interface.bridge == self._vswitch.integration_bridge:
            return fault(
                "binding",
                f"{where}, but no port in the southbound has its iface-id, {interface.iface_id!r}",
                "compare that with 'ovn-nbctl show', and check that ovn-northd runs",
            )
        if (
            "bridge" not in self._config.datapaths
            or interface.bridge not in self._config.flow.bridges
        ):
            return fault(
                "binding",
                f"{where}, which the agent does not serve",
                "add the bridge to [flow] bridges, and 'bridge' to [metadata] datapaths",
            )
        return fault(
            "binding",
            f"{where}, but is not taken for a guest's port",
            "check that its device exists, and its external_ids iface-id, attached-mac and vm-id",
        )

    def _unplugged(self, instance: Instance, nic: Nic) -> Verdict:
        detail = f"{instance.file} has a NIC with MAC {nic.mac}, but it is not plugged in here"
        if not nic.macvtap:
            return fault("binding", detail, "start the instance, and check the NIC's port name")
        if "macvtap" not in self._config.datapaths:
            detail = "it is a macvtap NIC, and the agent does not serve those"
            return fault("binding", detail, "add 'macvtap' to [metadata] datapaths")
        return fault("binding", detail, f"run 'ovn-metadata macvtap up {instance.id}'")

    def _unknown(self) -> Explanation:
        step = "check the spelling; 'ovn-metadata status' lists the guests here"
        if problems := self._files.problems():
            step = f"it may be in a file that is refused: {problems[0]}"
        detail = f"found no port, instance, IP or MAC {self._query.text!r}"
        return self._broken(self._query.text, "", fault("binding", detail, step))
