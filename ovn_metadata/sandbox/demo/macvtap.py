"""The demo on the macvtap datapath."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from ovn_metadata.macvtap import nics
from ovn_metadata.sandbox.demo.tap import show_diversion
from ovn_metadata.sandbox.demo.topology import Topology
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.lan import Lan, MacvtapGuest
from ovn_metadata.sandbox.ports import Port


class MacvtapTopology(Topology):
    programs = MappingProxyType({"nft": "nftables", "tc": "iproute2"})
    settings = MappingProxyType({"metadata.datapaths": "macvtap"})
    suggestions = (
        "ovn-metadata macvtap list",
        "ip netns exec ovn-metadata-macvtap nft list ruleset",
    )

    def build(self, ports: Mapping[str, Port]) -> None:
        super().build(ports)
        self.narrator.step(
            "One physical network, and no virtual switch",
            "A veth pair stands in for the host's NIC and its cable.",
        )
        self.lan = Lan(self.host, "lan")
        self.lower = self.lan.add_lower()
        self.narrator.run(f"ip -brief link show {self.lower} | tr -s ' '")

    def nic(self, port: Port) -> dict[str, str]:
        return {"macvtap": f"{{link: {self.lower}, mode: bridge}}"}

    def boot(self) -> dict[str, Guest]:
        self.narrator.step(
            "Each guest gets a macvtap NIC",
            "The command returns once the agent serves the NIC. With a real guest, "
            "'macvtap exec' does the same and then starts QEMU.",
        )
        self.agent.wait_for(self.agent.state.agent_control.exists, "the agent to start")
        for name in self.ports:
            self.narrator.tool("macvtap", "up", name)
        names = {link.instance: link.name for link in nics.ours()}
        guests = {name: MacvtapGuest(port, name) for name, port in self.ports.items()}
        for guest in guests.values():
            guest.attach(names[guest.instance])
        show_diversion(self.narrator, "macvtap", self.lan, next(iter(guests.values())))
        return dict(guests)
