"""The demo on the bridge datapath."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType

from ovn_metadata.sandbox.demo.narrator import Narrator
from ovn_metadata.sandbox.demo.topology import Topology
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.ports import Port

BRIDGE = "br0"


class BridgeTopology(Topology):
    programs = MappingProxyType({"ovs-vswitchd": "openvswitch-switch"})
    settings = MappingProxyType({"metadata.datapaths": "bridge", "flow.bridges": BRIDGE})
    suggestions = ("ovs-vsctl show", f"ovs-ofctl dump-flows {BRIDGE}")

    def build(self, ports: Mapping[str, Port]) -> None:
        super().build(ports)
        self.narrator.step(
            "One plain Open vSwitch bridge",
            "There is no OVN, no DHCP and no router. Both guests will choose the same address.",
        )
        self.host.start_ovs()
        self.narrator.run(f"ovs-vsctl add-br {BRIDGE} -- set Bridge {BRIDGE} datapath_type=netdev")

    def boot(self) -> dict[str, Guest]:
        self.narrator.step(
            "The guests are plugged in", "Their ports have the keys that libvirt would write."
        )
        guests = {name: self.host.add_guest(port, name) for name, port in self.ports.items()}
        self.host.plug(*guests.values(), bridge=BRIDGE)
        for guest in guests.values():
            self.narrator.run(f"ovs-vsctl get Interface {guest.tap} ofport external_ids:iface-id")
            guest.wait_status(200)
        self.narrator.step(
            "The agent has patched the bridge to br-meta",
            "A few flows divert each port's requests. The bridge's own flow is as it was.",
        )
        self.narrator.run(
            f"ovs-ofctl --no-stats --no-names dump-flows {BRIDGE}"
            " | grep -e 'priority=60001.*nw_dst' -e NORMAL"
            " | sed 's/.*priority=//; s/,vlan_tci=[^,]*//'"
        )
        show_meta_ips(self.narrator)
        return guests


def show_meta_ips(narrator: Narrator) -> None:
    """Show what br-meta has, on this datapath or on flow."""
    narrator.say("Each port has a Meta IP that is unique on this host. One haproxy serves all.")
    narrator.run("ovs-vsctl --columns=external_ids list Interface | grep -o 'lease:[0-9.]*' | sort")
    narrator.run("ip netns | grep -o 'ovn-metadata-[^ ]*'")
