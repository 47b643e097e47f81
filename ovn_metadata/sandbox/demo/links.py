"""The demo on the tap and macvtap datapaths, where guests are on a physical network."""

from __future__ import annotations

from ovn_metadata.macvtap import nics
from ovn_metadata.sandbox.demo.story import Story
from ovn_metadata.sandbox.lan import Lan, MacvtapGuest, TapGuest

_CABLE = "A veth pair stands in for the host's NIC and its cable."


def boot_on_tap(story: Story) -> None:
    story.step("A Linux bridge on a physical network", _CABLE)
    lan = Lan(story.host, "lan")
    bridge = lan.add_bridge()
    story.start_agent({}, nic={})
    story.step(
        "Each guest gets a tap on the bridge",
        "As under libvirt, a tap's MAC is fe: and the last five octets of its guest's. That is "
        "how the agent finds its instance file.",
    )
    for name, port in story.ports.items():
        guest = story.guests[name] = TapGuest(port, name)
        guest.attach(story.host, bridge)
    story.run(f"ip -brief link show master {bridge} | tr -s ' '")
    for each in story.guests.values():
        each.wait_served()
    _show_diversion(story, lan, "bridge link")


def boot_on_macvtap(story: Story) -> None:
    story.step("One physical network, and no virtual switch", _CABLE)
    lan = Lan(story.host, "lan")
    lower = lan.add_lower()
    story.run(f"ip -brief link show {lower} | tr -s ' '")
    story.start_agent({}, nic={"macvtap": f"{{link: {lower}, mode: bridge}}"})
    story.step(
        "Each guest gets a macvtap NIC",
        "The command returns once the agent serves the NIC. With a real guest, "
        "'macvtap exec' does the same and then starts QEMU.",
    )
    story.agent.wait_for(story.agent.state.agent_control.exists, "the agent to start")
    for name, port in story.ports.items():
        story.tool("macvtap", "up", name)
        guest = story.guests[name] = MacvtapGuest(port, name)
        guest.attach({link.instance: link.name for link in nics.ours()}[port.instance])
    _show_diversion(story, lan, "ovn-metadata macvtap list")


def _show_diversion(story: Story, lan: Lan, suggestion: str) -> None:
    namespace = f"ovn-metadata-{story.datapath}"
    story.suggestions += [suggestion, f"ip netns exec {namespace} nft list ruleset"]
    story.step(
        "The agent has given each NIC a veth pair into one namespace",
        "tc filters on the NIC divert metadata requests there, before the network sees them.",
    )
    story.run(f"ip -netns {namespace} -brief link | tr -s ' '")
    before = len(lan.metadata_frames())
    story.say("red asks, while we listen on the physical network.")
    story.check("status", story.guests["red"].get().status, 200)
    story.check("leaks", len(lan.metadata_frames()) - before, 0)
