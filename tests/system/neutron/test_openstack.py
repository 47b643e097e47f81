"""The agent between real neutron-server and real Nova, and in the place of Neutron's two agents."""

import os
import signal
import sys
from pathlib import Path

import pytest

from ovn_metadata.ovn.southbound.chassis import METADATA_AGENT, OVN_AGENT
from ovn_metadata.sandbox.machine import wait
from tests.functional.reports import explain, report, wait_fine
from tests.functional.traffic import SteadyRequests

NEUTRONS_START_S = 120
# Neutron's agents answer 404 to a port that has an address pair with a MAC of its own.
WITHOUT_VRRP = ["plain", "router", "strict"]


def wait_until_each_gets_its_own(tenant, names=(), timeout_s=30):
    for name in names or tenant.guests:
        assert tenant.guests[name].wait_served(timeout_s).seen["name"] == name


def wait_until_listed_alive(cloud, neutron, kind):
    """Return the list after three pings, by when an agent that had not answered would be dead."""
    first = cloud.nb.row("NB_Global")["nb_cfg"]

    def listed():
        is_late_enough = cloud.nb.row("NB_Global")["nb_cfg"] >= first + 3
        agents = neutron.agents()
        alive = {each["agent_type"] for each in agents.values() if each["alive"]}
        return is_late_enough and alive == {"OVN Controller agent", kind} and agents

    agents = wait(listed, f"the {kind} to be listed as alive", 60)
    return {id: (each["agent_type"], each["host"], each["alive"]) for id, each in agents.items()}


def test_guests_get_their_own_and_a_trunk_and_a_vip_raise_no_alarm(cloud, neutron, tenant, agent):
    agent.start()
    wait_until_each_gets_its_own(tenant)
    wait_until_listed_alive(cloud, neutron, "OVN Metadata agent")
    assert cloud.sb.row("Port_Binding", logical_port=tenant.subport.name)["chassis"]
    wait_fine(agent)
    assert report(agent, "status")[0] == 0
    assert " WARNING " not in agent.log()
    assert (
        agent.tool("wait", *(guest.port.name for guest in tenant.guests.values())).returncode == 0
    )
    assert cloud.published() == []  # in the Chassis row


def test_explain_names_a_security_group_that_drops_request_or_reply(neutron, tenant, agent):
    guest = tenant.guests["strict"]
    agent.start()
    guest.wait_served()
    rules = neutron.call("GET", f"security-group-rules?security_group_id={tenant.group}")
    assert len(rules["security_group_rules"]) == 2
    for rule in rules["security_group_rules"]:
        neutron.call("DELETE", f"security-group-rules/{rule['id']}")
        wait(lambda: guest.probe().status == 0, "the guest to be cut off")
        detail = explain(agent, guest.port.name)["first_broken"]["detail"]
        assert "neutron_pg_drop" in detail
        assert {"egress": "request", "ingress": "reply"}[rule["direction"]] in detail
        neutron.allow_metadata(tenant.group, rule["direction"])
        guest.wait_served()
    assert explain(agent, guest.port.name)["ok"]


def neutrons(agent, program):
    return [Path(sys.executable).with_name(program), "--config-file", agent.config_path]


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("program", "kind"),
    [
        ("neutron-ovn-metadata-agent", "OVN Metadata agent"),
        ("neutron-ovn-agent", "OVN Neutron agent"),
    ],
    ids=["metadata-agent", "ovn-agent"],
)
def test_take_over_and_rollback(cloud, neutron, tenant, agent, program, kind, monkeypatch):
    assert agent.tool("cleanup").returncode == 0
    agent.configure({"agent.extensions": "metadata"})
    (stand_in := cloud.host.directory / program).symlink_to(agent.command[0])  # as in our image
    monkeypatch.setattr(agent, "command", [stand_in, *agent.command[1:]])
    theirs = cloud.host.spawn(program, neutrons(agent, program))
    try:
        wait_until_each_gets_its_own(tenant, WITHOUT_VRRP, NEUTRONS_START_S)
        listed, their_haproxies = wait_until_listed_alive(cloud, neutron, kind), agent.haproxies()
        assert len(their_haproxies) == 2

        with SteadyRequests(tenant.guests["plain"]):
            agent.start()
            agent.wait_for(agent.proxies, "our proxy")
            theirs.stop()
            wait(lambda: not any(each.is_alive() for each in their_haproxies), "the take-over")
            assert wait_until_listed_alive(cloud, neutron, kind) == listed
        wait_until_each_gets_its_own(tenant)
        wait_fine(agent)

        our_haproxies = agent.haproxies()
        agent.stop()
        theirs.start()
        wait(
            lambda: not any(each.is_alive() for each in our_haproxies),
            "the rollback",
            NEUTRONS_START_S,
        )
        wait_until_each_gets_its_own(tenant, WITHOUT_VRRP)
        assert wait_until_listed_alive(cloud, neutron, kind) == listed
    finally:
        theirs.kill()


@pytest.mark.timeout(600)
def test_beside_neutron_ovn_agent_its_id_outlasts_a_stall_and_our_cleanup(
    cloud, neutron, tenant, agent
):
    def keys():
        return cloud.sb.row("Chassis_Private")["external_ids"]

    def our_heartbeat():
        neutron.agents()  # which makes the server ping
        return int(keys().get(METADATA_AGENT.heartbeat_key, 0))

    agent.configure({"agent.extensions": "noop"})
    agent.start()
    wait_until_each_gets_its_own(tenant)
    cloud.sbctl("remove", "Chassis_Private", ".", "external_ids", f'"{OVN_AGENT.id_key}"')
    theirs = cloud.host.spawn("beside", neutrons(agent, "neutron-ovn-agent"))
    try:
        their_id = wait(lambda: keys().get(OVN_AGENT.id_key), "its id", NEUTRONS_START_S)
        wait_until_listed_alive(cloud, neutron, "OVN Neutron agent")
        with SteadyRequests(tenant.guests["plain"]):
            os.killpg(theirs.pid, signal.SIGSTOP)  # it forks a worker
            first = our_heartbeat()
            wait(lambda: our_heartbeat() > first + 4, "twice agent_down_time to pass", 90)
            os.killpg(theirs.pid, signal.SIGCONT)
            wait_until_listed_alive(cloud, neutron, "OVN Neutron agent")
        agent.stop()
        assert agent.tool("cleanup").returncode == 0
        assert (keys()[OVN_AGENT.id_key], keys().get(METADATA_AGENT.id_key)) == (their_id, None)
    finally:
        os.killpg(theirs.pid, signal.SIGKILL)
