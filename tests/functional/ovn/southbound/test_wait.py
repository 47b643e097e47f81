"""The boot gate, on OVN and without it. At first the test publishes in the agent's place."""

import json

import pytest

from ovn_metadata.config import Remote
from ovn_metadata.ovn.southbound import boot_gate
from ovn_metadata.ovn.southbound.chassis import NETWORKS_KEY, STATE_KEY
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port


def publish(cloud, chassis, *networks):
    listed = json.dumps(",".join(network.id for network in networks))
    cloud.sbctl("set", "Chassis", chassis, f"external_ids:{NETWORKS_KEY}={listed}")


def missing(cloud, port):
    cloud.settle()
    (found,) = boot_gate.wait(Remote((cloud.sb.address,)), [port], 0)
    return found.missing


@pytest.fixture(autouse=True)
def long_first_look(monkeypatch):
    monkeypatch.setattr(boot_gate, "FIRST_LOOK_S", 20)


def test_it_names_each_thing_that_is_missing_in_turn(cloud, host):
    network = cloud.add_network(localport=False)
    port = Port([network.cidr(10)], network)
    assert missing(cloud, port.name).startswith("no such port")
    cloud.add_ports(port)
    assert missing(cloud, port.name).startswith("no chassis holds it")
    cloud.boot(port)
    assert "has no metadata localport" in missing(cloud, port.name)
    localport = cloud.add_localport(network)
    assert "not a guest's port" in missing(cloud, localport.name)
    cloud.sbctl("chassis-add", "far", "geneve", "192.0.2.9")
    publish(cloud, "far", network)
    publish(cloud, host.chassis, cloud.add_network())
    assert missing(cloud, port.name).startswith(
        f"chassis {host.chassis} has not published network {network.id}: check there that the"
    )
    publish(cloud, host.chassis, cloud.add_network(), network)
    assert missing(cloud, port.name) == ""
    state = f'external_ids:"{STATE_KEY}"'
    cloud.sbctl("set", "Chassis_Private", host.chassis, f"{state}=loop_stalled")
    assert "has stalled" in missing(cloud, port.name)
    cloud.sbctl("set", "Chassis_Private", host.chassis, f"{state}=ok")
    cloud.update_port(port, addresses=["dynamic"])
    assert "dynamic address" in missing(cloud, port.name)


def test_during_a_migration_the_target_must_have_published_too(cloud, host):
    network, target = cloud.add_network(), cloud.add_chassis()
    port = Port([network.cidr(10)], network)
    cloud.add_ports(port, options={"requested-chassis": f"{host.chassis},{target.chassis}"})
    cloud.boot(port)
    cloud.boot(port, target)
    publish(cloud, host.chassis, network)
    wait(
        lambda: missing(cloud, port.name).startswith(f"chassis {target.chassis} has not"),
        "the target to be named",
    )
    publish(cloud, target.chassis, network)
    assert missing(cloud, port.name) == ""


def test_it_blocks_until_every_port_is_ready_even_across_an_outage(cloud, host, agent):
    networks = [cloud.add_network(), cloud.add_plain_network("sw/0 ")]
    ports = [Port([network.cidr(10)], network) for network in networks]
    gate = host.spawn(
        "gate",
        agent.tool_argv(
            "wait", *(port.name for port in ports), "--timeout", "60", "--format", "json"
        ),
    )
    cloud.add_ports(*ports)
    for port in ports:
        cloud.boot(port)
    publish(cloud, host.chassis, networks[0])

    late = agent.tool("wait", *(port.name for port in ports), "--timeout", "2")
    assert (late.returncode, late.stdout) == (
        1,
        f"{ports[0].name}: ready on chassis {host.chassis}\n",
    )
    assert late.stderr.startswith(f"ovn-metadata: {ports[1].name} is not ready after 2 s: ")
    assert gate.is_running()

    cloud.sb.restart()
    publish(cloud, host.chassis, *networks)
    assert gate.process.wait(30) == 0
    assert json.loads(gate.log()) == {
        "ready": True,
        "ports": [
            {
                "port": port.name,
                "ready": True,
                "missing": "",
                "network": port.network.id,
                "chassis": [host.chassis],
            }
            for port in ports
        ],
    }


def test_a_database_that_is_away_is_what_is_missing(host, agent):
    agent.configure({"ovn.ovn_sb_connection": f"unix:{host.directory}/absent.sock"})
    done = agent.tool("wait", "vm", "--timeout", "0.5")
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "no answer from OVN_Southbound" in line and "No such file" in line


@pytest.mark.parametrize("arguments", [["vm", "--timeout", "nan"], ["vm", "--timeout=-1"], [""]])
def test_wrong_usage_is_status_2(agent, arguments):
    done = agent.tool("wait", *arguments)
    assert done.returncode == 2 and "Traceback" not in done.stderr


@pytest.mark.parametrize(("end", "cause"), [("stop", "has been stopped"), ("kill", "not answer")])
def test_a_published_network_is_not_enough_while_its_agent_is_dead(cloud, agent, end, cause):
    guest = cloud.add_guest(cloud.add_network())
    agent.start()
    assert agent.tool("wait", guest.port.name).returncode == 0
    getattr(agent, end)()
    late = agent.tool("wait", guest.port.name, "--timeout", "0")
    assert (late.returncode, cloud.published()) == (1, [guest.port.network.id])
    assert cause in late.stderr
    agent.start()
    assert agent.tool("wait", guest.port.name).returncode == 0
    assert guest.get().instance == guest.instance


def test_an_agent_that_cannot_be_pinged_does_not_count_as_alive(cloud, agent):
    guest = cloud.add_guest(cloud.add_network())
    agent.start()
    wait(cloud.published, "the network to be published")
    cloud.sb.appctl("ovsdb-server/add-remote", "db:OVN_Southbound,SB_Global,connections")
    cloud.sbctl("set-connection", "read-only", "ptcp:6642:127.0.0.1")
    (found,) = boot_gate.wait(Remote(("tcp:127.0.0.1:6642",)), [guest.port.name], 0)
    assert found.missing.startswith(f"cannot ask the agent on chassis {cloud.host.chassis}")


def test_without_ovn_it_asks_the_agent_for_a_guest_by_any_of_its_names(host, agent):
    host.start_ovs()
    host.add_bridge("br0")
    guest = host.add_guest(Port(["10.0.0.10/24"]))
    agent.write_instance({**guest.port.instance_file(), "name": "web1"})
    agent.configure({"metadata.datapaths": "bridge", "flow.bridges": "br0"})
    late = agent.tool("wait", "web1", "--timeout", "0")
    assert late.returncode == 1 and "is the agent running?" in late.stderr
    agent.start()
    wait(lambda: "no such guest" in agent.tool("wait", "web1", "--timeout=0").stderr, "the agent")
    gate = host.spawn("gate", agent.tool_argv("wait", "web1", guest.instance))
    host.plug(guest, bridge="br0")
    assert gate.process.wait(40) == 0
    assert gate.log() == f"web1: ready\n{guest.instance}: ready\n"
    assert guest.get().instance == guest.instance
