"""No stranger answers a guest on a tap or a macvtap, whether or not its link has our filters."""

import contextlib
import socket

import pytest

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import wait
from tests.functional.links.test_macvtap_datapath import (
    BROADCAST,
    VLAN,
    crossing,
    packets_about,
    ports,
)
from tests.functional.rigs.macvtap import MacvtapRig, start_agent
from tests.functional.rigs.tap import TapRig

# The first, third and fifth go to a metadata address.
REQUESTS = packets_about(METADATA_IPV4, METADATA_IPV6)[:5:2]
HARMLESS = packets_about("169.254.169.253", "fe80::1fe:a9fe")[2:3]


@pytest.fixture(params=[TapRig, MacvtapRig])
def rig(request, agent):
    with contextlib.closing(request.param(request)) as made:
        yield made


def tables(rig):
    return rig.host.run("nft list tables")


def assert_fenced(guest, receiver):
    destinations = [bytes.fromhex(receiver.mac.replace(":", "")), BROADCAST]
    # A macvtap's broadcast goes straight to its neighbours, but no connection can follow.
    for destination in destinations[: 1 if receiver.tap.startswith("macvtap") else 2]:
        assert crossing(guest, receiver, destination, REQUESTS, [b"", VLAN]) == set()
        assert crossing(guest, receiver, destination, HARMLESS, [b"", VLAN]) == {0, 1}


def test_the_fence_outlives_the_agent_qdiscs_and_a_firewall_reload_but_not_cleanup(rig):
    [served] = rig.serve(10)
    late, station = rig.new_guest(11), rig.lans["a"].station
    wait(lambda: late.mac in rig.host.run("nft list ruleset"), "the fence to know the NIC")
    rig.host.run("nft flush ruleset")
    wait(lambda: served.mac in rig.host.run("nft list ruleset"), "the fence to be put back")
    rig.wait_quiet(served)
    rig.agent.stop()

    rig.plug_unaided(late)
    rig.host.run(f"L={served.tap}; tc qdisc del dev $L ingress || tc qdisc del dev $L clsact")
    for guest, other in [(late, served), (served, late)]:
        assert_fenced(guest, station)
        assert_fenced(guest, other)

    assert not rig.agent.tool("cleanup").returncode
    assert tables(rig) == ""


def test_the_fence_goes_with_its_datapath_though_no_guest_was_ever_served(rig):
    start_agent(rig.agent, {"metadata.datapaths": rig.datapath})
    assert f"ovn-metadata-{rig.datapath}" in tables(rig)
    rig.agent.stop()
    other = "tap" if rig.datapath == "macvtap" else "macvtap"
    start_agent(rig.agent, {"metadata.datapaths": other})
    wait(lambda: f"ovn-metadata-{rig.datapath}" not in tables(rig), "the fence to go")


@pytest.mark.parametrize("rig", [TapRig], indirect=True)
def test_a_guest_of_libvirt_waits_for_its_file_and_a_vpn_and_the_host_are_spared(rig):
    routed, vpn = rig.new_guest(10), rig.new_guest(11)
    routed.port.mac = "52:54:00:00:00:10"  # as libvirt chooses them
    routed.run(f"ip link set eth0 address {routed.mac}")
    for each in (routed, vpn):
        (rig.agent.instance_dir / f"{each.instance}.json").unlink()
    start_agent(rig.agent, {"metadata.datapaths": "tap"})
    rig.host.run(f"ip address add {METADATA_IPV4}/32 dev lo")  # as another service might
    with socket.create_server((METADATA_IPV4, 80)), rig.agent.freeze():
        routed.tap = "vnet7"
        for each in (routed, vpn):
            each.attach(rig.host)
            rig.host.run(f"ip route add {each.port.cidrs[0].split('/')[0]} dev {each.tap}")
        socket.create_connection((METADATA_IPV4, 80), 30).close()
        with vpn.inside():
            socket.create_connection((METADATA_IPV4, 80), 30).close()
        with routed.inside(), pytest.raises(TimeoutError):
            socket.create_connection((METADATA_IPV4, 80), 0.3)

    wait(lambda: ports(rig.agent).get("vnet7", {}).get("keys"), "the tap to be wired")
    assert routed.get(method="POST").status == 503
    rig.agent.write_instance(routed.instance_file())
    routed.wait_served()
    assert list(ports(rig.agent)) == ["vnet7"]


@pytest.mark.parametrize("rig", [TapRig], indirect=True)
def test_a_guest_waits_for_its_file_whatever_its_mac_begins_with(rig):
    guest = rig.new_guest(10)
    (rig.agent.instance_dir / f"{guest.instance}.json").unlink()
    start_agent(rig.agent, {"metadata.datapaths": "tap"})
    guest.tap = "vnet0"
    assert not guest.mac.startswith("52")
    rig.plug(guest)
    guest.run("busybox ping -c1 10.0.0.1")
    wait(lambda: guest.get(method="POST", timeout_s=1).status == 503, "to be told to wait")
    rig.agent.write_instance(guest.instance_file())
    guest.wait_served()


@pytest.mark.parametrize("rig", [MacvtapRig], indirect=True)
def test_a_host_that_is_a_qemu_guest_keeps_its_own_metadata_service(rig):
    [guest] = rig.serve(10)
    lan, lower = rig.lans.pop("a"), rig.lowers[guest]
    wait(lambda: lower in rig.host.run("nft list ruleset"), "the fence on the lower link")
    rig.host.run(f"""ip link set {lower} address 52:54:00:ff:ff:01
                     ip address add 10.0.0.2/24 dev {lower}
                     ip route add {METADATA_IPV4} dev {lower}""")
    lan.station.run(f"ip address add {METADATA_IPV4}/32 dev eth0")
    with contextlib.closing(lan), lan.station.inside():
        outer_cloud = socket.create_server((METADATA_IPV4, 80))
    with outer_cloud:
        wait(lambda: "52:54:00:ff:ff:01" in rig.host.run("nft list ruleset"), "it to be spared")
        socket.create_connection((METADATA_IPV4, 80), 30).close()
        rig.agent.stop()
        (rig.agent.instance_dir / f"{guest.instance}.json").unlink()
        start_agent(rig.agent)
        socket.create_connection((METADATA_IPV4, 80), 30).close()
