"""The agent's cost follows this host: the southbound never sends it the rest of the cloud."""

import json
import re

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from tests.sandbox.recorder import Recorder


@pytest.fixture
def recorder(cloud, host):
    made = Recorder(host.directory / "recorder.sock", cloud.sb.path)
    yield made
    made.close()


def test_no_row_of_another_hosts_port_is_ever_sent_to_it(cloud, agent, recorder):
    shared, foreign = cloud.add_network(), cloud.add_network()
    remote = [
        Port([network.cidr(number)], network)
        for network in (shared, foreign)
        for number in range(100, 110)
    ]
    cloud.add_ports(*remote)
    guest = cloud.add_guest(shared)
    cloud.settle()
    cloud.sbctl(
        "chassis-add",
        "far-away",
        "geneve",
        "192.0.2.99",
        *(word for port in remote for word in ("--", "lsp-bind", port.name, "far-away")),
    )
    agent.start({"ovn.ovn_sb_connection": recorder.address})
    guest.wait_served()

    for port in remote:
        port.project = "changed"
        cloud.update_port(port)
    later = cloud.add_guest(shared, 11)  # rows come in order, so the changes would be here by then
    later.wait_served()

    received = recorder.received.decode()
    assert guest.port.name in received and later.port.name in received
    unwanted = ["far-away", foreign.id, *(port.name for port in remote)]
    assert [text for text in unwanted if text in received] == []


def test_a_new_network_costs_one_cheap_change_of_conditions_and_its_leaving_none(
    cloud, host, agent, recorder
):
    def port_conditions():
        return re.findall(rb'"Port_Binding": ?(\[.*?\]\}\])', recorder.sent[start:])

    first, second = (cloud.add_guest(cloud.add_network(), plug=False) for _ in range(2))
    host.plug(first)
    agent.start({"ovn.ovn_sb_connection": recorder.address})
    first.wait_served()
    start = len(recorder.sent)
    for _ in range(2):
        host.plug(second)
        second.wait_served()
        host.unplug(second)
        wait(lambda: len(host.namespaces()) == 1, "the network to go")
    (condition,) = port_conditions()
    assert {clause[1] for clause in json.loads(condition)[0]["where"]} == {"=="}


def test_a_port_with_several_additional_chassis_is_still_found(cloud, host, agent):
    guest = cloud.add_guest(cloud.add_network())
    cloud.add_guest(guest.port.network, 11)  # which keeps the network set up meanwhile
    agent.start()
    guest.wait_served()
    for number, name in enumerate(["source", "other"]):
        cloud.sbctl("chassis-add", name, "geneve", f"192.0.2.9{number}")
    source, *others = (
        cloud.sb.row("Chassis", name=name)["_uuid"] for name in ["source", "other", host.chassis]
    )
    with host.controller.freeze():  # or it would take the port back
        columns = [f"chassis={source}", f"additional_chassis={','.join(others)}"]
        cloud.sbctl("set", "Port_Binding", guest.port.name, *columns)
        guest.port.project = "changed"
        cloud.update_port(guest.port)
        wait(lambda: guest.probe().seen.get("project") == "changed", "the row to be followed")
