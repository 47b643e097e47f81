"""What the tap datapath must do beyond the suite that all datapaths share."""

import pytest

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import wait
from tests.functional.links.test_macvtap_datapath import (
    BROADCAST,
    WRAPPINGS,
    assert_a_copy_is_no_use,
    clean_up,
    crossing,
    packets_about,
    ports,
)
from tests.functional.reports import assert_broken
from tests.functional.rigs.tap import TapRig
from tests.sandbox.nova import Answer


@pytest.fixture
def rig(request, agent):
    made = TapRig(request)
    yield made
    made.close()


def test_identity_is_the_tap_and_no_request_meets_the_bridge_or_the_firewall(rig):
    thief, victim = rig.serve(10, 11)
    station = rig.lans["a"].station
    forbidden = packets_about(METADATA_IPV4, METADATA_IPV6)
    assert crossing(thief, station, BROADCAST, forbidden) == set()
    # The bridge's own checks drop some wrappings of these.
    harmless = packets_about("169.254.169.253", "fe80::1fe:a9fe")[2:4]
    assert len(crossing(thief, station, BROADCAST, harmless)) == len(harmless) * len(WRAPPINGS)

    thief.run(f"ip route replace {METADATA_IPV4} via 10.0.0.1")
    rig.nova.answers["/big"] = Answer(body=b"0123456789abcdef" * 65536)
    assert thief.get("/big").body == rig.nova.answers["/big"].body
    chain = "chain closed { type filter hook prerouting priority 0; iif != lo drop; }"
    for family in ("bridge", "inet"):
        rig.host.run(["nft", f"table {family} closed {{ {chain}; }}"])
    assert_a_copy_is_no_use(thief, victim)


def test_a_routed_tap_is_found_by_name_and_two_taps_for_one_nic_are_refused(rig):
    [first] = rig.serve(10)
    routed = rig.new_guest(11)
    file = routed.instance_file()
    file["nics"][0]["tap"] = routed.tap
    rig.agent.write_instance(file)
    routed.attach(rig.host)
    rig.host.run(f"ip link set {routed.tap} address 02:00:00:00:00:01")
    routed.wait_served()

    rig.host.run(f"ip tuntap add twin mode tap; ip link set twin address fe{first.mac[2:]}")
    first.wait_status(404)
    assert "same MAC" in ports(rig.agent)["twin"]["error"]
    rig.host.run("ip link del twin")
    first.wait_served()

    routed.detach()
    wait(lambda: routed.tap not in ports(rig.agent), "the tap to be missed")
    assert_broken(rig.agent, routed.name, "binding", "not plugged in")


def test_libvirt_can_set_a_bandwidth_limit_on_a_served_tap(rig):
    """These are its commands, less the policer and sfq, which not every kernel has."""
    [guest] = rig.serve(10)
    rig.wait_quiet(guest)
    with rig.agent.freeze():
        rig.host.run(f"""L={guest.tap}; tc qdisc del dev $L ingress
            tc qdisc add dev $L root handle 1: htb default 1
            tc class add dev $L parent 1: classid 1:1 htb rate 100mbit
            tc qdisc add dev $L ingress
            tc filter add dev $L parent ffff: protocol all u32 match u32 0 0 flowid :1""")
    rig.fence(guest.tap)
    guest.wait_served()
    clean_up(rig, guest)
    left = rig.host.run(f"tc class show dev {guest.tap}; tc filter show dev {guest.tap} ingress")
    assert "100Mbit" in left and "u32" in left and "bpf" not in left


def test_guests_are_served_and_revoked_while_the_state_directory_is_read_only(rig):
    stays, leaves = rig.serve(10, 11)
    state = rig.agent.state.private
    rig.host.run(f"mount --bind {state} {state}; mount -o remount,bind,ro {state}")
    late = rig.add_guest(12)
    late.wait_served()
    (rig.agent.instance_dir / f"{leaves.instance}.json").unlink()
    wait(lambda: leaves.instance not in str(rig.agent.listed()), "the revocation")
    assert stays.get().instance == stays.instance
    rig.host.run(f"umount {state}")
    saved = state / "tap-macs.json"
    wait(lambda: late.mac[2:] in saved.read_text(), "the MAC to be saved after all")
