"""What the agent tells the cloud: the networks that it serves, and that it is alive."""

import uuid

from ovn_metadata.ovn.southbound.chassis import METADATA_AGENT, NETWORKS_KEY, OVN_AGENT
from ovn_metadata.sandbox.machine import wait


def private_keys(cloud):
    return cloud.sb.row("Chassis_Private", name=cloud.host.chassis)["external_ids"]


def test_a_published_network_answers_at_the_first_try(cloud, agent):
    cloud.sbctl("set", "Chassis", cloud.host.chassis, "external_ids:operators=own")
    agent.start()
    networks = []
    for _ in range(5):
        networks.append(cloud.add_network())
        guest = cloud.add_guest(networks[-1])
        cloud.settle()
        agent.wait_for(lambda: networks[-1].id in cloud.published(), "the network to be published")
        with agent.freeze():  # so the connection owes nothing to later work
            assert guest.instance in agent.listed()
            guest.connect().close()
        assert guest.get().instance == guest.instance
    assert cloud.published() == sorted(network.id for network in networks)
    assert cloud.sb.row("Chassis")["external_ids"]["operators"] == "own"


def test_a_network_is_not_published_while_ovn_has_no_flow_for_its_localport(cloud, host, agent):
    guest = cloud.add_guest(cloud.add_network())
    wait(
        lambda: cloud.sb.row("Port_Binding", logical_port=guest.port.name).get("chassis"),
        "the port to be bound",
    )
    with host.controller.freeze():
        agent.start()
        agent.wait_for(agent.haproxies, "haproxy")
        assert not guest.get(timeout_s=1).status
        assert cloud.published() == []
    agent.wait_for(cloud.published, "the network to be published")


def test_each_mode_lists_the_network_in_its_rows_and_in_no_other(cloud, agent):
    def rows_that_list():
        tables = ("Chassis", "Chassis_Private")
        listed = {table: cloud.sb.row(table)["external_ids"].get(NETWORKS_KEY) for table in tables}
        return {table: networks for table, networks in listed.items() if networks is not None}

    guest = cloud.add_guest(cloud.add_network())
    agent.start()
    for mode, tables in [
        ("Yes", ["Chassis", "Chassis_Private"]),
        ("off", []),
        ("private", ["Chassis_Private"]),
    ]:
        agent.stop()
        agent.start({"metadata.publish_networks": mode})
        wanted = dict.fromkeys(tables, guest.port.network.id)
        agent.wait_for(lambda wanted=wanted: rows_that_list() == wanted, f"the rows of {mode}")
        guest.wait_served()
    assert agent.tool("wait", guest.port.name).returncode == 0
    version = cloud.sb.row("Chassis")["_version"]
    cloud.host.unplug(guest)
    wait(lambda: not rows_that_list() and not cloud.host.namespaces(), "the network to go")
    assert cloud.sb.row("Chassis")["_version"] == version


def test_it_stands_in_for_either_agent_and_never_removes_the_ovn_agents_id(cloud, agent):
    def registered():
        keys = private_keys(cloud)
        return [kind for kind in (METADATA_AGENT, OVN_AGENT) if kind.id_key in keys]

    agent.start({"agent_down_time": 1})
    agent.wait_for(lambda: registered() == [METADATA_AGENT], "its registration")
    agent.stop()
    agent.start({"metadata.register_as": "ovn-agent"})
    agent.wait_for(lambda: registered() == [OVN_AGENT], "its other registration")
    agent.stop()
    agent.start({"metadata.register_as": None})
    agent.wait_for(lambda: registered() == [METADATA_AGENT, OVN_AGENT], "both")


def test_neutron_sees_the_agent_alive(cloud, agent):
    def has_echoed():
        current = str(cloud.sb.row("SB_Global")["nb_cfg"])
        return private_keys(cloud).get("neutron:ovn-metadata-sb-cfg") == current

    agent.start({"agent_down_time": 3})
    agent.wait_for(lambda: "neutron:ovn-metadata-id" in private_keys(cloud), "its registration")
    for _ in range(2):
        cloud.settle()  # raises nb_cfg, as Neutron's ping does
        agent.wait_for(has_echoed, "the heartbeat")
    expected_id = uuid.uuid5(uuid.UUID(cloud.host.chassis), "metadata_agent")
    assert private_keys(cloud)["neutron:ovn-metadata-id"] == str(expected_id)
    assert private_keys(cloud)["neutron:ovn-bridge"] == "br-int"
