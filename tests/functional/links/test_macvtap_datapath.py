"""What the macvtap datapath must do beyond the suite that all datapaths share."""

import contextlib
import ipaddress
import json
import os
import signal
import socket
import struct
import subprocess

import pytest

from ovn_metadata.config.options import MACVTAP_MODES
from ovn_metadata.datapath.redirect import bpf, link_types
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import control
from tests.functional.rigs.macvtap import MacvtapRig, start_agent
from tests.sandbox.nova import Answer

in_every_mode = pytest.mark.parametrize("rig", MACVTAP_MODES, indirect=True)

NAMESPACE = link_types.MACVTAP.namespace
BROADCAST = b"\xff" * 6
VLAN, PRIORITY, OUTER = (bytes.fromhex(tag) for tag in ("81000064", "81000000", "88a800c8"))
SNAP = bytes.fromhex("0080aaaa03000000")
WRAPPINGS = [
    b"",
    VLAN,
    PRIORITY,
    OUTER + VLAN,
    bytes.fromhex("91000001"),
    SNAP,
    VLAN + SNAP,
    PRIORITY * bpf.MAX_TAGS,
]


@pytest.fixture
def rig(request, agent):
    made = MacvtapRig(request, getattr(request, "param", "bridge"))
    yield made
    made.close()


def ports(agent):
    return {
        port["name"]: port
        for attachment in agent.status()["attachments"]
        for port in attachment["ports"]
    }


def clean_up(rig, *guests):
    for guest in guests:
        rig.wait_quiet(guest)
    rig.agent.stop()
    assert not rig.agent.tool("cleanup").returncode
    assert not rig.host.namespaces()


def faults(agent, guest):
    attachment = f"if{ports(agent)[guest.tap]['attachment']}"
    findings = control.ask(
        agent.state.agent_control, "inspect", datapath="macvtap", attachment=attachment
    )
    assert findings
    return [hop for hop, ok, _ in findings if not ok]


def packets_about(ipv4, ipv6):
    """Return an EtherType and packet for each way of being to, from or about these addresses."""
    v4, v6 = (ipaddress.ip_address(ip).packed for ip in (ipv4, ipv6))
    other4, other6 = (ipaddress.ip_address(ip).packed for ip in ("10.0.0.77", "fe80::77"))

    def ip6(source, destination, protocol, body=bytes(24)):
        return struct.pack("!HIHBB", 0x86DD, 6 << 28, len(body), protocol, 255) + (
            source + destination + body
        )

    return [
        *(
            struct.pack("!HBxH4xBB2x", 0x0800, 0x45, 40, 64, 17) + addresses + bytes(20)
            for addresses in (other4 + v4, v4 + other4)
        ),
        *(
            struct.pack("!HHHBBH6x4s6x4s", 0x0806, 1, 0x0800, 6, 4, 2, *addresses)
            for addresses in ((other4, v4), (v4, other4))
        ),
        ip6(other6, v6, 17),
        ip6(v6, other6, 17),
        *(ip6(other6, other6, 58, bytes([kind]) + bytes(7) + v6) for kind in (135, 136)),
    ]


def crossing(sender, receiver, destination, packets, wrappings=WRAPPINGS):
    """Send each packet in each wrapping, and return the numbers of the frames that arrive."""
    with contextlib.ExitStack() as stack:
        ends = []
        for machine in (sender, receiver):
            with machine.inside():
                ends.append(stack.enter_context(socket.socket(socket.AF_PACKET, socket.SOCK_RAW)))
                ends[-1].bind(("eth0", 3))
        header = destination + bytes.fromhex(sender.mac.replace(":", ""))
        frames = [header + wrapping + packet for wrapping in wrappings for packet in packets]
        for number, frame in enumerate(frames):
            ends[0].send(frame + b"frame%03d" % number)
        ends[0].send(header + b"\x88\xb5" + bytes(50) + b"the last")
        ends[1].settimeout(30)
        arrived = iter(lambda: ends[1].recv(2000)[-8:], b"the last")
        return {int(tail[5:]) for tail in arrived if tail.startswith(b"frame")}


@in_every_mode
def test_no_metadata_frame_crosses_the_wire_and_all_others_do(rig):
    [guest] = rig.serve(10)
    station = rig.lans["a"].station
    forbidden = packets_about(METADATA_IPV4, METADATA_IPV6)
    # The second shares the metadata address's solicited-node group.
    harmless = packets_about("169.254.169.253", "fe80::1fe:a9fe")
    for sender, receiver in [(guest, station), (station, guest)]:
        for destination in (bytes.fromhex(receiver.mac.replace(":", "")), BROADCAST):
            assert crossing(sender, receiver, destination, forbidden) == set()
            assert len(crossing(sender, receiver, destination, harmless)) == (
                len(harmless) * len(WRAPPINGS)
            )
            too_deep = [PRIORITY * (bpf.MAX_TAGS + 1) + forbidden[1]]
            assert crossing(sender, receiver, destination, too_deep) == set()

    # Nobody out there can ask, even by the guest's MAC.
    asked = len(rig.nova.requests)
    station.run(f"""ip neighbour replace {METADATA_IPV4} lladdr {guest.mac} dev eth0
                    ip neighbour replace {METADATA_IPV6} lladdr {guest.mac} dev eth0""")
    assert [station.get(v6=v6, timeout_s=0.2).status for v6 in (False, True)] == [0, 0]
    assert len(rig.nova.requests) == asked


@in_every_mode
def test_a_copy_of_anothers_ip_and_mac_never_yields_that_guests_data(rig):
    thief, victim = rig.serve(10, 11)
    assert_a_copy_is_no_use(thief, victim)


def assert_a_copy_is_no_use(thief, victim):
    thief.port.cidrs = victim.port.cidrs
    thief.configure()
    assert thief.get(source_port=4000).instance == thief.instance
    assert victim.get(source_port=4000).instance == victim.instance
    thief.run(f"ip link set eth0 down; ip link set eth0 address {victim.mac} promisc on")
    thief.configure()
    for v6 in (False, True):
        assert thief.get(v6=v6, timeout_s=0.3).instance in (None, thief.instance)
        assert victim.wait_served(v6=v6)


def test_any_source_and_next_hop_work_and_large_bodies_pass(rig):
    guest, other = rig.serve(10, 11)
    identity = ports(rig.agent)[other.tap]["keys"][0][1]
    for source in ("169.254.7.7", identity):
        guest.run(f"ip address add {source}/32 dev eth0")
        seen = guest.get(source=source).seen
        assert (seen["instance"], seen["address"]) == (guest.instance, source)
    assert guest.get(v6=True, source="fd00::10").instance == guest.instance
    guest.run(f"ip route replace {METADATA_IPV4} via 10.0.0.1")
    rig.nova.answers["/big"] = Answer(body=b"0123456789abcdef" * 65536)
    assert guest.get("/big").body == rig.nova.answers["/big"].body
    assert len(guest.get(method="POST", body=b"x" * 30000).seen["body"]) == 30000
    guest.run(f"busybox ping -c1 {METADATA_IPV4}; busybox ping -c1 {METADATA_IPV6}%eth0")


def test_the_hosts_own_metadata_traffic_and_other_links_are_untouched(rig):
    """As on a hypervisor that is itself a guest of some cloud."""
    [guest] = rig.serve(10)
    lan, lower = rig.lans.pop("a"), rig.lowers[guest]
    rig.host.run(f"""ip address add 10.0.0.2/24 dev {lower}
                     ip route add {METADATA_IPV4} dev {lower}
                     ip link add link {lower} name stranger up type macvtap""")
    lan.station.run(f"ip address add {METADATA_IPV4}/32 dev eth0")
    with lan.station.inside():
        outer_cloud = socket.create_server((METADATA_IPV4, 80))
    with outer_cloud, socket.create_connection((METADATA_IPV4, 80), 30):
        assert guest.get().instance == guest.instance
    assert lan.metadata_frames()  # so the capture that every test relies on does see them
    assert "clsact" not in rig.host.run(f"tc qdisc show dev {lower}; tc qdisc show dev stranger")
    assert list(ports(rig.agent)) == [guest.tap]
    lan.close()


def test_a_link_that_takes_another_instances_mac_is_refused_even_after_a_restart(rig):
    """libvirt changes the link's MAC when a trusted guest changes its own."""
    thief, victim = rig.serve(10)[0], rig.add_guest(11, network="b")
    victim.wait_served()
    rig.host.run(f"ip link set {thief.tap} address {victim.mac}")
    thief.run(f"ip link set eth0 address {victim.mac}")
    wait(lambda: thief.probe().status == 404, "the refusal")
    assert victim.get().instance == victim.instance
    rig.agent.stop()
    rig.unplug(victim)
    start_agent(rig.agent)
    assert thief.get().status == 404
    assert "MAC has changed" in ports(rig.agent)[thief.tap]["error"]


def test_a_link_follows_its_instance_file_and_is_left_as_it_was_found(rig):
    guest, other = rig.serve(10, 11)
    rig.host.run(f"tc filter add dev {guest.tap} ingress pref 300 u32 match u32 1 1 classid 1:1")
    rig.agent.write_instance(guest.instance_file() | {"project": "renamed"})
    wait(lambda: guest.get().seen.get("project") == "renamed", "the change")
    for each in (guest, other):
        (rig.agent.instance_dir / f"{each.instance}.json").unlink()
        each.wait_status(404)  # and not from the network
    clean_up(rig, guest, other)
    assert not rig.agent.haproxies()
    assert not [name for name in rig.host.links() if name.startswith("ovmtap")]
    assert "clsact" not in rig.host.run(f"tc qdisc show dev {other.tap}")
    filters = json.loads(rig.host.run(f"tc -json filter show dev {guest.tap} ingress"))
    assert {each["kind"] for each in filters} == {"u32"}


def test_drift_is_repaired_and_inspect_names_it(rig):
    guest, other = rig.serve(10, 11)
    index = ports(rig.agent)[guest.tap]["attachment"]
    inside = f"ip netns exec {NAMESPACE}"

    def harm(script):
        before = rig.agent.status()["repairs"]
        rig.host.run(script)
        wait(lambda: rig.agent.status()["repairs"] != before, f"the repair after {script}")

    for damage in [
        f"tc filter del dev {guest.tap} ingress",
        f"tc qdisc del dev ovmtap{index} clsact",
        f"ip link set ovmtap{index} down",
        f"ip link del ovmtap{index}",
        f"{inside} nft flush ruleset",
        f"{inside} ip -6 route flush table 100; {inside} ip rule del table 100",
        f"{inside} ip neighbour flush dev nic{index} nud permanent",
        f"ip netns del {NAMESPACE}",
    ]:
        harm(damage)
        for each in (guest, other):
            each.wait_served()
            each.wait_served(v6=True)
    assert faults(rig.agent, guest) == []
    rig.host.run(f"ip link set {rig.lowers[guest]} down")
    wait(lambda: ports(rig.agent)[guest.tap]["state"] != "served", "the carrier to be missed")
    assert faults(rig.agent, guest) == ["macvtap link"]


def test_a_restart_repairs_nothing_and_catches_up_with_what_it_missed(rig):
    stays, leaves = rig.serve(10, 11)
    gone = f"ovmtap{ports(rig.agent)[leaves.tap]['attachment']}"
    rig.agent.stop()
    rig.unplug(leaves)
    links = {name: link["ifindex"] for name, link in rig.host.links().items() if name != gone}
    start_agent(rig.agent)
    wait(lambda: gone not in rig.host.links(), "the leftovers to go")
    os.kill(rig.agent.pid, signal.SIGHUP)
    stays.wait_served()
    assert {name: link["ifindex"] for name, link in rig.host.links().items()} == links
    rules = f"ip netns exec {NAMESPACE} nft list ruleset"
    wait(lambda: gone.replace("ovmtap", "nic") not in rig.host.run(rules), "its rules to go")
    assert "repaired" not in rig.agent.log()


def test_an_agent_that_no_longer_has_the_datapath_takes_it_back(rig, cloud):
    [guest] = rig.serve(10)
    rig.agent.stop()
    rig.agent.start({"metadata.datapaths": "macvtap,namespace"})
    cloud.add_guest(cloud.add_network("10.0.0.0/24"), 10).wait_served()
    assert guest.get().instance == guest.instance
    rig.agent.stop()
    rig.agent.start({"metadata.datapaths": "namespace"})
    wait(lambda: NAMESPACE not in rig.host.namespaces(), "the namespace to go")
    assert "clsact" not in rig.host.run("tc qdisc show")


def up(rig, guest, *options):
    return rig.agent.tool("macvtap", "up", guest.name, *options)


def test_up_returns_only_once_the_guest_is_served(rig):
    start_agent(rig.agent, {"metadata.backend": "local"})
    guest = rig.new_guest()
    with rig.agent.freeze():
        argv = rig.agent.tool_argv("macvtap", "up", guest.name)
        with subprocess.Popen(argv) as interrupted:
            wait(lambda: "clsact" in rig.host.run("tc qdisc show"), "the NIC")
            interrupted.terminate()
        assert interrupted.returncode == 143
        assert "vtap0" not in rig.host.links()
    done = up(rig, guest)
    assert (done.returncode, done.stderr) == (0, "")
    assert ports(rig.agent)["vtap0"]["state"] == "served"
    guest.attach("vtap0")
    assert guest.get().instance == guest.instance

    # A NIC of ours stays off the wire even when its file has gone.
    (rig.agent.instance_dir / f"{guest.instance}.json").unlink()
    wait(lambda: ports(rig.agent)["vtap0"]["state"] == "refused", "the refusal")
    assert guest.get().status == 404


def test_up_says_why_a_guest_is_not_served(rig):
    guest = rig.new_guest()
    assert "no agent is running" in up(rig, guest).stderr
    guest.attach("vtap0")
    assert guest.probe().status == 0  # and the rig sees no leak
    guest.detach()

    start_agent(rig.agent)
    elsewhere = rig.host.directory / "elsewhere"  # where the agent does not look
    rig.agent.instance_dir.rename(elsewhere)
    wait(lambda: ports(rig.agent).get("vtap0", {}).get("state") == "refused", "the refusal")
    rig.agent.configure({"metadata.instance_dir": elsewhere})
    done = up(rig, guest, "--timeout", "2")
    assert done.returncode == 1
    assert "vtap0 is refused: no valid instance file" in done.stderr
    assert "vtap0" not in rig.host.links()


def test_libvirt_can_give_a_served_link_its_first_bandwidth_limit(rig):
    guest = rig.new_guest()
    start_agent(rig.agent)
    rig.plug(guest, name="macvtap0")
    station, forbidden = rig.lans["a"].station, packets_about(METADATA_IPV4, METADATA_IPV6)
    guest.wait_served()
    assert crossing(guest, station, BROADCAST, forbidden) == set()
    assert crossing(station, guest, BROADCAST, forbidden) == set()
    rig.wait_quiet(guest)
    with rig.agent.freeze():
        rig.host.run("""L=macvtap0; tc qdisc del dev $L root || :; tc qdisc del dev $L ingress || :
            tc qdisc add dev $L root handle 1: htb default 1; tc qdisc add dev $L ingress""")
    rig.fence(guest.tap)
    guest.wait_served(v6=True)


def test_it_shares_the_qdiscs_of_a_bandwidth_limit(rig):
    """These are libvirt's commands, less the policer and sfq, which not every kernel has."""
    inbound = "tc qdisc add dev $L ingress; tc filter add dev $L parent ffff: u32 match u32 0 0"
    outbound = """tc qdisc add dev $L root handle 1: htb default 1
                  tc class add dev $L parent 1: classid 1:1 htb rate 100mbit"""
    guest = rig.add_guest()
    rig.host.run(f"L={guest.tap}; tc qdisc del dev $L clsact; {inbound}")
    start_agent(rig.agent)
    rig.fence(guest.tap)
    guest.wait_served()
    rig.wait_quiet(guest)
    with rig.agent.freeze():
        rig.host.run(f"""L={guest.tap}; tc qdisc del dev $L root; tc qdisc del dev $L ingress
                         {outbound}; {inbound}""")
    rig.fence(guest.tap)
    guest.wait_served(v6=True)
    station = rig.lans["a"].station
    forbidden = packets_about(METADATA_IPV4, METADATA_IPV6)
    assert crossing(guest, station, BROADCAST, forbidden) == set()
    assert crossing(station, guest, BROADCAST, forbidden) == set()

    clean_up(rig, guest)
    left = rig.host.run(f"""L={guest.tap}; tc class show dev $L; tc filter show dev $L
                            tc filter show dev $L parent ffff:""")
    assert "100Mbit" in left and "u32" in left and "bpf" not in left
