"""The agent's cost follows this host: the southbound never sends it the rest of the cloud."""

import pytest

from ovn_metadata.sandbox.ports import Port
from ovn_metadata.sandbox.recorder import Recorder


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
