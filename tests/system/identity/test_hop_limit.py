"""What a hop limit of 1 must survive. The suite of every datapath has the rest."""

import os
import shutil

import pytest

from ovn_metadata.sandbox.issuer import container_in
from tests.sandbox.cloud import GATEWAY_HOST


@pytest.mark.parametrize("datapath", ["namespace", "flow"])
def test_a_guest_is_served_by_way_of_a_router_and_its_container_is_not(
    cloud, host, agent, datapath
):
    network = cloud.add_network()
    cloud.add_router(network)
    route = ["169.254.169.254/32", network.localport.ips[0]]
    cloud.nbctl("lr-route-add", "router", *route)
    guest = cloud.add_guest(network)
    guest.next_hop = network.ip(GATEWAY_HOST)
    guest.configure()
    pod = container_in(guest)
    agent.write_instance({"id": guest.instance, "project": guest.project})
    agent.start({"metadata.datapaths": datapath, "metadata.backend": "local"})
    pod.wait_served()

    agent.stop()
    agent.start({"guard.hop_limit": 1})
    guest.wait_served()
    assert pod.probe(connect_timeout_s=1).status == 0

    [namespace] = host.namespaces()
    before = agent.haproxies()
    host.run(["ip", "netns", "delete", namespace])
    agent.wait_for(lambda: "repaired" in agent.log(), "a new namespace")
    agent.wait_for(lambda: not any(each.is_alive() for each in before), "the old haproxy to end")
    guest.wait_served()
    assert pod.probe(connect_timeout_s=1).status == 0


def test_a_profile_s_limit_that_cannot_be_set_refuses_its_guests_alone(cloud, host, agent):
    network = cloud.add_network()
    guest, neighbour = cloud.add_guest(network, 10), cloud.add_guest(network, 11)
    (agent.instance_dir / "profiles").mkdir()
    (agent.instance_dir / "profiles/strict.yaml").write_text("guard: {hop_limit: 1}\n")
    agent.write_instance({"id": guest.instance, "profiles": ["strict"]})
    (host.directory / "nft").symlink_to(shutil.which("false"))
    agent.command = ["env", f"PATH={host.directory}:{os.environ['PATH']}", *agent.command]
    agent.start()
    neighbour.wait_served()
    assert guest.get().status == 503
    agent.wait_for_log("cannot set the hop limit: nft failed")
