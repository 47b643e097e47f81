"""No stranger on a plain bridge answers a guest, and nobody else is kept from asking."""

import contextlib
import socket

import pytest

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from tests.functional.br_meta.sights import FENCE


@pytest.fixture
def stranger(bridge):
    """Another machine, which listens at both metadata addresses."""
    machine = bridge.host.add_guest(Port(["10.0.0.66/24"]), next_hop=None)
    bridge.host.vsctl("add-port", "br-a", machine.tap)
    machine.run(f"""ip route flush {METADATA_IPV4}; ip address add {METADATA_IPV4}/32 dev eth0
                    ip address add {METADATA_IPV6}/64 dev eth0 nodad""")
    with machine.inside():
        server = socket.create_server(("", 80), family=socket.AF_INET6, dualstack_ipv6=True)
    with server:
        server.settimeout(0.01)
        yield server


def reaches(machine, stranger, **options):
    with contextlib.suppress(OSError), machine.connect(timeout_s=1, **options):
        stranger.accept()[0].close()
        return True
    return False


def is_fenced(host):
    return any(FENCE in flow for flow in host.flows("br-a"))


def start(bridge):
    bridge.agent.start()
    wait(lambda: is_fenced(bridge.host), "the fence")


def test_it_outlives_the_agent_covers_new_ports_and_goes_with_cleanup(bridge, stranger):
    start(bridge)
    bridge.host.run("ovs-ofctl del-flows br-a; ovs-ofctl add-flow br-a priority=0,actions=NORMAL")
    wait(lambda: is_fenced(bridge.host), "the fence to be repaired")
    bridge.agent.stop()
    guest = bridge.add_guest()
    assert not reaches(guest, stranger) and not reaches(guest, stranger, v6=True)
    assert bridge.agent.tool("cleanup").returncode == 0
    [operators] = bridge.host.flows("br-a")
    assert operators.endswith("priority=0 actions=NORMAL")
    wait(lambda: reaches(guest, stranger) and reaches(guest, stranger, v6=True), "an open bridge")


def test_it_spares_the_host_and_other_services(bridge, stranger):
    host = bridge.host
    start(bridge)
    bridge.add_guest().wait_served()
    service = host.add_guest(Port(["10.0.0.20/24"]))
    host.vsctl("add-port", "br-a", service.tap)
    wait(lambda: reaches(service, stranger) and reaches(service, stranger, v6=True), "the service")
    host.run("""ovs-vsctl add-port br-a own -- set Interface own type=internal \
                    external_ids:iface-id=x 'external_ids:attached-mac="02:00:00:00:00:01"'""")
    for link in ("br-a", "own"):
        host.run(f"""ip address add 10.0.0.1/24 dev {link}; ip link set {link} up
                     ip route add {METADATA_IPV4} dev {link}""")
        socket.create_connection((METADATA_IPV4, 80), 10).close()
        stranger.accept()[0].close()
        host.run(f"ip link set {link} down; ip address flush {link}")


def test_a_guest_whose_file_has_a_typo_waits_and_is_then_served(bridge, stranger):
    guest = bridge.add_guest()
    bridge.agent.write_instance({**guest.port.instance_file(), "hostnme": "typo"})
    start(bridge)
    wait(lambda: guest.probe(method="POST").status == 503, "to be told to ask again")
    with guest.connect(timeout_s=20) as client:
        client.sendall(b"GET /openstack HTTP/1.0\r\n\r\n")
        bridge.agent.write_instance(guest.port.instance_file())
        assert client.recv(4096).split()[1] == b"200"
    assert not reaches(guest, stranger)


@pytest.mark.parametrize(
    "change", [{"flow.bridges": "br-b"}, {"metadata.datapaths": "tap"}], ids=str
)
def test_it_goes_when_its_bridge_is_no_longer_served(bridge, change):
    start(bridge)
    bridge.agent.stop()
    bridge.agent.start(change)
    wait(lambda: not is_fenced(bridge.host), "the fence to go")
