"""The sandbox itself: every other functional test relies on what is shown here."""

import http.client
import os
import socket
import ssl
import sys
from pathlib import Path

import pytest

from ovn_metadata.proxy.backends.signing import signature
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.tls import Authority
from tests.sandbox import processes
from tests.sandbox.agent import Agent
from tests.sandbox.scope import scope


def reaches(client, server):
    with server.inside():
        listener = socket.create_server((server.ip, 0))
    with client.inside():
        connection = socket.socket()
    with listener, connection:
        connection.settimeout(0.5)
        return not connection.connect_ex(listener.getsockname())


def test_it_has_no_uplink_and_none_of_the_machines_sockets(host):
    assert host.run("ip route show table main; ip -6 route show table main") == ""
    assert not [
        link for link in host.links().values() if "UP" in link["flags"] and link["ifname"] != "lo"
    ]
    assert not [path for path in Path("/run").rglob("*") if path.is_socket()]


def test_it_refuses_to_start_unsealed(host):
    script = "from ovn_metadata.sandbox.host import Host; Host(2)"
    done = host.attempt(
        [
            "unshare",
            "--mount",
            "sh",
            "-ec",
            'mount -t tmpfs tmpfs /run; "$@"',
            "-",
            sys.executable,
            "-c",
            script,
        ]
    )
    assert "refusing to run the sandbox" in done.stderr


def test_a_scope_takes_its_processes_links_mounts_and_files_along(host):
    def found():
        return (
            processes.living(),
            list(host.links()),
            sorted(Path("/run").rglob("*")),
            Path("/proc/thread-self/mounts").read_text(),
            os.getcwd(),
        )

    before = found()
    with scope():
        host.run("""ip link add lower type veth; ip link add link lower name vtap type macvtap
                    ip netns add inner; mount -t tmpfs tmpfs /mnt
                    setsid sleep 600 >/run/output 2>&1 &""")
        assert found() != before
    assert found() == before


def test_guests_on_two_chassis_reach_each_other(cloud):
    other = cloud.add_chassis()
    network = cloud.add_network()
    here, there = cloud.add_guest(network, 10), cloud.add_guest(network, 11, host=other)
    wait(lambda: reaches(here, there), "a connection through the tunnel")
    other.run("ip netns add theirs")
    assert (cloud.host.namespaces(), other.namespaces()) == ([], ["theirs"])
    assert other.runs(processes.read(other.vswitchd.pid))
    assert not cloud.host.runs(processes.read(other.vswitchd.pid))


def test_daemons_come_back_after_being_killed(cloud):
    daemons = [
        cloud.nb,
        cloud.sb,
        cloud.northd,
        cloud.host.ovsdb,
        cloud.host.vswitchd,
        cloud.host.controller,
    ]
    for daemon in daemons:
        daemon.kill()
    for daemon in daemons:
        daemon.start()
    network = cloud.add_plain_network("a switch")
    first, second = cloud.add_guest(network, 10), cloud.add_guest(network, 11)
    wait(lambda: reaches(first, second), "a connection between neighbours")


@pytest.mark.parametrize("secret, status", [("sandbox-secret", 200), ("another", 403)])
def test_the_stand_in_nova_checks_the_signature(host, nova, secret, status):
    authority = Authority(host)
    nova.start(authority.issue("127.0.0.1"))
    client = http.client.HTTPSConnection(
        "127.0.0.1", nova.port, context=ssl.create_default_context(cafile=authority.certificate)
    )
    client.request(
        "GET",
        "/",
        headers={
            "X-Instance-ID": "i",
            "X-Tenant-ID": "p",
            "X-Instance-ID-Signature": signature(secret, "i"),
        },
    )
    assert client.getresponse().status == status
    assert [request["instance"] for request in nova.requests] == ["i"]


def test_each_chassis_has_an_agent_of_its_own(cloud, host, agent):
    other = Agent(cloud.add_chassis())
    here = cloud.add_guest(cloud.add_network())
    there = cloud.add_guest(cloud.add_network(), host=other.host)
    for each, guest in [(agent, here), (other, there)]:
        each.start()
        guest.wait_served()
        assert each.host.namespaces() == [guest.port.network.namespace]
    other.kill_all()
    assert (len(agent.haproxies()), other.processes()) == (1, [])
    assert here.get().instance == here.instance
