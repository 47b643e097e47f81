"""One sealed hypervisor for the whole run, where real Nova and our store hold the same instances.

`tox -e nova` provides Nova and cloud-init.
"""

import json
import socket
import sys
from pathlib import Path

import pytest

from ovn_metadata.sandbox import seal
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud
from tests.sandbox.host import Host
from tests.sandbox.nova import SECRET
from tests.sandbox.scope import scope
from tests.system.nova.instances import BARE, FULL, USER_DATA, WINDOWS

NOVA_PORT, STORE_PORT = 8775, 8776
SETTINGS_BY_BACKEND = {
    "nova": {"metadata.backend": "nova", "nova_metadata_port": NOVA_PORT},
    "local": {"metadata.backend": "local"},
    "serve": {"metadata.backend": "nova", "nova_metadata_port": STORE_PORT},
}


def wait_listening(daemon, port):
    def listens():
        with socket.socket() as client:
            return not daemon.is_running() or not client.connect_ex(("127.0.0.1", port))

    wait(listens, f"{daemon.name} to listen", 180)  # Nova imports for long on a busy machine
    assert daemon.is_running(), daemon.log()


@pytest.fixture(scope="session")
def sealed():
    if not seal.is_sealed():
        pytest.skip(seal.obstacle() or "this process was not sealed")
    with scope():
        yield


@pytest.fixture(scope="session")
def host(sealed):
    return Host()


@pytest.fixture(scope="session")
def nova(host, need):
    """Start Nova, and return the directory that holds its config drives."""
    need("genisoimage")
    directory = host.directory / "nova"
    directory.mkdir()
    (directory / "instances.json").write_text(json.dumps([FULL, BARE, WINDOWS]))
    wait_listening(
        host.spawn(
            "nova",
            [
                sys.executable,
                Path(__file__).with_name("real_nova.py"),
                directory,
                str(NOVA_PORT),
                SECRET,
            ],
        ),
        NOVA_PORT,
    )
    return directory


@pytest.fixture(scope="session")
def agent(host):
    agent = Agent(host)
    (agent.instance_dir / "user-data").write_bytes(USER_DATA)
    agent.write_instance(
        {key: FULL[key] for key in FULL if key != "user_data"} | {"user_data_file": "user-data"}
    )
    agent.write_instance(BARE)
    agent.write_instance(WINDOWS)
    return agent


@pytest.fixture(scope="session")
def store(host, agent):
    command = agent.tool_argv("serve", "--listen", f"127.0.0.1:{STORE_PORT}")
    wait_listening(host.spawn("serve", command), STORE_PORT)


@pytest.fixture(scope="session")
def guests(host, need):
    """The guests of FULL and BARE, on one OVN network."""
    need("ovn-northd", "ovn-controller", "ovs-vswitchd", "ethtool", "haproxy")
    cloud = Cloud(host)
    network = cloud.add_network("10.0.0.0/24", "fd00::/64")
    ports = [
        Port(nic["addresses"], network, nic["port"], nic["mac"], each["id"], each["project"])
        for each in (FULL, BARE)
        for nic in each["nics"]
    ]
    cloud.add_ports(*ports)
    return [cloud.boot(port) for port in ports]


@pytest.fixture(scope="session", params=SETTINGS_BY_BACKEND)
def backend(request, agent, guests, nova, store):
    """Run the agent in front of each backend in turn."""
    agent.start(SETTINGS_BY_BACKEND[request.param])
    for guest in guests:
        guest.wait_served()
    yield request.param
    agent.stop()
    agent.kill_all()
