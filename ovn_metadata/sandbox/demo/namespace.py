"""The demo on the namespace datapath."""

from __future__ import annotations

from types import MappingProxyType

from ovn_metadata.sandbox.demo.ovn import OvnTopology


class NamespaceTopology(OvnTopology):
    settings = MappingProxyType({"metadata.datapaths": "namespace", "northbound.manage": "true"})

    def show_host(self) -> None:
        self.narrator.step(
            "The agent has given each network a namespace",
            "In it are the network's localport, the metadata address and a haproxy.",
        )
        self.narrator.run("ip netns | grep -o 'ovnmeta-[^ ]*'")
        self.narrator.run(f"ip -netns {self.networks[0].namespace} -4 -brief address | tr -s ' '")
