"""`demo --migrate`: a guest keeps asking while it moves to another hypervisor."""

from __future__ import annotations

from ovn_metadata.sandbox.agent import Agent
from ovn_metadata.sandbox.demo.ovn import OvnTopology
from ovn_metadata.sandbox.machine import Condition, wait
from ovn_metadata.sandbox.migration import MovableGuest
from ovn_metadata.sandbox.ports import Port


def tell(topology: OvnTopology) -> None:
    cloud, narrator, source = topology.cloud, topology.narrator, topology.host
    narrator.step("A second hypervisor joins", "Its agent reads the same instance files.")
    target, network = cloud.add_chassis(), topology.networks[0]
    settings = {**topology.agent.settings, "northbound.manage": False}
    Agent(target).start({**settings, "metadata.instance_dir": topology.agent.instance_dir})
    port = Port([network.cidr(11)], network, name="green-eth0")
    topology.agent.write_instance(port.instance_file())
    topology.add_port(network, port)
    guest = MovableGuest(port, source, "green")
    narrator.tool("wait", port.name)

    def ask_until(is_done: Condition, what: str) -> None:
        answers = []

        def ask() -> object:
            answers.append(guest.get(timeout_s=10).instance)
            return len(answers) > 2 and is_done()

        wait(ask, what)
        narrator.action("green>", f"asks {len(answers)} times on {guest.host.name}, until {what}")
        narrator.check("failed", len(answers) - answers.count(port.instance), 0)

    narrator.step("A guest migrates, and is served throughout", "First it is plugged in on both.")
    guest.bind(source, target)
    guest.plug(target)
    ask_until(lambda: cloud.published(target), f"{target.name} has published its network")
    narrator.say(f"It is paused on {source.name}, and resumes on {target.name}.")
    guest.resume(target)
    guest.unplug(source)
    guest.bind(target)
    ask_until(
        lambda: not cloud.sb.row("Port_Binding", logical_port=port.name)["additional_chassis"],
        f"the port is {target.name}'s alone",
    )
