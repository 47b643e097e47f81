"""A guest's link under real libvirtd: with no agent, and through a migration to another host."""

from ovn_metadata.sandbox.lan import Lan
from ovn_metadata.sandbox.machine import wait
from tests.sandbox.agent import Agent
from tests.sandbox.host import Host
from tests.system.libvirt.conftest import Libvirt

SETTINGS = {"metadata.datapaths": "tap,macvtap", "metadata.backend": "local"}
ON_BRIDGE = "<interface type='bridge'><source bridge='{}'/><model type='virtio'/></interface>"


def lease(guest):
    return guest.run("ip link set eth0 up; udhcpc -i eth0 -fnq -t 20 -T 1 -s /bin/true")


def test_a_migrated_guest_keeps_its_data_and_its_lease_if_the_hosts_share_files(libvirt, agent):
    far = Libvirt(Host(2))
    far_agent = Agent(far.host)
    for each in (libvirt, far):
        each.host.run("ip link add br0 up type bridge")
    uuid = libvirt.define("web1", ON_BRIDGE.format("br0"))
    for command in ("create web1 --address 192.168.122.9/24", "set web1 meta.secret=ours"):
        agent.settings |= SETTINGS
        agent.host.run(agent.tool_argv("instance", *command.split()))
    agent.start()
    far_agent.start(SETTINGS | {"metadata.instance_dir": agent.instance_dir})
    guest = libvirt.start("web1")
    assert guest.wait_for("uuid", uuid)["meta"] == {"role": "web", "secret": "ours"}
    assert not far_agent.tool("status").returncode

    libvirt.virsh("migrate", "--live", "--p2p", "--tunnelled", "--undefinesource", "web1", far.uri)
    assert libvirt.virsh("list", "--all", "--name") == ""
    guest = far.console("web1")
    seen = guest.ask()  # with no second try
    assert (seen.get("uuid"), seen.get("meta")) == (uuid, {"role": "web", "secret": "ours"})
    assert "lease of 192.168.122.9 obtained" in lease(guest)
    wait(lambda: not agent.listed(), "the first host to forget the guest")
    assert not agent.tool("status").returncode and not far_agent.tool("status").returncode


def test_a_domain_that_starts_with_no_agent_reaches_nobody_and_is_then_served(libvirt, agent, host):
    lan = Lan(host)
    direct = f"<source dev='{lan.add_lower()}' mode='bridge'/><model type='virtio'/>"
    nics = ON_BRIDGE.format(lan.add_bridge()), f"<interface type='direct'>{direct}</interface>"
    uuid = libvirt.define("web1", *nics)
    agent.start(SETTINGS)
    wait(lambda: "hook egress" in host.run("nft list ruleset"), "the fence on the lower link")
    agent.stop()
    guest = libvirt.start("web1")
    for nic in ("eth0", "eth1"):
        guest.run(
            f"""ip link set {nic} up; ip address add 10.0.0.9/24 dev {nic}
            ping -c 1 -I {nic} 10.0.0.1; arping -c 1 -w 1 -I {nic} 169.254.169.254
            ip route replace 169.254.169.254 via 10.0.0.1 dev {nic}; ping -c 1 -W 1 169.254.169.254
            ip address flush dev {nic}""".replace("\n", ";")
        )
    senders = {frame[6:12].hex(":") for frame in lan.frames()}
    assert set(guest.run("cat /sys/class/net/eth*/address").split()) <= senders
    agent.start()
    for nic in ("eth0", "eth1"):
        guest.wait_for("uuid", uuid, nic)
    assert lan.metadata_frames() == []
    lan.close()
