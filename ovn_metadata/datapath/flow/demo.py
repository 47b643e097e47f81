"""The demo on the flow datapath."""

from __future__ import annotations

from types import MappingProxyType

from ovn_metadata.datapath.on_ovn.demo import OvnTopology
from ovn_metadata.sandbox.demo.narrator import Narrator


def show_meta_ips(narrator: Narrator) -> None:
    narrator.say("Each port has a Meta IP that is unique on this host. One haproxy serves all.")
    narrator.run("ovs-vsctl --columns=external_ids list Interface | grep -o 'lease:[0-9.]*' | sort")
    narrator.run("ip netns | grep -o 'ovn-metadata-[^ ]*'")


class FlowTopology(OvnTopology):
    settings = MappingProxyType({"metadata.datapaths": "flow", "northbound.manage": "true"})
    suggestions = (*OvnTopology.suggestions, "ovs-ofctl dump-flows br-meta")

    def show_host(self) -> None:
        self.narrator.step(
            "The agent has joined each network to br-meta",
            "A veth pair is the network's localport. Flows rewrite what comes through it.",
        )
        self.narrator.run("ovs-vsctl list-ports br-meta")
        show_meta_ips(self.narrator)


TOPOLOGY = FlowTopology
