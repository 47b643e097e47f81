"""The bridge datapath, on Open vSwitch alone."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from tests.functional.br_meta import sights
from tests.sandbox.nova import Answer


def twin_of(bridge, guest):
    """Return an unplugged guest of another instance, with the same MAC and addresses."""
    twin = bridge.host.add_guest(Port(guest.port.cidrs, mac=guest.mac))
    bridge.agent.write_instance(twin.port.instance_file())
    bridge.bridge_of[twin] = bridge.bridge_of[guest]
    return twin


def plug_at(bridge, guest, ofport, *before):
    bridge.host.vsctl(
        *before,
        *["--", "add-port", "br-a", guest.tap, "--", "set", "Interface", guest.tap],
        f"ofport_request={ofport}",
        f"external_ids:iface-id={guest.port.name}",
        f'external_ids:attached-mac="{guest.mac}"',
    )
    # ovs-vswitchd pushes a port aside only when it next looks at its configuration.
    bridge.host.vsctl("set", "Port", guest.tap, "other_config:touched=true")
    assert sights.ofport(bridge.host, guest.tap) == ofport


def test_twins_with_one_mac_link_local_address_and_tcp_port_each_get_their_own(bridge):
    guest = bridge.host.add_guest(Port(["169.254.13.85/16"]), next_hop=None)
    bridge.agent.write_instance(guest.port.instance_file())
    bridge.bridge_of[guest] = "br-a"
    twins = [guest, twin_of(bridge, guest)]
    bridge.agent.start()
    for twin in twins:
        bridge.plug(twin)
        assert twin.wait_served().seen["address"] == "169.254.13.85"
    bridge.nova.answers["/slow"] = Answer(delay_s=0.3)
    for options in [{"source_port": 40000}, {"source_port": 40001, "v6": True}]:
        with ThreadPoolExecutor() as pool:
            replies = [pool.submit(twin.get, "/slow", **options) for twin in twins]
        assert [reply.result().instance for reply in replies] == [t.instance for t in twins]


def test_it_serves_access_ports_and_next_hops_on_a_bridge_of_openflow_13_alone(bridge):
    host = bridge.host
    host.vsctl("set", "Bridge", "br-a", "protocols=OpenFlow13", "fail_mode=secure")
    host.vsctl("set", "Bridge", "br-b", "protocols=OpenFlow15")
    [guest] = bridge.serve(10, settings={"flow.next_hops": "10.0.0.1"})
    host.vsctl("set", "Port", guest.tap, "tag=100")
    guest.run(f"ip route del {METADATA_IPV4}; ip route add default via 10.0.0.1")
    guest.wait_served()
    guest.wait_served(v6=True)
    assert sights.faults(bridge, guest) == {}

    other = bridge.add_guest(10, "b")
    other.wait_served()
    host.run("ovs-ofctl -OOpenFlow15 del-flows br-b")
    other.wait_served()


def test_a_bridge_that_cannot_be_served_says_why_and_spoils_no_other(bridge):
    bridge.host.vsctl("set", "Bridge", "br-b", "protocols=OpenFlow10")
    stuck = bridge.add_guest(10, "b")
    bridge.serve(10, settings={"flow.bridges": "br-later,br-a,br-b"})
    bridge.agent.wait_for_log("add OpenFlow13 to its protocols")
    bridge.agent.wait_for_log("no bridge br-later")
    bridge.unplug(stuck)
    wait(lambda: not bridge.host.vsctl("list-ports", "br-b"), "the patch pair to go")
    bridge.host.vsctl("clear", "Bridge", "br-b", "protocols")
    bridge.plug(stuck)
    stuck.wait_served()
    bridge.host.add_bridge("br-later")
    bridge.add_guest(10, "later").wait_served()


@pytest.mark.parametrize("how", ["replaced", "pushed aside"])
def test_a_reused_ofport_yields_nothing_of_its_predecessor_before_the_agent_follows(bridge, how):
    earlier, _ = bridge.serve(10, 11)
    later, ofport = twin_of(bridge, earlier), sights.ofport(bridge.host, earlier.tap)
    with ThreadPoolExecutor() as pool:
        with bridge.agent.freeze():
            removal = ["del-port", earlier.tap] if how == "replaced" else []
            plug_at(bridge, later, ofport, *removal)
            asked = len(bridge.nova.requests)
            posting = pool.submit(later.get, "/password", method="POST", body=b"mine", timeout_s=5)
            getting = pool.submit(later.get, timeout_s=5)
            # The stale flows and the stale guest table do take it for its predecessor.
            wait(lambda: bridge.nova.requests[asked:], "the request to reach Nova")
        replies = [posting.result(), getting.result()]
    assert {reply.instance for reply in replies} <= {None, later.instance}
    assert all(request["method"] == "GET" for request in bridge.nova.requests)
    later.wait_served()
    if how == "pushed aside":
        earlier.wait_served()


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_nor_while_the_agent_is_down_or_starting(bridge, end):
    earlier, _ = bridge.serve(10, 11)
    later, ofport = twin_of(bridge, earlier), sights.ofport(bridge.host, earlier.tap)
    bridge.agent.stop(end)
    plug_at(bridge, later, ofport, "del-port", earlier.tap)
    with later.connect(timeout_s=3) as held:
        held.sendall(b"GET /held HTTP/1.0\r\n\r\n")
        bridge.agent.start()
        assert wait(lambda: later.probe(timeout_s=1).instance, "its first answer") == later.instance
        try:
            held.sendall(b"\r\n")
            answer = held.recv(4096)
        except OSError:
            answer = b""
    assert earlier.instance.encode() not in answer


@pytest.mark.parametrize("end", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
def test_an_unacknowledged_reply_ends_with_the_agent_and_a_waiting_request_does_not(bridge, end):
    dying, living = bridge.serve(10, 11)

    def sending():
        listing = bridge.host.run(["ss", "-N", sights.NAMESPACE, "-Htn", "state", "connected"])
        return [line for line in listing.splitlines() if line.split()[2] != "0"]

    with dying.connect() as stuck, living.connect(timeout_s=20) as waiting:
        deaf = f"priority=65000,dl_dst={dying.mac},actions=drop"
        bridge.host.run(f"ovs-ofctl add-flow br-a {deaf}; ovs-appctl revalidator/purge")
        stuck.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
        wait(sending, "the reply")
        bridge.agent.stop(end)
        wait(lambda: not sending(), "the reply to be discarded", 3)
        waiting.sendall(b"GET / HTTP/1.0\r\n\r\n")
        bridge.agent.start()
        assert waiting.recv(4096).split()[1] == b"200"


def test_the_instance_comes_from_a_file_else_from_vm_id_and_an_unknown_port_gets_nothing(bridge):
    host, agent = bridge.host, bridge.agent
    [guest] = bridge.serve(10, settings={"metadata.backend": "local"})
    unknown = host.add_guest(Port(["10.0.0.11/24"]))
    host.vsctl("add-port", "br-a", unknown.tap)
    assert unknown.get(timeout_s=0.5).status == 0

    keys = [
        f"external_ids:iface-id={unknown.port.name}",
        f'external_ids:attached-mac="{unknown.mac}"',
    ]
    host.vsctl("set", "Interface", unknown.tap, *keys)
    agent.wait_for_log("no external_ids:vm-id, and no instance file names its iface-id")
    wait(lambda: unknown.probe().status == 404, "a refusal")

    agent.write_instance({"id": unknown.instance})
    host.vsctl("set", "Interface", unknown.tap, f"external_ids:vm-id={unknown.instance.upper()}")
    unknown.wait_served()

    host.vsctl("set", "Interface", guest.tap, f"external_ids:vm-id={unknown.instance}")
    assert guest.get().instance == guest.instance

    clone = host.add_guest(Port(["10.0.0.12/24"], name=guest.port.name))
    host.plug(clone, bridge="br-a")
    agent.wait_for_log(f"its attached-mac is {clone.mac}, but")
    assert guest.get().instance == guest.instance
    host.unplug(guest)
    assert clone.get().status == 404


def test_the_operators_flows_the_guests_traffic_and_the_hosts_own_network_are_untouched(bridge):
    host = bridge.host

    def hosts_own():
        routes = host.run("ip route show table all; ip rule; ip -4 -brief address")
        return routes, host.run("ip -6 rule")

    host.run("ovs-ofctl add-flow br-a cookie=0x7,priority=5,udp,tp_dst=7,actions=drop")
    operators, before = host.flows("br-a"), hosts_own()
    with socket.create_server(("", 80)):
        guest, neighbour = bridge.serve(10, 11)
    with neighbour.inside():
        server = socket.create_server((neighbour.ip, 80))
    with server, guest.inside():
        socket.create_connection((neighbour.ip, 80), 10).close()
    assert [flow for flow in host.flows("br-a") if "cookie=0x6d657461" not in flow] == operators
    new = set(hosts_own()[0].splitlines()) - set(before[0].splitlines())
    assert all(" dev tap-vm" in line for line in new), new
    assert hosts_own()[1] == before[1]


def test_guests_are_served_again_after_the_database_was_lost(bridge):
    [guest] = bridge.serve(10)
    bridge.host.ovsdb.kill()
    bridge.host.ovsdb.start()
    guest.wait_served()
    bridge.add_guest(11).wait_served()


def test_as_a_learning_switch_br_meta_lets_nobody_choose_a_meta_ip(bridge):
    [guest] = bridge.serve(10)
    host, link = bridge.host, sights.ofport(bridge.host, "meta-to-br-a")
    with bridge.agent.freeze():
        host.run("ovs-ofctl del-flows br-meta; ovs-ofctl add-flow br-meta actions=NORMAL")
        host.run("ovs-ofctl del-flows br-a; ovs-ofctl add-flow br-a actions=NORMAL")
        listener = host.run("ovs-appctl dpif/show").partition("tap-meta 1/")[2].partition(":")[0]
        for name, port in [("br-meta", link), ("br-a", sights.ofport(host, guest.tap))]:
            frame = f"in_port={port},dl_src={guest.mac},dl_dst=ff:ff:ff:ff:ff:ff"
            trace = host.run(["ovs-appctl", "ofproto/trace", name, frame])
            outputs = trace.rpartition("Datapath actions: ")[2].split(",")
            assert listener and listener not in outputs
    guest.wait_served()
