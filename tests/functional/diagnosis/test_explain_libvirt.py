"""`explain` on a libvirt host. The library is real, and its test driver stands in for QEMU."""

from ovn_metadata.sandbox.lan import TapGuest
from ovn_metadata.sandbox.ports import Port
from tests.functional.reports import assert_broken, explain, hop, report

ASKS = (
    "<sysinfo type='smbios'><system><entry name='product'>OpenStack Nova</entry></system></sysinfo>"
)
SHUT_OFF = "<runstate xmlns='http://libvirt.org/schemas/domain/test/1.0'>5</runstate>"
BAD_KEYS = "<metadata><instance xmlns='urn:ovn-metadata:instance:1'>id: mine</instance></metadata>"


def network(name, forward):
    dhcp = "<dhcp><range start='10.0.0.2' end='10.0.0.99'/></dhcp>"
    ip = f"<ip address='10.0.0.1' prefix='24'>{dhcp}</ip>"
    return f"<network><name>{name}</name>{forward}<bridge name='br-{name}'/>{ip}</network>"


def domain(number, name, *more, kind="network", source="network='nat'", link="", mac=""):
    target = f"<target dev='{link}'/>" if link else ""
    return f"""<domain type='test'><name>{name}</name><memory>1024</memory>{"".join(more)}
        <uuid>00000000-0000-4000-8000-00000000000{number}</uuid>
        <os><type>hvm</type><smbios mode='{"sysinfo" if ASKS in more else "emulate"}'/></os>
        <devices><interface type='{kind}'><mac address='{mac or f"52:54:00:00:00:0{number}"}'/>
        <source {source}/>{target}</interface></devices></domain>"""


def test_it_says_what_each_domain_lacks(host, agent, need):
    need("virsh", "nft")
    guest = TapGuest(Port(["10.0.0.10/24"], instance="00000000-0000-4000-8000-000000000001"))
    guest.attach(host)
    node = host.directory / "node.xml"
    parts = [
        network("nat", "<forward/>"),
        network("island", ""),
        domain(1, "web1", link=guest.tap, mac=guest.mac),
        domain(2, "off", ASKS, SHUT_OFF),
        domain(3, "direct", ASKS, kind="direct", source="dev='eth0' mode='bridge'"),
        domain(4, "slirp", ASKS, kind="user", source=""),
        domain(5, "alone", ASKS, source="network='island'"),
        domain(6, "odd", ASKS, BAD_KEYS),
        domain(7, "lan", ASKS, kind="bridge", source="bridge='br0'"),
    ]
    node.write_text(f"<node>{''.join(parts)}</node>")
    uri = f"test://{node}"
    agent.start({"metadata.datapaths": "tap", "metadata.backend": "local", "libvirt.uri": uri})
    agent.wait_for(agent.state.agent_control.exists, "the agent to start")

    assert_broken(agent, "web1", "SMBIOS", "virt-xml web1 --edit --xml")
    guest.wait_served()
    for name in ["web1", guest.instance, guest.mac, guest.tap]:
        port = explain(agent, name)
        assert (port["ok"], port["instance"], port["datapath"]) == (True, guest.instance, "tap")
    assert [hop(port, name)["state"] for name in ("SMBIOS", "route")] == ["remark", "ok"]
    assert_broken(agent, "off", "domain", "virsh start off")
    assert_broken(agent, "direct", "binding", "add 'macvtap' to [metadata] datapaths")
    assert_broken(agent, "slirp", "binding", "type user", "config-drive")
    assert_broken(agent, "alone", "route", "isolated", "169.254.169.254/32,10.0.0.1")
    assert_broken(agent, "odd", "domain", "<metadata>", "virsh metadata odd", "--live --config")
    assert "waits for DHCP" in hop(explain(agent, "lan"), "route")["detail"]
    assert "OVN" not in agent.tool("explain", "nonesuch").stdout

    agent.configure({"libvirt.uri": f"qemu+unix:///system?socket={host.directory}/absent"})
    assert_broken(agent, "web1", "libvirt", "cannot read the domains")

    agent.configure({"libvirt.uri": uri})
    agent.stop()
    port = assert_broken(agent, guest.tap, "SMBIOS")
    assert hop(port, "agent")["state"] == "fault"
    guest.close()


def test_it_shows_the_lease_and_takes_the_address_that_wait_printed(host, agent, need):
    need("nft")
    static, roaming = (TapGuest(Port([f"10.0.0.{number}/24"])) for number in (10, 11))
    for name, guest, addresses in [("web1", static, ["10.0.0.10/24"]), ("web2", roaming, [])]:
        guest.attach(host)
        nics = [{"mac": guest.mac, "tap": guest.tap, "addresses": addresses}]
        agent.write_instance(
            {"id": guest.instance, "name": name, "nics": nics, "report_boot": True}
        )
    agent.start({"metadata.datapaths": "tap", "metadata.backend": "local"})
    roaming.wait_served()
    assert "10.0.0.10" in hop(explain(agent, "web1"), "DHCP lease")["detail"]
    assert "no request of this guest has arrived" in agent.tool("explain", "web1").stdout

    form = f"instance_id={roaming.instance}".encode()
    assert roaming.get("/ovn-metadata/boot", method="POST", body=form).status == 200
    address = agent.tool("instance", "wait", "web2").stdout.strip()
    assert (address, explain(agent, address)["instance"]) == (roaming.ip, roaming.instance)
    assert {each["name"] for each in report(agent, "status")[1]["guests"]} == {"web1", "web2"}
    static.close()
    roaming.close()
