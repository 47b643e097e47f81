"""Guests that move: by live migration, and by evacuation from a host that has died."""

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.functional.traffic import SteadyRequests


@pytest.mark.parametrize("datapath", ["namespace", "flow"])
def test_a_guest_is_served_throughout_a_migration_there_and_back(cloud, fleet, datapath):
    fleet.start({"metadata.datapaths": datapath})
    guest = fleet.boot(fleet.hosts[0])
    guest.wait_served()
    for source, target in (fleet.agents, fleet.agents[::-1]):
        with SteadyRequests(guest):
            guest.bind(source.host, target.host)
            guest.plug(target.host)
            wait(lambda each=target: cloud.published(each.host), "the target to publish")
            assert target.tool("wait", guest.port.name).returncode == 0
        guest.resume(target.host)  # no connection to one host's haproxy would outlast this
        with SteadyRequests(guest):
            guest.unplug(source.host)
            guest.bind(target.host)
            wait(lambda each=source: not cloud.published(each.host), "the source to let go", 60)
        assert (source.listed(), target.listed()) == (set(), {guest.instance})


def test_a_host_that_returns_after_an_evacuation_lets_go_of_its_guest(cloud, fleet):
    (target, dead), dead_agent = fleet.hosts, fleet.agents[1]
    fleet.start()
    guest = fleet.boot(dead)
    guest.wait_served()
    daemons = [dead.ovsdb, dead.vswitchd, dead.controller]
    dead_agent.kill_all()
    for daemon in daemons:
        daemon.kill()

    guest.bind(target)
    guest.plug(target)
    guest.resume(target)
    guest.wait_served()
    with SteadyRequests(guest):
        dead_agent.start()  # before Open vSwitch, as units may be
        for daemon in daemons:
            daemon.start()
        assert guest.tap in dead.vsctl("list-ports", "br-int")
        wait(lambda: not cloud.published(dead) and not dead.namespaces(), "it to let go", 90)
    assert not dead_agent.listed()
