"""The flow datapath, on real OVN."""

import socket

import pytest

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import new_mac
from tests.functional.br_meta import sights


def route(guest, via):
    guest.run(f"ip neighbour flush dev eth0; ip route replace {METADATA_IPV4} {via} dev eth0")


def test_a_guest_may_take_any_next_hop_even_behind_stateful_acls(flow):
    cloud = flow.cloud
    network = cloud.add_network("10.0.0.0/24", "fd00::/64")
    guest = cloud.add_guest(network, subnets=(0, 1))
    cloud.add_router(network)
    cloud.nbctl("lr-route-add", "router", f"{METADATA_IPV4}/32", network.ip(2))
    for direction, match, verdict in [
        ("from-lport", f'inport == "{guest.port.name}" && ip', "allow-related"),
        ("to-lport", f'outport == "{guest.port.name}" && ip', "drop"),
    ]:
        cloud.nbctl("acl-add", network.switch, direction, "1001", match, verdict)
    flow.agent.start({"flow.next_hops": "10.0.0.3"})
    cloud.settle()
    for via in ["via 10.0.0.2", "", "via 10.0.0.3", "via 10.0.0.1"]:
        route(guest, via)
        assert guest.wait_served().seen["address"] == guest.ip, via
    assert guest.wait_served(v6=True, source=guest.port.ips[1]).seen["address"] == "fd00::a"


def test_a_guest_is_served_at_addresses_that_the_cloud_does_not_know(flow):
    [guest] = flow.serve(10)
    for source in ["169.254.7.7", "100.100.0.2", "192.0.2.77"]:
        guest.run(f"ip address add {source}/32 dev eth0")
        assert guest.wait_served(source=source).seen["address"] == source


def test_a_port_is_served_at_each_of_its_macs_and_keeps_its_meta_ip_at_a_new_address(flow):
    [guest] = flow.serve(10)
    before, second = sights.meta_ips(flow.host), new_mac()
    guest.port.cidrs = ["10.0.0.77/24"]
    flow.cloud.update_port(guest.port)
    guest.configure()
    wait(lambda: "nw_src=10.0.0.77" in str(flow.host.flows("br-meta")), "the new address")
    guest.wait_served()
    assert sights.meta_ips(flow.host) == before

    flow.cloud.update_port(guest.port, addresses=[f"{guest.mac} 10.0.0.77", f"{second} 10.0.0.78"])
    guest.run(f"ip link set eth0 address {second}")
    guest.wait_served()


def test_a_neighbour_with_a_borrowed_mac_gets_nothing(flow):
    borrower, owner = flow.serve(10, 11)
    borrower.run(f"ip link set eth0 address {owner.mac}")
    assert borrower.get(timeout_s=1).status == 0
    owner.wait_served()


def test_br_meta_joins_no_two_networks_even_as_a_learning_switch(flow):
    [guest] = flow.serve(10)
    stranger = flow.add_guest(11, "b")
    stranger.wait_served()
    with guest.inside():
        sender = socket.socket(type=socket.SOCK_DGRAM)
    with stranger.inside():
        receiver = socket.socket(type=socket.SOCK_DGRAM)
    with sender, receiver, flow.agent.freeze():
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        receiver.bind(("", 9))
        receiver.settimeout(0.5)

        def is_heard():
            sender.sendto(b"hello", ("10.0.0.255", 9))
            try:
                return receiver.recv(5)
            except TimeoutError:
                return False

        assert not is_heard()
        flow.host.run("ovs-ofctl add-flow br-meta priority=65535,actions=NORMAL")
        assert not is_heard() and not is_heard()
        for port in flow.host.vsctl("list-ports", "br-meta").split():
            flow.host.vsctl("set", "Port", port, "protected=false")
        wait(is_heard, "the broadcast, once nothing prevents it")


@pytest.mark.parametrize("first, second", [("namespace", "flow"), ("flow", "namespace")])
def test_a_change_of_datapath_moves_running_guests_and_leaves_nothing(flow, first, second):
    guests = [*flow.serve(10, settings={"metadata.datapaths": first}), flow.add_guest(10, "b")]
    guests[1].wait_served()
    flow.agent.stop()
    flow.agent.start({"metadata.datapaths": second})
    host = flow.host
    if second == "flow":
        wanted = {"namespaces": [sights.NAMESPACE], "haproxies": 1}
    else:
        wanted = {"namespaces": sorted(n.namespace for n in flow.networks.values()), "haproxies": 2}

    def has_moved():
        found = sights.footprint(flow)
        return (
            all(found[what] == wanted[what] for what in wanted)
            and len(host.vsctl("list-ports", "br-int").split()) == 4
            and any(link.startswith(("ovf", "tap-meta")) for link in found["links"])
            == ("br-meta" in found["ports"])
            == (second == "flow")
        )

    wait(has_moved, "the other datapath's things to go")
    for guest in guests:
        guest.wait_served()
    flow.settle()
