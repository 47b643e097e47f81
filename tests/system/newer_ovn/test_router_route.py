"""What needs a newer OVN than the machine may have. It runs that of systemd/debian.py."""

import os

import pytest

from tests.functional.northbound.operator import Operator
from tests.functional.northbound.test_guests import SETTINGS, launch
from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud
from tests.system.systemd.debian import ROOT

PROGRAMS = ["ovn-northd", "ovn-controller", "ovn-nbctl", "ovn-sbctl", "ovs-vswitchd"]


@pytest.fixture
def cloud(host, monkeypatch):
    if not (ROOT / "usr/bin/ovn-northd").exists():
        pytest.skip("run 'python -m tests.system.systemd.debian' first")
    [loader] = ROOT.glob("usr/lib/*-linux-gnu/ld-linux*")
    scripts = host.directory / "bin"
    scripts.mkdir()
    for name in PROGRAMS:
        [program] = ROOT.glob(f"usr/*bin/{name}")
        if name == "ovs-vswitchd":  # a link, by way of /etc/alternatives
            program = ROOT / "usr/lib/openvswitch-switch" / name
        command = f"{loader} --library-path {loader.parent} {program}"
        (scripts / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (scripts / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{scripts}:{os.environ['PATH']}")
    for schemas in ("usr/share/ovn", "usr/share/openvswitch"):
        host.run(["mount", "--bind", "-o", "ro", ROOT / schemas, f"/{schemas}"])
    return Cloud(host)


@pytest.mark.parametrize("datapath", ["namespace", "flow"])
def test_it_needs_no_arp_request_flooded_to_routers(cloud, host, agent, datapath):
    nb, agents, guests = Operator(host, cloud.nb), [agent, Agent(cloud.add_chassis())], []
    for each in agents:
        each.start({**SETTINGS, "metadata.datapaths": datapath})
    for subnet, switch in enumerate(["a", "b"]):
        nb.ctl(f"""ls-add {switch}
                   set Logical_Switch {switch} other_config:broadcast-arps-to-all-routers=false""")
        nb.attach(switch, f"10.{subnet}.0.1/24")
        for number, each in enumerate(agents, 10):
            guests.append(launch(nb, each, switch, f"10.{subnet}.0.{number}/24"))
            guests[-1].run(f"ip route add default via 10.{subnet}.0.1")
    assert [guest.get().instance for guest in guests] == [guest.instance for guest in guests]
    heeded = [
        flow
        for flow in cloud.sb.rows("Logical_Flow", priority=72)
        if "arp.op == 1" in flow["match"] and "_MC_flood_l2" in flow["actions"]
    ]
    assert heeded, "this OVN does not know the option"
