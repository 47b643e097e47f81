"""The demo on the datapaths with Open vSwitch: bridge, and OVN's two with their live migration."""

from __future__ import annotations

from ovn_metadata.ovn.southbound.chassis import NETWORKS_KEY
from ovn_metadata.sandbox.agent import Agent
from ovn_metadata.sandbox.cloud import Cloud
from ovn_metadata.sandbox.demo.story import SUBNET, Story
from ovn_metadata.sandbox.machine import Condition, wait
from ovn_metadata.sandbox.migration import MovableGuest
from ovn_metadata.sandbox.ports import Network, Port

BRIDGE = "br0"


def boot_on_bridge(story: Story) -> None:
    story.suggestions += ["ovs-vsctl show", f"ovs-ofctl dump-flows {BRIDGE}"]
    story.step(
        "One plain Open vSwitch bridge",
        "There is no OVN, no DHCP and no router. Both guests will choose the same address.",
    )
    story.host.start_ovs()
    story.run(f"ovs-vsctl add-br {BRIDGE} -- set Bridge {BRIDGE} datapath_type=netdev")
    story.start_agent({"flow.bridges": BRIDGE})
    story.step("The guests are plugged in", "Their ports have the keys that libvirt would write.")
    story.guests = {name: story.host.add_guest(port, name) for name, port in story.ports.items()}
    story.host.plug(*story.guests.values(), bridge=BRIDGE)
    for guest in story.guests.values():
        story.run(f"ovs-vsctl get Interface {guest.tap} ofport external_ids:iface-id")
        guest.wait_status(200)
    story.step(
        "The agent has patched the bridge to br-meta",
        "A few flows divert each port's requests. The bridge's own flow is as it was.",
    )
    story.run(
        f"ovs-ofctl --no-stats --no-names dump-flows {BRIDGE}"
        " | grep -e 'priority=60001.*nw_dst' -e NORMAL"
        " | sed 's/.*priority=//; s/,vlan_tci=[^,]*//'"
    )
    _show_meta_ips(story)


def _show_meta_ips(story: Story) -> None:
    """Show what br-meta has, on this datapath or on flow."""
    story.say("Each port has a Meta IP that is unique on this host. One haproxy serves all.")
    story.run("ovs-vsctl --columns=external_ids list Interface | grep -o 'lease:[0-9.]*' | sort")
    story.run("ip netns | grep -o 'ovn-metadata-[^ ]*'")


def boot_on_ovn(story: Story) -> None:
    story.suggestions += ["ovn-nbctl show", "ovn-sbctl show", "ovs-vsctl show"]
    story.step(
        "Two tenant networks with the same subnet",
        "This is real OVN. Each network gets one port, at the same address.",
    )
    story.cloud = Cloud(story.host)
    networks = [_add_switch(story, name, port) for name, port in story.ports.items()]
    story.start_agent({"northbound.manage": "true"})
    story.step(
        "The guests are plugged in, and OVN binds their ports",
        "A launcher waits like this before it lets a guest boot.",
    )
    story.guests = {name: story.host.add_guest(port, name) for name, port in story.ports.items()}
    story.host.plug(*story.guests.values())
    story.tool("wait", *(port.name for port in story.ports.values()))
    story.run("ovn-sbctl show | grep -e Chassis -e Port_Binding")
    if story.datapath == "namespace":
        story.step(
            "The agent has given each network a namespace",
            "In it are the network's localport, the metadata address and a haproxy.",
        )
        story.run("ip netns | grep -o 'ovnmeta-[^ ]*'")
        story.run(f"ip -netns {networks[0].namespace} -4 -brief address | tr -s ' '")
    else:
        story.suggestions.append("ovs-ofctl dump-flows br-meta")
        story.step(
            "The agent has joined each network to br-meta",
            "A veth pair is the network's localport. Flows rewrite what comes through it.",
        )
        story.run("ovs-vsctl list-ports br-meta")
        _show_meta_ips(story)
    story.say("It publishes a network in the Chassis row once its guests are served.")
    story.run(f"ovn-sbctl get Chassis . external_ids:{NETWORKS_KEY}")
    published = set(story.cloud.published()) & {network.id for network in networks}
    story.check("published", len(published), 2)


def _add_switch(story: Story, name: str, port: Port) -> Network:
    story.run(f"ovn-nbctl ls-add {name} -- set Logical_Switch {name} other_config:subnet={SUBNET}")
    switch = story.cloud.nb.row("Logical_Switch", name=name)
    port.network = Network([SUBNET], id=switch["_uuid"], plain_name=name)
    _add_port(story, name, port)
    return port.network


def _add_port(story: Story, switch: str, port: Port) -> None:
    addresses = f"lsp-set-addresses {port.name} '{port.mac} {port.ips[0]}'"
    story.run(f"ovn-nbctl lsp-add {switch} {port.name} -- {addresses}")


def migrate(story: Story) -> None:
    """Tell what `--migrate` adds: a guest keeps asking while it moves to another hypervisor."""
    cloud, agent, source = story.cloud, story.agent, story.host
    story.step("A second hypervisor joins", "Its agent reads the same instance files.")
    target = cloud.add_chassis()
    settings = {"northbound.manage": False, "metadata.instance_dir": agent.instance_dir}
    Agent(target).start(agent.settings | settings)
    port = Port(["10.0.0.11/24"], story.ports["red"].network, name="green-eth0")
    agent.write_instance(port.instance_file())
    _add_port(story, "red", port)
    guest = MovableGuest(port, source, "green")
    story.tool("wait", port.name)

    def ask_until(is_done: Condition, what: str) -> None:
        answers = []

        def ask() -> object:
            answers.append(guest.get(timeout_s=10).instance)
            return len(answers) > 2 and is_done()

        wait(ask, what)
        story.action("green>", f"asks {len(answers)} times on {guest.host.name}, until {what}")
        story.check("failed", len(answers) - answers.count(port.instance), 0)

    story.step("A guest migrates, and is served throughout", "First it is plugged in on both.")
    guest.bind(source, target)
    guest.plug(target)
    ask_until(lambda: cloud.published(target), f"{target.name} has published its network")
    story.say(f"It is paused on {source.name}, and resumes on {target.name}.")
    guest.resume(target)
    guest.unplug(source)
    guest.bind(target)
    ask_until(
        lambda: not cloud.sb.row("Port_Binding", logical_port=port.name)["additional_chassis"],
        f"the port is {target.name}'s alone",
    )
