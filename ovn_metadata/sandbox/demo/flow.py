"""The demo on the flow datapath."""

from __future__ import annotations

from types import MappingProxyType

from ovn_metadata.sandbox.demo.br_meta import show_meta_ips
from ovn_metadata.sandbox.demo.ovn import OvnTopology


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
