"""Steps and observations that several of these files share."""

import dataclasses
import os
import signal

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import new_id


def serve(agent, *guests, settings=None):
    agent.start(settings)
    for guest in guests:
        guest.wait_served()


def kill(processes):
    assert processes
    for process in processes:
        os.kill(process.pid, signal.SIGKILL)
    wait(lambda: not any(process.is_alive() for process in processes), "them to die")


def listed(agent):
    """Return the instances in the guest table."""
    return agent.listed()


def warnings(agent, about=""):
    return [
        line
        for line in agent.log().splitlines()
        if about in line and any(f" {level} " in line for level in ("WARNING", "ERROR"))
    ]


def first_answer(guest, **options):
    """Return whose data a guest gets first."""
    return wait(lambda: guest.probe(**options).instance, "the first answer")


def hand_over(cloud, guest):
    """Give the same port, with its MAC and address, to a new instance."""
    cloud.host.unplug(guest)
    port = dataclasses.replace(guest.port, instance=new_id())
    cloud.update_port(port)
    successor = cloud.boot(port)
    cloud.settle()
    return successor


def wait_bound(cloud, *ports):
    for port in ports:
        wait(
            lambda port=port: cloud.sb.row("Port_Binding", logical_port=port.name).get("chassis"),
            f"{port.name} to be bound",
        )
