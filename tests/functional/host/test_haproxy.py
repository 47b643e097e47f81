"""One working haproxy in each namespace, whatever happens to it, to the disk or to /proc."""

import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovn_metadata.sandbox.machine import wait
from tests.functional.checks import kill, serve, warnings
from tests.sandbox.nova import Answer


@pytest.fixture
def guest(cloud):
    return cloud.add_guest(cloud.add_network())


def test_a_stopped_one_is_replaced_and_a_guest_that_asked_it_is_answered(cloud, agent, guest):
    unasked, bystander = (cloud.add_guest(cloud.add_network()) for _ in range(2))
    serve(agent, guest, unasked, bystander)
    [spared] = [each for each in agent.haproxies() if bystander.port.network.id in each.command]
    stopped = set(agent.haproxies()) - {spared}
    for haproxy in stopped:
        os.kill(haproxy.pid, signal.SIGSTOP)
    assert guest.get().instance == guest.instance
    unasked.wait_served()
    assert len(agent.haproxies()) == 3 and stopped.isdisjoint(agent.haproxies())
    assert spared.is_alive()
    assert len(warnings(agent, "does not answer, and will be replaced")) == 2


def test_a_changed_state_path_leaves_no_second_one(agent, guest):
    serve(agent, guest)
    [old] = agent.haproxies()
    agent.stop()
    agent.start({"state_path": agent.state_path.with_name("elsewhere")})
    wait(lambda: not old.is_alive(), "the old haproxy to end")
    guest.wait_served()
    assert len(agent.haproxies()) == 1


def test_after_a_containers_restart_a_guest_waits_for_its_answer(host, agent, guest):
    serve(agent, guest)
    agent.kill_all()
    listening = ["ss", "-N", guest.port.network.namespace, "-Hltn"]
    with ThreadPoolExecutor() as pool:
        with host.ovsdb.freeze():  # so that the agent gets no further than its start
            agent.start()
            agent.wait_for(lambda: host.run(listening), "port 80 to be held")
            reply = pool.submit(guest.get)
            wait(lambda: "LISTEN 1 " in host.run(listening), "the guest to be in the queue")
        assert reply.result().instance == guest.instance


def test_they_are_started_and_removed_on_a_read_only_and_on_a_full_disk(cloud, host, agent, guest):
    state = agent.state_path
    host.run(f"mount -t tmpfs -o size=1m tmpfs {state}; mkdir {agent.instance_dir}")
    serve(agent, guest)
    for fault in [f"! cat /dev/zero >{state}/log", f"mount -o bind,ro {state} {state}"]:
        host.run(fault)
        kill(agent.haproxies())
        arrival = cloud.add_guest(cloud.add_network())
        guest.wait_served(), arrival.wait_served()
        host.unplug(arrival)
        wait(lambda: len(host.namespaces()) == len(agent.haproxies()) == 1, "the teardown")
    assert "will be retried" not in agent.log()


def test_a_client_that_closes_its_sending_side_is_answered(agent, nova, guest):
    """As `nc` does. Since 3.3, haproxy by default takes that for giving up."""
    serve(agent, guest)
    nova.answers["/slow"] = Answer(delay_s=0.1)
    with guest.connect() as client:
        client.sendall(b"GET /slow HTTP/1.0\r\n\r\n")
        client.shutdown(socket.SHUT_WR)
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
