"""What changes hands never yields the previous owner's data, whatever the agent has missed."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import new_id
from tests.functional.checks import first_answer, hand_over, listed, serve
from tests.functional.wiretap import Wiretap
from tests.sandbox.nova import Answer


@pytest.fixture(autouse=True)
def plugs_name_no_instance(host):
    """The guards that are tested here must hold by themselves."""
    host.names_instances = False


@pytest.fixture
def wiretap(cloud, agent):
    """The agent's own way to the southbound, which can fail while OVN goes on working."""
    with Wiretap(cloud.sb.path) as tap:
        agent.configure({"ovn.ovn_sb_connection": tap.address, "ovn.ovsdb_retry_max_interval": 1})
        yield tap


def test_a_port_that_changes_hands_unseen_is_not_answered(cloud, agent, wiretap, guest):
    neighbour = cloud.add_guest(guest.port.network, 11)
    serve(agent, guest, neighbour)
    wiretap.cut()
    successor = hand_over(cloud, guest)
    assert successor.wait_status(503).headers["retry-after"]
    assert neighbour.get().instance == neighbour.instance
    wiretap.restore()
    assert first_answer(successor) == successor.instance


@pytest.mark.usefixtures("ovn_datapath")
def test_an_ovs_port_that_lingers_does_not_stand_in_for_its_successor(
    cloud, host, agent, wiretap, guest
):
    serve(agent, guest)
    wiretap.cut()
    host.run(["ip", "link", "delete", guest.tap])  # as when QEMU is killed
    port = dataclasses.replace(guest.port, instance=new_id())
    cloud.update_port(port)
    successor = cloud.boot(port)
    wait(lambda: not listed(agent), "the revocation")
    wiretap.restore()
    assert first_answer(successor) == successor.instance


def test_an_old_update_does_not_confirm_a_port_that_was_plugged_in_since(
    cloud, agent, wiretap, guest
):
    neighbour = cloud.add_guest(guest.port.network, 11)
    serve(agent, guest, neighbour)
    wiretap.allow(0)
    neighbour.port.instance = new_id()
    cloud.update_port(neighbour.port)
    wait(lambda: wiretap.holds(neighbour.instance), "the neighbour's change to be under way")
    successor = hand_over(cloud, guest)
    wait(lambda: guest.instance not in listed(agent), "its revocation")
    wiretap.allow_through(neighbour.instance)
    neighbour.wait_served()
    assert successor.get().status == 503
    wiretap.allow(None)
    assert first_answer(successor) == successor.instance


def test_the_last_guest_table_does_not_cover_what_was_plugged_in_since(
    cloud, agent, wiretap, guest
):
    neighbour = cloud.add_guest(guest.port.network, 11)
    serve(agent, guest, neighbour)
    agent.kill()
    successor = hand_over(cloud, guest)
    wiretap.cut()
    agent.start()
    neighbour.wait_served()
    assert successor.get().status == 503

    # The first stage of the southbound's rows says nothing of ports yet.
    wiretap.restore(until_request="monitor_cond_change")
    agent.wait_for_log("connected to OVN_Southbound")
    assert successor.get().status == 503
    wiretap.allow(None)
    assert first_answer(successor) == successor.instance


def test_an_address_that_moves_unseen_between_running_guests_stays_pinned(cloud, agent, wiretap):
    network = cloud.add_network()
    giver, taker = (cloud.add_guest(network, number) for number in (10, 11))
    serve(agent, giver, taker)
    wiretap.cut()
    giver.port.cidrs, taker.port.cidrs = taker.port.cidrs, giver.port.cidrs
    for guest in (giver, taker):
        cloud.update_port(guest.port)
        guest.configure()
    cloud.settle()
    assert not giver.probe().instance and not taker.probe().instance
    wiretap.restore()
    assert [first_answer(giver), first_answer(taker)] == [giver.instance, taker.instance]


@pytest.mark.usefixtures("ovn_datapath")
def test_an_answer_under_way_is_not_delivered_once_the_port_has_changed_hands(
    cloud, agent, nova, guest
):
    serve(agent, guest)
    nova.answers["/slow"] = Answer(delay_s=3)
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(guest.get, "/slow", timeout_s=5)
        wait(lambda: nova.requests[-1]["path"] == "/slow", "the request to reach Nova")
        guest.port.instance = new_id()
        cloud.update_port(guest.port)
        assert reply.result().instance in (None, guest.instance)
    guest.wait_served()


@pytest.mark.usefixtures("ovn_datapath")
def test_a_connection_from_a_free_address_does_not_speak_for_its_later_owner(cloud, agent, nova):
    network = cloud.add_network()
    squatter = cloud.add_guest(network, secure=False)
    squatter.run("ip address add 10.0.0.11/24 dev eth0")
    serve(agent, squatter)
    with squatter.connect(source="10.0.0.11") as early:
        owner = cloud.add_guest(network, 11)
        owner.wait_served()
        with contextlib.suppress(OSError):
            early.sendall(b"POST /password HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\n\r\nx")
        for _ in range(5):
            assert owner.get().instance == owner.instance
    assert (owner.instance, "POST") not in [(r["instance"], r["method"]) for r in nova.requests]
