"""Hop limits and refuse_forwarded: the host's, and an instance's own."""

import json
import signal
import socket

from ovn_metadata.sandbox.issuer import container_in, session
from ovn_metadata.sandbox.machine import wait

USUAL = [64, 64]  # the kernel's
FORWARDED = [{"X-Forwarded-For": "192.0.2.7"}, {"x-forwarded-for": ""}, {"Forwarded": "for=a"}]


def hop_limits(guest):
    """Return those with which replies reach a guest, over IPv4 and IPv6."""
    found = []
    for v6, protocol, place in [(False, 0x0800, 8), (True, 0x86DD, 7)]:
        guest.wait_served(v6=v6)
        with guest.inside():
            tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM)
        with tap:
            tap.bind(("eth0", protocol))
            tap.settimeout(30)
            guest.wait_served(v6=v6)
            while b"HTTP/1.1 200" not in (packet := tap.recv(65536)):
                pass
        found.append(packet[place])
    return found


def statuses(guest):
    return {guest.get(headers=each).status for each in FORWARDED}


def set_guard(agent, guest, guard):
    path = agent.instance_dir / f"{guest.instance}.json"
    keys = json.loads(path.read_text()) if path.exists() else {"id": guest.instance}
    agent.write_instance(keys | {"guard": guard})


def test_guards_are_off_until_the_host_or_an_instance_sets_them(rig):
    guest, neighbour = rig.serve(10, 11)
    agent, pod = rig.agent, container_in(guest)
    pod.wait_served()
    assert (hop_limits(guest), statuses(guest)) == (USUAL, {200})
    assert guest.get(headers=session(guest)).instance == guest.instance
    assert neighbour.get(headers=session(guest)).status == 401
    assert guest.get("/latest/api/token", method="PUT", headers=FORWARDED[0]).status == 403

    set_guard(agent, guest, {"hop_limit": 1, "refuse_forwarded": True})
    guest.wait_status(403, headers=FORWARDED[0])
    assert (hop_limits(guest), statuses(guest)) == ([1, 1], {403})
    assert (hop_limits(neighbour), statuses(neighbour)) == (USUAL, {200})
    assert pod.probe().status == 0

    # An instance cannot loosen the host's.
    set_guard(agent, guest, {"hop_limit": 9, "refuse_forwarded": False})
    agent.configure({"guard.hop_limit": 2, "guard.refuse_forwarded": True})
    agent.send_signal(signal.SIGHUP)
    wait(lambda: hop_limits(guest) == hop_limits(neighbour) == [2, 2], "the host's limit")
    assert statuses(guest) == statuses(neighbour) == {403}
    pod.wait_served()

    agent.stop()
    set_guard(agent, guest, {})
    agent.start({"guard.hop_limit": None, "guard.refuse_forwarded": None})
    assert (hop_limits(guest), statuses(guest)) == (USUAL, {200})
