"""Live migration, between two chassis with an agent each."""

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.functional.checks import listed, serve
from tests.functional.traffic import SteadyRequests
from tests.sandbox.agent import Agent


@pytest.mark.usefixtures("ovn_datapath")
def test_the_target_is_ready_before_the_cut_over_and_the_source_lets_go(cloud, host, agent, guest):
    target = cloud.add_chassis()
    target_agent, port = Agent(target), guest.port
    cloud.update_port(port, options={"requested-chassis": host.chassis})
    target_agent.start()
    serve(agent, guest)

    with SteadyRequests(guest):
        cloud.update_port(port, options={"requested-chassis": f"{host.chassis},{target.chassis}"})
        arrived = cloud.boot(port, target)
        wait(lambda: cloud.published(target) == [port.network.id], "the target to be ready")
        binding = cloud.sb.row("Port_Binding", logical_port=port.name)
        assert binding["chassis"] == cloud.sb.row("Chassis", name=host.chassis)["_uuid"]
        cloud.settle()

    with target_agent.freeze():  # so the first connection owes nothing to the cut-over
        cloud.update_port(port, options={"requested-chassis": target.chassis})
        cloud.settle()
        assert guest.instance in listed(target_agent)
        arrived.connect().close()
    with SteadyRequests(arrived):
        wait(lambda: not listed(agent) and not host.namespaces(), "the source to let go")
    assert (cloud.published(host), cloud.published(target)) == ([], [port.network.id])

    # A migration back that is abandoned leaves nothing behind.
    with SteadyRequests(arrived):
        cloud.update_port(port, options={"requested-chassis": f"{target.chassis},{host.chassis}"})
        wait(lambda: cloud.published(host), "the first host to be ready")
        cloud.update_port(port, options={"requested-chassis": target.chassis})
        wait(lambda: not host.namespaces(), "it to let go")
