"""Replacing Neutron's agent, and going back. The host is built here as that agent leaves it."""

from pathlib import Path

import pytest

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from tests.functional.checks import kill, serve
from tests.functional.reports import assert_broken, report, wait_fine
from tests.functional.traffic import SteadyRequests
from tests.sandbox import processes

AGENT_ID = "an-id-that-neutron-already-knows"


class NeutronsWork:
    """One network's namespace, veth pair, OVS port and haproxy."""

    def __init__(self, agent, network):
        self.host, self.network, state = agent.host, network, agent.state_path
        self.outer, self.inner = (f"tap{network.id[:10]}{end}" for end in "01")
        self.pid_file = state / f"external/pids/{network.id}.pid.haproxy"
        self.config = state / f"ovn-metadata-proxy/{network.id}.conf"
        self.socket = state / "metadata_proxy"
        self.inside = f"ip netns exec {network.namespace}"
        localport = network.localport
        self.host.run(f"""
            mkdir -p {self.pid_file.parent} {self.config.parent}
            ip netns add {network.namespace}
            ip link add {self.outer} up mtu {network.mtu} type veth peer name {self.inner} \
                address {localport.mac} mtu {network.mtu} netns {network.namespace}
            {self.inside} ip link set lo up
            {self.inside} ip link set {self.inner} up
            {self.inside} ip address add {localport.cidrs[0]} dev {self.inner}
            {self.inside} ip address add {METADATA_IPV4}/32 dev {self.inner}
            {self.inside} ethtool -K {self.inner} tx off
            ovs-vsctl add-port br-int {self.outer} \
                -- set Interface {self.outer} external_ids:iface-id={localport.name}""")
        self.start_haproxy()

    def start_haproxy(self):
        self.config.write_text(f"""\
global
    daemon
    pidfile {self.pid_file}
listen listener
    mode http
    timeout connect 30s
    timeout client 32s
    timeout server 32s
    option http-server-close
    option forwardfor
    bind {METADATA_IPV4}:80
    server metadata {self.socket}
    http-request add-header X-OVN-Network-ID {self.network.id}
""")
        self.host.run(f"{self.inside} haproxy -f {self.config} >/dev/null")

    def haproxy(self):
        return processes.read(int(self.pid_file.read_text()))

    def identities(self):
        """Return what would differ if the namespace, the link or the port were made again."""
        return (
            Path("/run/netns", self.network.namespace).stat().st_ino,
            self.host.links()[self.outer]["ifindex"],
            self.host.ovsdb.row("Interface", name=self.outer)["_uuid"],
        )


@pytest.fixture
def work(agent, guest):
    made = NeutronsWork(agent, guest.port.network)
    guest.wait_status(503)  # its agent has been stopped
    return made


def test_it_adopts_what_neutrons_agent_left_and_removes_what_is_unneeded(
    cloud, host, agent, guest, work
):
    unneeded = NeutronsWork(agent, cloud.add_network())
    cloud.sbctl(
        "set",
        "Chassis_Private",
        host.chassis,
        f'external_ids:"neutron:ovn-metadata-id"={AGENT_ID}',
        'external_ids:"neutron:description-metadata"=kept',
    )
    before, old = work.identities(), [work.haproxy(), unneeded.haproxy()]
    with host.ovsdb.freeze():  # so that the old haproxy is what brings the first request
        agent.start()
        wait(work.socket.is_socket, "the socket")
        held = guest.connect()
        held.sendall(
            b"GET / HTTP/1.0\r\nX-Forwarded-For: 10.0.0.11\r\n"
            b"X-OVN-Network-ID: %s\r\n\r\n" % unneeded.network.id.encode()
        )
    with SteadyRequests(guest), held, held.makefile("rb") as reply:
        assert guest.instance.encode() in reply.read()
        wait(lambda: not any(each.is_alive() for each in old), "the old haproxies to end")
        wait(lambda: host.namespaces() == [work.network.namespace], "the unneeded one to go")

    assert work.identities() == before
    assert agent.haproxies() == [work.haproxy()]
    assert host.vsctl("list-ports", "br-int").split() == sorted([work.outer, guest.tap])
    assert not unneeded.pid_file.exists() and not unneeded.config.exists()
    keys = cloud.sb.row("Chassis_Private")["external_ids"]
    assert keys["neutron:ovn-metadata-id"] == AGENT_ID
    assert keys["neutron:description-metadata"] == "kept"


def test_it_leaves_what_neutrons_agent_needs_to_return(cloud, host, agent, guest, work):
    serve(agent, guest)
    wait(lambda: not work.config.exists() and len(agent.haproxies()) == 1, "the take-over")
    agent.stop()

    # That agent replaces the process in the pid file if it names the network, and has no config.
    haproxy = work.haproxy()
    assert work.network.id in haproxy.command
    host.run(["kill", str(haproxy.pid)])
    wait(lambda: not agent.processes(), "all that is ours to end")
    work.start_haproxy()
    guest.wait_status(503)

    # It also sets the link's MAC, which must free a pinned address for its next owner.
    host.run(f"{work.inside} ip link set {work.inner} address {work.network.localport.mac}")
    host.unplug(guest)
    cloud.remove_port(guest.port)
    successor = cloud.add_guest(work.network)
    successor.wait_status(503)
    serve(agent, successor)


@pytest.fixture
def side_container(host, guest, work):
    """Its haproxy is a master with a worker, and has the state path somewhere else."""
    kill([work.haproxy()])
    config = work.config.rename(host.directory / work.config.name)
    container = host.spawn("side", f"exec {work.inside} haproxy -Ws -f {config}")
    guest.wait_status(503)
    return container


def test_it_ends_the_haproxy_of_a_side_container(agent, guest, side_container):
    serve(agent, guest)
    wait(lambda: not side_container.is_running(), "the side container to end")
    guest.wait_served()
    wait_fine(agent)


def test_it_names_a_side_container_that_it_cannot_see(host, agent, guest, side_container):
    apart = ["unshare", "--pid", "--kill-child", "--mount-proc", "--propagation=unchanged"]
    agent.command = [*apart, *agent.command]
    serve(agent, guest)
    advice = f"stop the container whose name ends in {guest.port.network.namespace}"
    assert_broken(agent, guest.ip, "haproxy", advice)
    status, found = report(agent, "status")
    assert status == 1 and advice in str(found["problems"])
    side_container.stop()
    wait_fine(agent)
