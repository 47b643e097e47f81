"""From an empty northbound to served guests, with nothing of Neutron's or Nova's."""

import configparser
import os
import re
import shlex
import sys

import pytest

from ovn_metadata.config import Remote
from ovn_metadata.ovn.southbound import boot_gate
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Network, Port, new_id
from tests import manual
from tests.functional.northbound.operator import MD, Operator
from tests.sandbox.agent import Agent

SETTINGS = {"metadata.backend": "local", "northbound.manage": "true"}
PAGE = manual.ROOT / "docs" / "ovn-without-neutron.md"

# As RFC 3442 asks, routes come from option 121 alone.
UDHCPC_SCRIPT = """#!/bin/sh -e
[ "$1" = bound ] || exit 0
ip address add "$ip/$mask" dev "$interface"
set -- $staticroutes
while [ $# -gt 0 ]; do ip route add "$1" via "$2" dev "$interface"; shift 2; done
"""


@pytest.fixture
def nb(cloud, host):
    return Operator(host, cloud.nb)


def launch(nb, agent, switch, cidr="", addresses=None):
    """Add a port and its instance file, plug a guest that has no route, and pass the gate."""
    port = Port([cidr] if cidr else [], Network([], mtu=1400), name=new_id())
    agent.write_instance({"id": port.instance, "nics": [{"mac": port.mac, "port": port.name}]})
    entries = (addresses or "MAC " + port.ips[0]).replace("MAC", port.mac.upper()).split(",")
    nb.ctl(f"""--may-exist ls-add {switch}
               lsp-add {switch} {port.name}
               lsp-set-addresses {port.name} {shlex.join(entries)}""")
    guest = agent.host.add_guest(port, next_hop=None)
    agent.host.plug(guest)
    # In this process: the command's start-up time would hide a gate that opens early.
    southbound = Remote((agent.host.settings["ovn.ovn_sb_connection"],))
    (gate,) = boot_gate.wait(southbound, [port.name], 60)
    assert gate.missing == ""
    return guest


def lease(guest):
    script = guest.directory / "udhcpc-script"
    script.write_text(UDHCPC_SCRIPT)
    script.chmod(0o755)
    guest.run(["busybox", "udhcpc", "-i", "eth0", "-fqn", "-t", "20", "-T", "1", "-s", script])
    return guest.run("ip route")


def test_guests_get_a_lease_and_then_their_own_metadata(cloud, nb, agent, need):
    need("busybox")
    agent.start(SETTINGS)
    nb.ctl("ls-add dyn\nset Logical_Switch dyn other_config:subnet=10.0.0.0/24")
    guests = [
        launch(nb, agent, "static", addresses="MAC 10.0.0.2"),
        launch(nb, agent, "dyn", addresses="MAC dynamic"),
        launch(nb, agent, "one", addresses="MAC 10.0.0.2"),
        launch(nb, agent, "two", addresses="MAC 10.0.0.254"),
    ]
    names = [guest.port.name for guest in guests]
    for users in [names[:1], names[1:2], names[2:]]:
        dhcp = nb.dhcp(
            "10.0.0.0/24",
            *users,
            router="10.0.0.1",
            classless_static_route="{10.5.0.0/16,10.0.0.5}",
        )
    wait(lambda: nb.option(dhcp).startswith(f"{{{MD}/32,0.0.0.0"), "the shared row's route")
    cloud.settle()
    for guest, hop in zip(guests, ["via 10.0.0.254 "] * 2 + [""] * 2, strict=True):
        routes = lease(guest)
        assert f"{MD} {hop}dev eth0" in routes
        assert "default via 10.0.0.1" in routes and "10.5.0.0/16 via 10.0.0.5" in routes
        guest.wait_served()


def test_guests_with_only_a_default_route_on_two_switches_and_two_chassis(cloud, nb, agent):
    agents = [agent, Agent(cloud.add_chassis())]
    for each in agents:
        each.start(SETTINGS)
    guests = []
    for subnet, switch in enumerate(["a", "b"]):
        nb.ctl(f"ls-add {switch}")
        nb.attach(switch, f"10.{subnet}.0.1/24")
        for number, each in enumerate(agents, 10):
            guests.append(launch(nb, each, switch, f"10.{subnet}.0.{number}/24"))
            guests[-1].run(f"ip route add default via 10.{subnet}.0.1")
    assert [guest.get().instance for guest in guests] == [guest.instance for guest in guests]
    assert (len(nb.localports()), len(nb.routes())) == (2, 1)

    # Neither the operator's own rules nor a route table get in the way.
    nb.ctl("""lr-route-add r 0.0.0.0/0 10.0.0.9
              lr-policy-add r 32000 ip4 allow
              lrp-set-options r-b route_table=blue""")
    wait(lambda: (f"{MD}/32", "10.1.0.254", "blue") in nb.routes(), "a route in the table")
    cloud.settle()
    assert [guest.get().instance for guest in guests] == [guest.instance for guest in guests]


def test_a_switch_that_opted_out_sends_nothing_into_another(cloud, nb, agent):
    def received():
        namespace = nb.localport("a")["external_ids"]["neutron:device_id"]
        counters = agent.host.run(["ip", "netns", "exec", namespace, "cat", "/proc/net/snmp"])
        names, values = (line.split() for line in counters.splitlines()[:2])
        return int(values[names.index("InReceives")])

    agent.start(SETTINGS)
    served, outsider = (launch(nb, agent, name, f"10.{n}.0.2/24") for n, name in enumerate("ab"))
    nb.ctl("set Logical_Switch b external_ids:ovn-metadata=off")
    for subnet, (switch, guest) in enumerate([("a", served), ("b", outsider)]):
        nb.attach(switch, f"10.{subnet}.0.1/24")
        guest.run(f"ip route add default via 10.{subnet}.0.1")
    wait(lambda: nb.routes() and not nb.localport("b"), "the router's rules")
    cloud.settle()
    before = received()
    assert outsider.probe().status == 0
    assert received() == before
    served.wait_served()
    assert received() > before


def test_a_switch_with_no_known_subnet_serves_on_link_and_over_ipv6(cloud, nb, agent):
    agent.start(SETTINGS)
    guest = launch(nb, agent, "bare", "10.0.0.2/24", "MAC 10.0.0.2 fd00::2")
    guest.run(f"ip route add {MD} dev eth0")
    assert guest.get().instance == guest.instance
    guest.wait_served(v6=True)


def test_every_way_to_write_a_ports_addresses_is_served(cloud, nb, agent):
    agent.start(SETTINGS)
    switch = shlex.quote("../ä b,$(c)")
    nb.ctl(f"""ls-add {switch}
               set Logical_Switch {switch} other_config:subnet=10.0.0.0/24 \
                   'other_config:ipv6_prefix="fd00::"'""")
    for written in [
        "dynamic",
        "MAC dynamic",
        "dynamic 10.0.0.50",
        "MAC 10.0.0.60/24",
        "MAC 10.0.0.70 10.0.0.71,unknown",
    ]:
        guest = launch(nb, agent, switch, addresses=written)
        assigned = nb.database.row("Logical_Switch_Port", name=guest.port.name)["dynamic_addresses"]
        mac, ip = (assigned or written.replace("MAC", guest.mac)).split()[:2]
        guest.run(f"""ip link set eth0 address {mac}; ip address add {ip} dev eth0
                      ip route add {MD} dev eth0""")
        assert guest.get().instance == guest.instance, written


def test_a_guest_stays_served_when_the_localport_moves_or_the_switch_is_renamed(cloud, nb, agent):
    agent.start(SETTINGS)
    guest = launch(nb, agent, "sw", "10.0.0.2/24")
    nb.attach("sw", "10.0.0.1/24")
    guest.run("ip route add default via 10.0.0.1")
    guest.wait_served()
    nb.port("sw", "usurper", "10.0.0.254")
    wait(lambda: nb.ips("sw") == ["10.0.0.253"], "the localport to move")
    cloud.settle()
    guest.wait_served()
    network = new_id()
    nb.ctl(f"set Logical_Switch sw name=neutron-{network}")
    wait(lambda: cloud.published() == [network], "the network's new id")
    guest.wait_served()


def test_a_guest_in_a_full_subnet_is_served_by_dhcp(cloud, nb, agent):
    agent.start(SETTINGS)
    guest = launch(nb, agent, "sw", addresses="MAC 10.0.0.2")
    dhcp = nb.dhcp("10.0.0.0/30", guest.port.name, router="10.0.0.1")
    wait(lambda: nb.option(dhcp), "the route")
    cloud.settle()
    assert f"{MD} dev eth0" in lease(guest)
    guest.wait_served()
    assert "subnet 10.0.0.0/30 is full" in agent.log()


def test_a_gateway_router_serves_the_guests_on_its_chassis(cloud, nb, agent):
    agent.start(SETTINGS)
    nb.ctl(f"ls-add sw\ncreate Logical_Router name=r options:chassis={agent.host.chassis}")
    nb.attach("sw", "10.0.0.1/24")
    guest = launch(nb, agent, "sw", "10.0.0.2/24")
    guest.run("ip route add default via 10.0.0.1")
    guest.wait_served()
    assert "it is a gateway router" in agent.log()


@pytest.mark.timeout(300)
def test_in_50_rounds_the_first_request_after_the_gate_is_answered(cloud, nb, agent):
    agent.start(SETTINGS)
    for number in range(50):
        nb.ctl(f"ls-add sw{number}\nset Logical_Switch sw{number} other_config:subnet=10.0.0.0/24")
        guest = launch(nb, agent, f"sw{number}", "10.0.0.2/24")
        # Neither ARP nor TCP may hide a lost packet by sending it again.
        guest.run(f"""ip route add {MD} via 10.0.0.254
                      echo 60000 >/proc/sys/net/ipv4/neigh/eth0/retrans_time_ms""")
        reply = guest.get(connect_timeout_s=0.95)
        assert reply.instance == guest.instance, (number, reply)
        agent.host.unplug(guest)
        nb.ctl(f"ls-del sw{number}")


@pytest.fixture
def path(agent):
    """A PATH on which `ovn-metadata` reads the agent's config."""
    wrapper = agent.host.directory / "ovn-metadata"
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, agent.tool_argv()))} "$@"\n')
    wrapper.chmod(0o755)
    return f"PATH={wrapper.parent}:{os.environ['PATH']}"


def test_the_manual_leads_from_nothing_to_a_served_guest(cloud, nb, agent, path, need):
    need("busybox")
    config = configparser.ConfigParser()
    config.read_string(*manual.blocks(PAGE, "ini"))
    agent.start(
        {
            f"{section}.{option}": value
            for section in config.sections()
            for option, value in config[section].items()
            if option != "instance_dir"
        }
    )
    (agent.instance_dir / "web1.yaml").write_text(*manual.blocks(PAGE, "yaml"))
    scripts = manual.blocks(PAGE, "sh")
    said = "".join(agent.host.run(["env", path, "sh", "-ec", script]) for script in scripts)
    assert "11111111-1111-4111-8111-111111111111" in said
    assert "nothing to change" in said
    wait(lambda: not nb.localports(), "the switch's opting out")


def test_the_manuals_libvirt_hook_waits_for_the_ovn_ports_at_start(cloud, nb, agent, path):
    def hook(phase, port):
        nic = re.sub("interfaceid='.*'", f"interfaceid='{port}'", *manual.blocks(PAGE, "xml"))
        elsewhere = manual.blocks(PAGE, "xml")[0].replace("br-int", "br-lan")
        script = manual.blocks(PAGE, "python")[0].replace('"30"', '"1"')
        return agent.host.attempt(
            ["env", path, sys.executable, "-c", script, "web1", phase, "begin", "-"],
            stdin=f"<domain><devices>{nic}{elsewhere}</devices></domain>",
        )

    agent.start(SETTINGS)
    guest, absent = launch(nb, agent, "sw", "10.0.0.2/24"), new_id()
    assert hook("start", guest.port.name).stderr.startswith(f"{guest.port.name}: ready")
    assert hook("prepare", absent).returncode == 0
    refused = hook("start", absent)
    assert refused.returncode == 1 and absent in refused.stderr
