"""What holds on br-meta, whether its guests come from OVN or from a plain bridge."""

import contextlib
import os
import time

import pytest

from ovn_metadata.datapath.br_meta.pool import QUARANTINE_S
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.system import programs
from tests.functional.br_meta import sights
from tests.functional.br_meta.sights import NAMESPACE
from tests.functional.traffic import SteadyRequests
from tests.sandbox.nova import Answer


def test_a_restart_keeps_every_meta_ip_and_touches_no_flow(either):
    guests = either.serve(10, 11)
    either.settle()
    before, settled_at = sights.meta_ips(either.host), time.monotonic()
    assert sorted(before.values()) == ["100.100.0.2", "100.100.0.3"]
    either.agent.restart()
    for guest in guests:
        guest.wait_served()
    either.settle()
    elapsed_s = time.monotonic() - settled_at
    assert sights.youngest_flow_s(either.host, "br-meta") >= elapsed_s
    assert sights.meta_ips(either.host) == before
    assert sights.faults(either, guests[0]) == {}


def test_a_port_that_comes_and_goes_disturbs_no_other_and_its_meta_ip_rests(either):
    [steady] = either.serve(10)
    either.nova.answers["/large"] = Answer(body=bytes(range(256)) * 4096)
    used = set()
    with SteadyRequests(steady):
        for network in "aba":
            passing = either.add_guest(11, network)
            passing.wait_served()
            used.add(sights.meta_ips(either.host)[passing.port.name])
            either.remove(passing)
            wait(lambda: len(sights.meta_ips(either.host)) == 1, "its lease to end")
        assert steady.get("/large").body == either.nova.answers["/large"].body
    assert len(used) == 3
    assert len(either.agent.haproxies()) == 1


def test_a_teardown_that_hangs_holds_up_no_set_up_and_admits_no_connection(either):
    ofctl, gate = either.host.directory / "ovs-ofctl", either.host.directory / "gate"
    ofctl.write_text(f"""#!/bin/sh
        case "$*" in *add-flows*) script=$(cat);; *) exec {programs.find("ovs-ofctl")} "$@";; esac
        echo "$script" | {programs.find("ovs-ofctl")} "$@" || exit
        case "$script" in "delete table=0,"*) touch {gate}.reached;; *) exit;; esac
        while [ -e {gate} ]; do sleep 0.1; done""")
    ofctl.chmod(0o755)
    path = f"PATH={ofctl.parent}:{os.environ['PATH']}"
    either.agent.command = ["env", path, *either.agent.command]
    [leaving] = either.serve(10)
    gate.touch()
    either.host.unplug(leaving)
    wait(gate.with_suffix(".reached").exists, "the teardown to stop admitting")
    # One that was made now would outlive its flows, and its client would wait for ever.
    flows = either.host.flows("br-meta")
    assert not [flow for flow in flows if "goto_table:10" in flow]
    assert [flow for flow in flows if "table=30" in flow], "the reset needs its flow"
    either.add_guest(11, "b").wait_served(within_s=programs.TIMEOUT_S - 5)
    assert leaving.port.name in sights.meta_ips(either.host)
    gate.unlink()
    wait(lambda: leaving.port.name not in sights.meta_ips(either.host), "the teardown to end")
    assert "flows of ours instead of" not in either.agent.log()


def test_whatever_is_damaged_is_repaired(either):
    [guest] = either.serve(10)
    host = either.host
    [link] = set(host.vsctl("list-ports", "br-meta").split()) - {"tap-meta"}
    damages = [
        "ovs-ofctl del-flows br-meta",
        "ovs-ofctl add-flow br-meta priority=65535,actions=drop",
        "ovs-vsctl del-fail-mode br-meta",
        f"ovs-vsctl del-port {link}",
        "ovs-vsctl del-port tap-meta",
        "ovs-vsctl del-br br-meta",
        "ip link del tap-meta",
        f"ip -netns {NAMESPACE} rule del iif meta0",
        f"ip -netns {NAMESPACE} link set meta0 down",
        f"ip netns del {NAMESPACE}",
    ]
    if either.datapath == "flow":
        damages += [f"ip link del {link}", f"ip link set {link} down"]
    else:
        damages += ["ovs-ofctl del-flows br-a", "ovs-vsctl del-port br-a-to-meta"]
    leases = sights.meta_ips(host)
    for damage in damages:
        host.run(damage)
        wait(lambda: not sights.faults(either, guest) and guest.probe().instance, repr(damage))
    host.vswitchd.kill()
    host.vswitchd.start()
    guest.wait_served()
    guest.wait_served(v6=True)
    assert sights.meta_ips(host) == leases
    assert host.vsctl("get-fail-mode", "br-meta") == "secure"
    assert "Traceback" not in either.agent.log()


def test_a_changed_flow_is_pointed_out_and_a_resync_repairs_it(bridge):
    [guest] = bridge.serve(10)
    bridge.host.run("ovs-ofctl mod-flows br-meta table=30,actions=drop")
    assert list(sights.faults(bridge, guest)) == ["flows on br-meta"]
    bridge.agent.restart()
    guest.wait_served()


def test_nothing_is_left_after_the_last_guest_even_if_it_left_unseen(either):
    guests = [either.add_guest(10), either.add_guest(10, "b")]
    either.host.unplug(*guests)
    bare = sights.footprint(either)
    either.agent.start()
    for is_seen in (True, False):
        for guest in guests:
            either.plug(guest)
            guest.wait_served()
        if not is_seen:
            either.agent.stop()
        either.host.unplug(*guests)
        if not is_seen:
            either.agent.start()
        wait(lambda: sights.footprint(either) == bare, "everything to be removed")


def test_an_exhausted_range_is_reported_and_a_freed_address_is_used_after_its_rest(bridge):
    [first] = bridge.serve(10, settings={"flow.provider_cidr": "100.64.3.4/30"})
    assert sights.meta_ips(bridge.host) == {first.port.name: "100.64.3.6"}
    second = bridge.add_guest(11)
    bridge.agent.wait_for_log("provider_cidr 100.64.3.4/30 is exhausted")
    assert "exhausted" in sights.attachment_of(bridge.agent, second)["error"]
    assert first.get(v6=True).instance == first.instance

    with first.connect():
        freed_at = time.monotonic()
        bridge.remove(first)
        second.wait_served(within_s=60)
    assert time.monotonic() - freed_at >= QUARANTINE_S


def test_a_network_that_outgrows_the_range_keeps_serving_those_with_an_address(flow):
    guests = [flow.add_guest(10), flow.add_guest(11)]
    flow.cloud.settle()
    flow.agent.start({"flow.provider_cidr": "100.64.0.0/30"})
    flow.agent.wait_for_log("is exhausted")
    [lucky] = [guest for guest in guests if guest.port.name in sights.meta_ips(flow.host)]
    lucky.wait_served()
    wait(lambda: not flow.cloud.published(), "the network not to be published")


def test_a_new_range_and_base_mac_take_effect_at_a_restart(bridge):
    [guest] = bridge.serve(10)
    bridge.agent.stop()
    bridge.agent.start(
        {"flow.provider_cidr": "10.0.0.0/8", "flow.provider_base_mac": "02:00:5e:10:00:00"}
    )
    guest.wait_served()
    guest.wait_served(v6=True)
    assert sights.meta_ips(bridge.host) == {guest.port.name: "10.0.0.2"}


@pytest.mark.parametrize(
    "change", [{"flow.provider_cidr": "10.0.0.0/8"}, {"flow.bridges": "another"}], ids=str
)
def test_a_connection_that_loses_its_flows_at_a_restart_is_closed_first(bridge, change):
    [guest] = bridge.serve(10)
    bridge.agent.stop()
    with guest.connect(timeout_s=20) as client, contextlib.suppress(ConnectionResetError):
        client.sendall(b"GET / HTTP/1.1\r\n\r\n")
        bridge.agent.start(change)
        while client.recv(4096):  # a TimeoutError, if the end never reaches the guest
            pass
    assert bridge.agent.is_running()


def test_both_share_one_haproxy_and_each_can_be_retired(flow):
    host, agent = flow.host, flow.agent
    host.add_bridge("br0")
    plain = host.add_guest(Port(["10.0.0.10/24"]))
    agent.write_instance(plain.port.instance_file())
    host.plug(plain, bridge="br0")
    operators = host.flows("br0")
    [guest] = flow.serve(10, settings={"metadata.datapaths": "flow,bridge", "flow.bridges": "br0"})
    plain.wait_served()
    assert len(agent.haproxies()) == 1

    with SteadyRequests(guest):
        agent.stop()
        agent.start({"metadata.datapaths": "flow", "flow.bridges": None})
        wait(lambda: host.vsctl("list-ports", "br0") == plain.tap, "the patch pair to go")
    assert host.flows("br0") == operators


def test_a_br_meta_of_somebody_elses_is_reported_and_left_alone(bridge):
    bridge.host.add_bridge("br-meta")
    theirs = bridge.host.flows("br-meta")
    bridge.agent.start()
    guest = bridge.add_guest()
    bridge.agent.wait_for_log("br-meta exists, and is not ours")
    bridge.remove(guest)
    bridge.agent.wait_for_log("removed")
    assert bridge.host.flows("br-meta") == theirs


@pytest.mark.parametrize(
    "option, value", [("provider_cidr", "100.100.0.0/31"), ("bridges", "br0 actions=drop")]
)
def test_an_unusable_option_is_refused_in_one_line(agent, option, value):
    agent.configure({"metadata.datapaths": "bridge", "flow.bridges": "br0"})
    agent.start({f"flow.{option}": value})
    assert agent.process.wait(30) == 2
    assert f"[flow] {option}" in agent.log() and "Traceback" not in agent.log()
