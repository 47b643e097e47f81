"""Faults, and what `explain`, `status` and `check-config` make of them."""

import os
import re
import signal

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.system import control
from tests.functional.reports import assert_broken, explain, hop, report, wait_fine
from tests.sandbox.nova import Answer

META_DATA = "/openstack/latest/meta_data.json"


@pytest.fixture
def network(cloud):
    return cloud.add_network("10.0.0.0/24")


@pytest.fixture
def guest(cloud, network, agent):
    agent.start()
    guest = cloud.add_guest(network)
    guest.wait_served()
    return guest


def test_a_guest_is_found_by_any_of_its_names(cloud, agent, nova, guest):
    nova.answers[META_DATA] = Answer(body=b"the-admin-password")
    for name in [guest.port.name, guest.instance.upper(), guest.ip, guest.tap]:
        assert explain(agent, name)["port"] == guest.port.name
    text = agent.tool("explain", guest.mac.replace(":", "-")).stdout
    assert "Every hop holds" in text
    assert "the-admin-password" not in text
    assert "\033" not in text
    assert_broken(agent, "nonesuch", "binding", "found no port")

    nova.answers.clear()
    twin = cloud.add_guest(cloud.add_network("10.0.0.0/24"))
    twin.wait_served()
    _, both = report(agent, "explain", guest.ip)
    assert {each["instance"] for each in both["ports"]} == {guest.instance, twin.instance}


def test_faults_of_the_binding(cloud, network, agent, guest):
    other = cloud.add_guest(network, 11, plug=False)
    assert_broken(agent, other.ip, "binding", "not bound to any chassis", "not plugged")

    cloud.sbctl(
        "chassis-add", "far", "geneve", "192.0.2.9", "--", "set", "Chassis", "far", "hostname=hv9"
    )
    cloud.sbctl("lsp-bind", other.port.name, "far")
    assert_broken(agent, other.mac, "binding", "bound elsewhere", "hv9")

    cloud.remove_port(other.port)
    cloud.host.plug(other)
    assert_broken(agent, other.tap, "binding", "no port in the southbound has its iface-id")
    assert_broken(agent, network.localport.name, "binding", "'localport'")


def test_faults_of_the_network_and_of_identity(cloud, network, agent, guest):
    lonely = cloud.add_guest(cloud.add_network("10.1.0.0/24", localport=False))
    assert_broken(agent, lonely.instance, "localport", "no metadata localport")
    nameless = cloud.add_guest(network, 12, instance="")
    assert_broken(agent, nameless.port.name, "identity", "no neutron:device_id")
    rival = cloud.add_guest(network)
    assert_broken(agent, guest.port.name, "identity", "duplicate address", rival.port.name)

    status, found = report(agent, "status")
    states = {each["port"]: each["state"] for each in found["guests"]}
    assert (status, states[lonely.port.name], states[rival.port.name]) == (1, "failing", "refused")


def test_faults_of_the_route(cloud, network, agent, guest):
    def offer(*options):
        cloud.nbctl(
            "--wait=sb", "dhcp-options-set-options", row, "server_id=10.0.0.1", "router=10.0.0.1",
            "server_mac=02:00:00:00:00:01", "lease_time=60", *options,
        )  # fmt: skip

    port = explain(agent, guest.ip)
    assert (port["ok"], hop(port, "route")["state"]) == (True, "remark")

    row = cloud.nbctl("create", "DHCP_Options", "cidr=10.0.0.0/24")
    cloud.nbctl("lsp-set-dhcpv4-options", guest.port.name, row)
    offer()
    assert_broken(agent, guest.ip, "route", "no route to 169.254.169.254")
    offer("classless_static_route={169.254.169.254/32,10.0.0.99}")
    assert_broken(agent, guest.ip, "route", "via 10.0.0.99")
    offer("classless_static_route={169.254.169.254/32}")
    assert_broken(agent, guest.ip, "route", "malformed")
    offer("classless_static_route={169.254.169.254/32,10.0.0.2, 0.0.0.0/0,10.0.0.1}")
    assert hop(explain(agent, guest.ip), "route")["state"] == "ok"

    cloud.add_router(network)
    offer()
    assert_broken(agent, guest.ip, "route", "no route")
    cloud.nbctl("--wait=sb", "lr-route-add", "router", "169.254.169.254/32", "10.0.0.2")
    assert "logical router" in hop(explain(agent, guest.ip), "route")["detail"]


def test_faults_of_nova(agent, nova, guest):
    assert report(agent, "check-config")[0] == 0
    nova.answers[META_DATA] = Answer(404)
    assert_broken(agent, guest.ip, "backend", "has no instance")
    wait_fine(agent)

    nova.secret = "another"
    assert_broken(agent, guest.ip, "signature", "metadata_proxy_shared_secret")
    assert "age" in guest.get().headers  # its last good answer, as in any outage
    text = agent.tool("status")
    assert (text.returncode, "403" in text.stdout, guest.instance in text.stdout) == (1, True, True)
    status, found = report(agent, "check-config")
    assert (status, [each["name"] for each in found["checks"] if each["state"] == "fault"]) == (
        1,
        ["signature"],
    )

    nova.stop()
    assert_broken(agent, guest.ip, "backend", "unreachable", "Connection refused")


def test_without_an_agent_it_says_so_and_checks_what_shows_from_outside(cloud, agent, nova, guest):
    agent.stop()
    status, found = report(agent, "status")
    assert (status, found["agent"]) == (1, None)
    nova.secret = "another"
    port = assert_broken(agent, guest.ip, "agent", "not running")
    states = [hop(port, name)["state"] for name in ("binding", "localport", "ACLs", "signature")]
    assert states == ["ok", "ok", "ok", "fault"]


def test_status_gives_up_early_on_a_frozen_agent(agent, guest):
    with agent.freeze():
        done = agent.host.attempt(agent.tool_argv("status"), timeout_s=control.TIMEOUT_S)
    assert (done.returncode, "does not answer: it is stopped" in done.stdout) == (1, True)


def test_a_frozen_haproxy_and_missing_flows(cloud, agent, guest):
    haproxy = agent.haproxies()[0].pid
    os.kill(haproxy, signal.SIGSTOP)
    assert_broken(agent, guest.ip, "haproxy", "does not answer")
    os.kill(haproxy, signal.SIGCONT)
    cloud.host.controller.kill()
    cloud.host.run(["ovs-ofctl", "-OOpenFlow15", "del-flows", "br-int"])
    assert_broken(agent, guest.ip, "flows", "ovn-controller")


def test_a_known_guest_is_still_served_while_the_southbound_is_away(cloud, agent, guest):
    cloud.sb.stop()
    port = explain(agent, guest.ip)
    assert (port["ok"], hop(port, "southbound")["state"]) == (True, "remark")
    status, found = report(agent, "status")
    assert (status, found["connections"]["southbound"]["connected"]) == (1, False)
    status, found = report(agent, "check-config")
    assert [each["name"] for each in found["checks"] if each["state"] == "fault"] == ["southbound"]


def test_the_store_must_have_the_instance_and_a_broken_file_is_named(cloud, network, agent):
    agent.start({"metadata.backend": "local"})
    guest = cloud.add_guest(network)
    assert_broken(agent, guest.ip, "backend")
    assert [each["state"] for each in report(agent, "status")[1]["guests"]] == ["failing"]

    path = agent.write_instance({**guest.port.instance_file(), "name": "web1"})
    wait(lambda: explain(agent, "web1")["ok"], "the file to be served")
    assert report(agent, "check-config")[0] == 0
    assert [each["name"] for each in report(agent, "status")[1]["guests"]] == ["web1"]

    path.write_text(path.read_text() + "\nnonsense")
    place = rf"{path}:\d+"
    wait(lambda: re.search(place, agent.tool("status").stdout), "status to name the line")
    for query in ["web1", guest.ip]:
        assert re.search(place, explain(agent, query)["first_broken"]["detail"])


def test_faults_without_ovn(host, agent):
    host.start_ovs()
    for bridge in ("br-served", "br-other"):
        host.add_bridge(bridge)
    guest = host.add_guest(Port(["10.0.0.10/24"]))
    agent.write_instance(guest.port.instance_file())
    agent.write_instance({"id": "vm2", "nics": [{"mac": "52:54:00:00:00:02", "macvtap": "eth0"}]})
    agent.start({"metadata.datapaths": "bridge,macvtap", "flow.bridges": "br-served"})

    assert_broken(agent, "vm2", "binding", "macvtap up vm2")
    assert_broken(agent, guest.ip, "binding", "not plugged in here")
    host.plug(guest, bridge="br-other")
    assert_broken(agent, guest.ip, "binding", "br-other, which the agent does not serve")
    host.unplug(guest)
    host.plug(guest, bridge="br-served")
    guest.wait_served()
    assert explain(agent, guest.ip)["ok"]
    host.vsctl("set", "Interface", guest.tap, "external_ids:attached-mac=nonsense")
    assert_broken(agent, guest.tap, "identity", "attached-mac")
