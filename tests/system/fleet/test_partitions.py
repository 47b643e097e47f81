"""A southbound that has lost its leader, or whose servers answer with old rows."""

import json

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import new_id
from tests.functional.traffic import SteadyRequests
from tests.functional.wiretap import Wiretap

slow_elections = pytest.mark.parametrize("election_s", [60])


def isolate_last_member(cloud):
    """Cut it off from the cluster, once OVN's own daemons have left it."""
    *others, follower = cloud.members
    remote = json.dumps(",".join(member.address for member in others))
    for host in cloud.hosts:
        host.vsctl("set", "Open_vSwitch", ".", f"external_ids:ovn-remote={remote}")
    cloud.settle()
    follower.appctl("cluster/failure-test", "stop-raft-rpc")  # its clients still reach it


def hand_over(cloud, guest):
    guest.host.unplug(guest)
    guest.port.instance = new_id()
    cloud.update_port(guest.port)
    guest.host.plug(guest)


def first_answer(guest):
    return wait(lambda: guest.probe().instance, "the first answer")


def test_guests_are_served_and_boot_while_the_leader_dies(cloud, fleet):
    leader = fleet.leader()
    others = [member for member in cloud.members if member is not leader]
    fleet.start_on(fleet.agents[0], leader, *others)
    fleet.agents[1].start()
    guests = [fleet.boot(host) for host in fleet.hosts]
    for guest in guests:
        guest.wait_served()
    with SteadyRequests(guests[0]), SteadyRequests(guests[1]):
        leader.kill()
        cloud.sb = others[0]
        fleet.boot(fleet.hosts[0]).wait_served(90)
        wait(lambda: len(cloud.published()) == 2, "both networks to be published")


@slow_elections
def test_a_follower_that_is_cut_off_gives_nobody_the_old_owners_data(cloud, fleet, agent):
    fleet.start_on(agent, *cloud.members[::-1])
    guest = fleet.boot(agent.host)
    guest.wait_served()
    isolate_last_member(cloud)
    hand_over(cloud, guest)
    assert first_answer(guest) == guest.instance
    assert "is behind; changing to" in agent.log()


@slow_elections
def test_a_restart_does_not_go_back_to_a_follower_that_is_behind(cloud, fleet, agent):
    agent.host.names_instances = False  # so only the southbound tells whose the port is
    fleet.start_on(agent, cloud.members[0])
    guest = fleet.boot(agent.host)
    guest.wait_served()
    isolate_last_member(cloud)
    hand_over(cloud, guest)
    guest.wait_served()
    with SteadyRequests(guest):
        agent.stop()
        agent.start({"ovn.ovn_sb_connection": cloud.members[-1].address})
        agent.wait_for_log("the server is behind")


def test_a_relay_without_its_source_is_no_worse_than_a_dead_one(cloud, fleet, agent):
    with Wiretap(cloud.sb.path) as uplink:
        relay, sound = cloud.add_relay("first", uplink.address), cloud.add_relay("second")
        fleet.start_on(agent, relay, sound)
        running = fleet.boot(agent.host)
        running.wait_served()
        with SteadyRequests(running) as requests:
            uplink.allow(0)
            fleet.boot(agent.host).wait_served()
            assert "is silent; changing to" in agent.log()
            agent.stop()
            agent.start({"ovn.ovn_sb_connection": relay.address})
            agent.wait_for_log("serving the guests last known")
            requests.wait_for_more(20)
