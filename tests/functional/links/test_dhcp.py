"""A NIC with a static address is leased it. The client is busybox's, and dnsmasq is on the LAN."""

import contextlib
import os
import signal
import socket

import pytest

from ovn_metadata.dhcp import server
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.machine import wait
from tests.functional.links.test_macvtap_datapath import BROADCAST, VLAN, crossing, ports
from tests.functional.reports import explain, hop
from tests.functional.rigs.macvtap import MacvtapRig, start_agent
from tests.functional.rigs.tap import TapRig
from tests.unit.dhcp.test_server import request

only_taps = pytest.mark.parametrize("rig", [TapRig], indirect=True)
SCRIPT = '#!/bin/sh\n[ "$1" != bound ] || env\n'


@pytest.fixture(params=[TapRig, MacvtapRig])
def rig(request, agent):
    with contextlib.closing(request.param(request)) as made:
        (made.host.directory / "bound").write_text(SCRIPT)
        (made.host.directory / "bound").chmod(0o755)
        yield made


def describe(rig, guest, **keys):
    file = {"id": guest.instance, "name": guest.name, "nics": [{"mac": guest.mac, **keys}]}
    rig.agent.write_instance(file)


def lease(rig, guest, tries=20):
    """Return what the client is given, by its names."""
    client = f"busybox udhcpc -i eth0 -fnq -t {tries} -T 1 -O search -O mtu -O staticroutes"
    said = guest.run(f"{client} -s {rig.host.directory}/bound || true")
    return dict(line.split("=", 1) for line in said.splitlines() if "=" in line)


def start_dnsmasq(rig, need):
    need("dnsmasq")
    station = rig.lans["a"].station
    options = "--no-ping --port=0 --leasefile-ro --dhcp-range=10.0.0.200,10.0.0.250 --pid-file"
    station.run(f"dnsmasq --conf-file=/dev/null --log-facility=/dev/null {options}")


def dhcp_on_the_wire(rig, guest):
    mac = bytes.fromhex(guest.mac.replace(":", ""))
    return [f for f in rig.lans["a"].frames() if f[6:12] == mac and f[34:38] == b"\0\x44\0\x43"]


def servers(rig):
    return [process for process in rig.agent.processes() if process.name == "ovn-meta-dhcp"]


@contextlib.contextmanager
def client_socket(guest, address):
    with guest.inside(), socket.socket(type=socket.SOCK_DGRAM) as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        client.bind((address, 68))
        client.settimeout(30)
        yield client


def test_a_static_nic_is_leased_its_settings_and_any_other_gets_the_lans(rig, need):
    static, dynamic = rig.serve(10, 11)
    start_dnsmasq(rig, need)
    keys = {"gateway": "10.0.0.1", "dns": "192.0.2.53", "search": "example.org", "mtu": 1400}
    routes = [{"to": "172.16.0.0/12", "via": "10.0.0.2"}]
    describe(rig, dynamic)
    describe(rig, static, addresses="10.0.0.20/24", routes=routes, **keys)
    static.run("ip -4 address flush dev eth0")
    wait(lambda: lease(rig, static).get("ip") == "10.0.0.20", "the edited lease")
    expected = {"mask": "24", "router": "10.0.0.1", "dns": "192.0.2.53", "search": "example.org"}
    expected["staticroutes"] = (
        f"{METADATA_IPV4}/32 0.0.0.0 0.0.0.0/0 10.0.0.1 172.16.0.0/12 10.0.0.2"
    )
    assert lease(rig, static).items() >= (expected | {"mtu": "1400"}).items()
    wait(lambda: lease(rig, dynamic).get("serverid") == "10.0.0.1", "the LAN's lease")
    assert dhcp_on_the_wire(rig, dynamic) and not dhcp_on_the_wire(rig, static)
    detail = hop(explain(rig.agent, static.name), "DHCP lease")["detail"]
    assert detail.startswith("10.0.0.20/24") and detail.endswith("s ago")

    [process] = servers(rig)
    assert (set(process.uids), process.capabilities) == ({65534}, 0)
    assert (process.status["NoNewPrivs"], process.status["Seccomp"]) == ("1", "2")


def test_renewals_are_answered_by_link_and_what_is_no_untagged_request_passes(rig):
    guest, other = rig.serve(10, 11)
    own, others = (socket.inet_aton(each.ip) for each in (guest, other))
    with client_socket(guest, guest.ip) as client:  # such a socket gets no broadcast
        for destination in (METADATA_IPV4, "255.255.255.255", "10.0.0.1"):
            client.sendto(request(server.REQUEST, own), (destination, 67))
            reply, source = client.recvfrom(2000)
            assert (source, reply[16:20], reply[242:243]) == ((METADATA_IPV4, 67), own, server.ACK)
    guest.port.cidrs = other.port.cidrs
    guest.configure()
    with client_socket(guest, "") as client:
        client.sendto(request(server.REQUEST, others), (METADATA_IPV4, 67))
        assert client.recv(2000)[242:243] == server.NAK

    def udp(source, destination):  # with a valid header checksum, for the bridge's sake
        header = "0800 4500 0024 0000 0000 4011 707d 0a00004d ffffffff"
        return bytes.fromhex(f"{header} {source:04x} {destination:04x} 0010 0000")

    station = rig.lans["a"].station
    packets = [udp(68, 67), udp(67, 68), udp(67, 67)]
    assert crossing(guest, station, BROADCAST, packets, [b"", VLAN]) == {1, 2, 3, 4, 5}


@only_taps
def test_a_flood_is_cut_to_the_rate_and_costs_a_neighbour_nothing(rig):
    flooder, other = rig.serve(10, 11)
    assert lease(rig, flooder)
    answered = 0
    with client_socket(flooder, "") as client, contextlib.suppress(BlockingIOError):
        for _ in range(500):
            client.sendto(request(server.DISCOVER), (METADATA_IPV4, 67))
        assert lease(rig, other)["ip"] == other.ip
        client.setblocking(False)
        while client.recv(2000):
            answered += 1
    assert 0 < answered < 100


@only_taps
def test_a_server_that_dies_or_hangs_is_replaced_and_it_ends_with_the_agent(rig):
    guests = rig.serve(10, 11)
    for number in (signal.SIGKILL, signal.SIGSTOP):
        [old] = wait(lambda: servers(rig), "a server")
        os.kill(old.pid, number)
        wait(lambda old=old: old.pid not in [each.pid for each in servers(rig)], "it to go", 60)
        assert [lease(rig, guest)["ip"] for guest in guests] == [guest.ip for guest in guests]
    rig.agent.stop()
    wait(lambda: not servers(rig), "the server to end")


def test_no_other_server_hears_a_static_nic_with_no_agent_or_a_broken_file(rig):
    [served] = rig.serve(10)
    late = rig.new_guest(11)
    family = "bridge" if rig.datapath == "tap" else "netdev"
    leased = f"nft list set {family} ovn-metadata-{rig.datapath} leased"
    wait(lambda: late.mac in rig.host.run(leased), "the fence to know the NIC")
    wait(lambda: "goto guest" in rig.host.run("nft list ruleset"), "the fence to be on a link")
    rig.agent.stop()
    rig.plug_unaided(late)
    assert not lease(rig, late, 1) and not lease(rig, served, 1)

    file = rig.agent.instance_dir / f"{served.instance}.json"
    file.write_text((sound := file.read_text()) + "}")
    start_agent(rig.agent, {"metadata.datapaths": rig.datapath})
    assert lease(rig, late)["ip"] == late.ip
    wait(lambda: ports(rig.agent).get(served.tap, {}).get("keys"), "the link to be wired")
    assert not lease(rig, served, 1)
    file.write_text(sound)
    assert lease(rig, served)["ip"] == served.ip
    assert not dhcp_on_the_wire(rig, late) and not dhcp_on_the_wire(rig, served)


@only_taps
def test_with_answer_dhcp_off_no_dhcp_is_touched(rig):
    guest = rig.add_guest(10)
    start_agent(rig.agent, {"metadata.datapaths": "tap", "metadata.answer_dhcp": "false"})
    guest.wait_served()
    assert not lease(rig, guest, 1)
    assert dhcp_on_the_wire(rig, guest) and not servers(rig)


def test_after_a_reboot_the_fence_knows_its_guests_before_libvirt_answers(rig):
    """libvirtd accepts no client until it has started its last domain."""
    guest = rig.new_guest(10)
    start_agent(rig.agent, {"metadata.datapaths": rig.datapath})
    saved = rig.agent.state.private / f"{rig.datapath}-fence"
    wait(lambda: guest.mac in saved.read_text(), "the fence to be saved")
    rig.agent.stop()
    rig.host.run("nft flush ruleset")
    silent = f"qemu+unix:///system?socket={rig.host.directory}/no-libvirtd"
    start_agent(rig.agent, {"metadata.datapaths": rig.datapath, "libvirt.uri": silent})
    rig.plug_unaided(guest)
    assert not lease(rig, guest, 2)
    assert not dhcp_on_the_wire(rig, guest)
