"""The demo on OVN's two datapaths: plain switches, managed localports and the boot gate."""

from __future__ import annotations

import abc
import ipaddress
from collections.abc import Mapping
from types import MappingProxyType
from typing import ClassVar

from ovn_metadata.ovn.southbound.chassis import NETWORKS_KEY
from ovn_metadata.sandbox.cloud import Cloud
from ovn_metadata.sandbox.demo.bridge import BridgeTopology, show_meta_ips
from ovn_metadata.sandbox.demo.topology import Topology
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.ports import Network, Port


class OvnTopology(Topology):
    """What the two share."""

    programs = MappingProxyType(
        {**BridgeTopology.programs, "ovn-northd": "ovn-central", "ovn-controller": "ovn-host"}
    )
    suggestions: ClassVar[tuple[str, ...]] = ("ovn-nbctl show", "ovn-sbctl show", "ovs-vsctl show")

    def build(self, ports: Mapping[str, Port]) -> None:
        super().build(ports)
        self.narrator.step(
            "Two tenant networks with the same subnet",
            "This is real OVN. Each network gets one port, at the same address.",
        )
        self.cloud = Cloud(self.host)
        self.networks = [self._add_switch(name, port) for name, port in ports.items()]

    def _add_switch(self, name: str, port: Port) -> Network:
        subnet = str(ipaddress.ip_interface(port.cidrs[0]).network)
        self.narrator.run(
            f"ovn-nbctl ls-add {name} -- set Logical_Switch {name} other_config:subnet={subnet}"
        )
        switch = self.cloud.nb.row("Logical_Switch", name=name)
        port.network = Network([subnet], id=switch["_uuid"], plain_name=name)
        self.add_port(port.network, port)
        return port.network

    def add_port(self, network: Network, port: Port) -> None:
        self.narrator.run(
            f"ovn-nbctl lsp-add {network.switch} {port.name} -- lsp-set-addresses {port.name} "
            f"'{port.mac} {port.ips[0]}'"
        )

    def boot(self) -> dict[str, Guest]:
        self.narrator.step(
            "The guests are plugged in, and OVN binds their ports",
            "A launcher waits like this before it lets a guest boot.",
        )
        guests = {name: self.host.add_guest(port, name) for name, port in self.ports.items()}
        self.host.plug(*guests.values())
        self.narrator.tool("wait", *(port.name for port in self.ports.values()))
        self.narrator.run("ovn-sbctl show | grep -e Chassis -e Port_Binding")
        self.show_host()
        self.narrator.say("It publishes a network in the Chassis row once its guests are served.")
        self.narrator.run(f"ovn-sbctl get Chassis . external_ids:{NETWORKS_KEY}")
        published = set(self.cloud.published()) & {network.id for network in self.networks}
        self.narrator.check("published", len(published), 2)
        return guests

    @abc.abstractmethod
    def show_host(self) -> None:
        """Begin a step that shows what the agent has made on the host."""


class NamespaceTopology(OvnTopology):
    """The demo on the namespace datapath."""

    settings = MappingProxyType({"metadata.datapaths": "namespace", "northbound.manage": "true"})

    def show_host(self) -> None:
        self.narrator.step(
            "The agent has given each network a namespace",
            "In it are the network's localport, the metadata address and a haproxy.",
        )
        self.narrator.run("ip netns | grep -o 'ovnmeta-[^ ]*'")
        self.narrator.run(f"ip -netns {self.networks[0].namespace} -4 -brief address | tr -s ' '")


class FlowTopology(OvnTopology):
    """The demo on the flow datapath."""

    settings = MappingProxyType({"metadata.datapaths": "flow", "northbound.manage": "true"})
    suggestions = (*OvnTopology.suggestions, "ovs-ofctl dump-flows br-meta")

    def show_host(self) -> None:
        self.narrator.step(
            "The agent has joined each network to br-meta",
            "A veth pair is the network's localport. Flows rewrite what comes through it.",
        )
        self.narrator.run("ovs-vsctl list-ports br-meta")
        show_meta_ips(self.narrator)
