"""The demo on the tap datapath."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from ovn_metadata.sandbox.demo.narrator import Narrator
from ovn_metadata.sandbox.demo.topology import Topology
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.lan import Lan, TapGuest
from ovn_metadata.sandbox.ports import Port


class TapTopology(Topology):
    programs = MappingProxyType({"nft": "nftables", "tc": "iproute2"})
    settings = MappingProxyType({"metadata.datapaths": "tap"})
    suggestions = ("bridge link", "ip netns exec ovn-metadata-tap nft list ruleset")

    def build(self, ports: Mapping[str, Port]) -> None:
        super().build(ports)
        self.narrator.step(
            "A Linux bridge on a physical network",
            "A veth pair stands in for the host's NIC and its cable.",
        )
        self.lan = Lan(self.host, "lan")
        self.bridge = self.lan.add_bridge()

    def nic(self, port: Port) -> dict[str, str]:
        return {}

    def boot(self) -> dict[str, Guest]:
        self.narrator.step(
            "Each guest gets a tap on the bridge",
            "As under libvirt, a tap's MAC is fe: and the last five octets of its guest's. That is "
            "how the agent finds its instance file.",
        )
        guests = {name: TapGuest(port, name) for name, port in self.ports.items()}
        for guest in guests.values():
            guest.attach(self.host, self.bridge)
        self.narrator.run(f"ip -brief link show master {self.bridge} | tr -s ' '")
        for guest in guests.values():
            guest.wait_served()
        show_diversion(self.narrator, "tap", self.lan, next(iter(guests.values())))
        return dict(guests)


def show_diversion(narrator: Narrator, datapath: str, lan: Lan, guest: Guest) -> None:
    narrator.step(
        "The agent has given each NIC a veth pair into one namespace",
        "tc filters on the NIC divert metadata requests there, before the network sees them.",
    )
    narrator.run(f"ip -netns ovn-metadata-{datapath} -brief link | tr -s ' '")
    before = len(lan.metadata_frames())
    narrator.say(f"{guest.name} asks, while we listen on the physical network.")
    narrator.check("status", guest.get().status, 200)
    narrator.check("leaks", len(lan.metadata_frames()) - before, 0)
