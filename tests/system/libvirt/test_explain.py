"""The route that `explain` advises is taken up by libvirt's DHCP server. No guest has to boot."""

import re
from pathlib import Path

from tests.functional.reports import assert_broken, explain, hop
from tests.system.libvirt.conftest import URI

ISLAND = """<network><name>island</name><uuid>00000000-0000-4000-8000-000000000001</uuid>
    <ip address='10.9.0.1' prefix='24'><dhcp><range start='10.9.0.2' end='10.9.0.9'/></dhcp></ip>
    {}</network>"""
DNSMASQ = Path("/var/lib/libvirt/dnsmasq/island.conf")


def test_an_isolated_network_gives_no_route_until_its_advice_is_followed(libvirt, agent):
    def start(options=""):
        libvirt.virsh("net-define", "/dev/stdin", stdin=ISLAND.format(options))
        libvirt.virsh("net-start", "island")
        libvirt.virsh("start", "web1", "--paused")

    libvirt.define("web1", "<interface type='network'><source network='island'/></interface>")
    agent.start({"metadata.datapaths": "tap", "metadata.backend": "local", "libvirt.uri": URI})
    agent.wait_for(agent.state.agent_control.exists, "the agent to start")
    assert_broken(agent, "web1", "domain", "shut off")

    start()
    port = assert_broken(agent, "web1", "route", "isolated")
    assert "dhcp-option=3" in DNSMASQ.read_text().splitlines()  # which names no router
    options = re.search(r"<options.*</options>", hop(port, "route")["next_step"])[0]
    libvirt.virsh("destroy", "web1")
    libvirt.virsh("net-destroy", "island")
    start(options)
    assert "dhcp-option=121,169.254.169.254/32,10.9.0.1" in DNSMASQ.read_text().splitlines()
    agent.wait_for(lambda: explain(agent, "web1")["ok"], "every hop to hold")


def test_the_advice_for_bad_metadata_works_on_a_running_domain(libvirt, agent):
    libvirt.define("web1", keys="hostname: [")
    agent.start({"metadata.datapaths": "tap", "metadata.backend": "local", "libvirt.uri": URI})
    libvirt.virsh("start", "web1", "--paused")
    advice = assert_broken(agent, "web1", "domain", "<metadata>")["first_broken"]["next_step"]
    command = advice.removeprefix("run: ").replace("THE CORRECTED KEYS", "hostname: www")
    libvirt.host.run(f"LIBVIRT_DEFAULT_URI={URI} {command}")
    agent.wait_for(lambda: explain(agent, "web1")["ok"], "every hop to hold")
