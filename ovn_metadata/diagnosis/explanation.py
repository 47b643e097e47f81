"""Finds the ports that an operator means, and follows each one's request hop by hop."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.diagnosis import overview
from ovn_metadata.diagnosis.datapath import Diagnosis
from ovn_metadata.diagnosis.datapath import not_plugged_in as not_plugged_in
from ovn_metadata.diagnosis.hops import host_hops
from ovn_metadata.diagnosis.overview import Json
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.southbound import CONNECT_TIMEOUT_S
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok
from ovn_metadata.errors import DatabaseError, Error
from ovn_metadata.ovs.vswitch import Vswitch
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.system import control

if TYPE_CHECKING:
    from ovn_metadata.diagnosis.libvirt import Domains

MOST_PORTS = 32  # an address such as 10.0.0.5 may be on thousands of networks


class Explanation(NamedTuple):
    port: str
    instance: str
    network: str
    datapath: str
    hops: list[Verdict]


def explain(config: Config, query: Query) -> list[Explanation]:
    return Search(config, query).explanations()


class Search:
    """What has been found out about a query. Each datapath's `Diagnosis` may add to it."""

    def __init__(self, config: Config, query: Query) -> None:
        self.config, self.query = config, query
        self.obstacles: list[Verdict] = []  # what could not be looked at
        try:
            self._agent = overview.ask_agent(config)
        except overview.Unresponsive as error:
            self._agent, self._absence = None, fault("agent", str(error), "restart it")
        else:
            if not self._agent:
                self._absence = fault("agent", *overview.absence(config))
        self._attachments: list[Json] = self._agent["sites"] if self._agent else []
        self._inspect: host_hops.Inspect = functools.partial(
            control.ask, config.state.agent_control, "inspect"
        )
        self._files = InstanceDirectory(config.instance_dir).load()
        self._domains = self._read_libvirt() if config.libvirt_uri else None
        query.learn_from_files(self._files.instances())
        self.vswitch = self._connect()
        if self.vswitch:
            query.learn_from_vswitch(self.vswitch.interfaces())
        self.known = [
            (attachment, port)
            for attachment in self._attachments
            for port in attachment["ports"]
            if query.means(port)
        ]
        query.ports.update(port["name"] for _, port in self.known)
        from ovn_metadata.diagnosis.hops import bridge, macvtap, ovn, tap

        self._diagnoses: dict[str, Diagnosis] = {
            "namespace": ovn.OvnDiagnosis("namespace", self),
            "flow": ovn.FlowDiagnosis("flow", self),
            "bridge": bridge.BridgeDiagnosis("bridge", self),
            "macvtap": macvtap.MacvtapDiagnosis("macvtap", self),
            "tap": tap.TapDiagnosis("tap", self),
        }

    def _read_libvirt(self) -> Domains | None:
        from ovn_metadata.diagnosis.libvirt import Domains

        try:
            return Domains(self.config.libvirt_uri, self._files, self.query)
        except Error as error:
            step = "check that libvirtd runs, and [libvirt] uri; no new guest is served until then"
            self.obstacles.append(fault("libvirt", str(error), step))
            return None

    def _connect(self) -> Vswitch | None:
        if not self.config.uses("vswitch"):
            return None
        vswitch = Vswitch(self.config.vswitch)
        vswitch.database.start()
        try:
            vswitch.database.wait_until_settled(CONNECT_TIMEOUT_S)
        except DatabaseError as error:
            step = "check that it runs, and [ovs] ovsdb_connection"
            self.obstacles.append(fault("Open vSwitch", str(error), step))
            return None
        return vswitch

    def explanations(self) -> list[Explanation]:
        found = [each for owner in self._diagnoses.values() for each in owner.explanations()]
        explained = {each.port for each in found}
        found += [
            self._known(attachment, port)
            for attachment, port in self.known
            if port["name"] not in explained
        ]
        found += self._absent({each.port for each in found})
        if self._domains:
            found = self._domains.complete(found, self._diagnoses)
        return found[:MOST_PORTS] or [self._unknown()]

    def host_hops(self, attachment: Json, port: Json) -> Iterator[Verdict]:
        yield host_hops.identity(attachment, port)
        steps = self._diagnoses[attachment["datapath"]].next_steps
        yield from host_hops.resources(
            attachment, self._inspect, steps, agent_runs=bool(self._agent)
        )
        yield from self._service(port)

    def unseen(self) -> Iterator[Verdict]:
        """The hops on this host of a port that should be here, and that the agent lacks."""
        yield from self.obstacles
        if self._agent:
            yield fault("agent", "it has not seen this port", "see 'ovn-metadata status'")
        yield from self._service(None)

    def _service(self, port: Json | None) -> Iterator[Verdict]:
        if not self._agent:
            yield self._absence
        yield from host_hops.service(self.config, self._agent, port)

    def _known(self, attachment: Json, port: Json) -> Explanation:
        """A port that has no hop before this host, or none that can be looked at."""
        hops = [
            # The agent goes on serving the guests that it knows.
            *(each._replace(state="remark") for each in self.obstacles),
            ok("binding", "it is plugged in here"),
            *self.host_hops(attachment, port),
        ]
        return Explanation(
            port["name"], port["instance"], attachment["id"], attachment["datapath"], hops
        )

    def _absent(self, explained: set[str]) -> list[Explanation]:
        """The OVS ports and the instance files' NICs that lead to no port."""
        interfaces = [
            each for each in self.query.interfaces if not {each.name, each.iface_id} & explained
        ]
        names = explained | {each.iface_id for each in interfaces}
        macs = {mac for _, port in self.known for mac in port["macs"]} | {
            each.external_ids.get("attached-mac", "").lower() for each in self.query.interfaces
        }
        owners = self._diagnoses.values()
        found = []
        for interface in interfaces:
            cause = next(filter(None, (owner.stray(interface) for owner in owners)))
            found.append(self._broken(interface.iface_id or interface.name, "", cause))
        for instance, nic in self.query.nics:
            if nic.port not in names and nic.mac not in macs and not instance.domain_id:
                cause = next(
                    filter(None, (owner.unplugged(instance, nic) for owner in owners)),
                    not_plugged_in(
                        instance, nic, "start the instance, and check the NIC's port name"
                    ),
                )
                found.append(self._broken(nic.port or nic.mac, instance.id, cause))
        return found

    def _broken(self, port: str, instance: str, binding: Verdict) -> Explanation:
        return Explanation(port, instance, "", "", [*self.obstacles, binding])

    def _unknown(self) -> Explanation:
        step = "check the spelling; 'ovn-metadata status' lists the guests here"
        if not self.config.libvirt_uri and os.path.exists("/run/libvirt"):
            step = f"if it is a libvirt domain, set [libvirt] uri; else {step}"
        if problems := self._files.problems():
            step = f"it may be in a file that is refused: {problems[0]}"
        detail = f"found no port, instance, IP or MAC {self.query.text!r}"
        return self._broken(self.query.text, "", fault("binding", detail, step))
