"""One sealed cloud for the whole run, with real neutron-server and real Nova.

`tox -e neutron` provides both, and Neutron's agents.
"""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud
from tests.sandbox.nova import PORT, SECRET
from tests.system.neutron.api import AGENT_DOWN_TIME_S, PROJECT, Neutron
from tests.system.nova.conftest import host, sealed, wait_listening  # noqa: F401

VRRP = {"ip_address": "10.0.0.100", "mac_address": "00:00:5e:00:01:01"}


@pytest.fixture(scope="session")
def cloud(host, need):  # noqa: F811
    need("ovn-northd", "ovn-controller", "ethtool", "haproxy", "mariadbd", "genisoimage")
    os.environ["PYTHONWARNINGS"] = "ignore"  # Neutron's libraries warn in whoever can import them
    return Cloud(host)


@pytest.fixture(scope="session")
def neutron(cloud):
    return Neutron(cloud)


@pytest.fixture(scope="session")
def tenant(cloud, neutron):
    """Two networks with one range. `web` and `backup` share a VIP; `router` has a trunk."""
    red, blue = (neutron.add_network("10.0.0.0/24") for _ in range(2))
    common, group = (neutron.add_security_group() for _ in range(2))
    ports = {
        "web": neutron.add_instance_port(red, 10, common, allowed_address_pairs=[VRRP]),
        "backup": neutron.add_instance_port(red, 11, common, allowed_address_pairs=[VRRP]),
        "plain": neutron.add_instance_port(red, 13, common),
        "router": neutron.add_instance_port(blue, 10, common),
        "strict": neutron.add_instance_port(blue, 11, group),
    }
    neutron.add_port(red, 100, security_groups=[])  # reserves the VIP
    subport = neutron.add_port(red, 12, mac_address=ports["router"].mac, security_groups=[common])
    tagged = {"port_id": subport.name, "segmentation_type": "vlan", "segmentation_id": 7}
    neutron.create("trunk", port_id=ports["router"].name, sub_ports=[tagged])
    _start_nova(cloud.host, ports)
    guests = {name: cloud.boot(port) for name, port in ports.items()}
    return SimpleNamespace(guests=guests, group=group, subport=subport)


def _start_nova(machine, ports):
    directory = machine.directory / "nova"
    directory.mkdir()
    common = {"project": PROJECT, "availability_zone": "nova"}
    instances = [
        {"id": port.instance, "name": name, "hostname": name, **common}
        for name, port in ports.items()
    ]
    (directory / "instances.json").write_text(json.dumps(instances))
    script = Path(__file__).parents[1] / "nova/real_nova.py"
    wait_listening(
        machine.spawn("nova", [sys.executable, script, directory, str(PORT), SECRET]), PORT
    )


@pytest.fixture(scope="session")
def configured_agent(cloud):
    """Its one config file serves Neutron's agents too."""
    agent = Agent(cloud.host)
    agent.configure(
        {
            "agent_down_time": AGENT_DOWN_TIME_S,
            "metadata.publish_networks": "private",
            "agent.root_helper": "env",
            "oslo_concurrency.lock_path": agent.state_path,
        }
    )
    return agent


@pytest.fixture
def agent(configured_agent, tenant):
    yield configured_agent
    configured_agent.kill_all()
