"""The unit's hardening and the proxy's confinement leave room for all that the agent does."""

from tests.system.systemd import debian, every_datapath
from tests.system.systemd.hypervisor import UNIT
from tests.system.systemd.manual_steps import CONFIG

DOMAIN = """<domain type='qemu'><name>web2</name><memory unit='MiB'>64</memory>
    <os><type>hvm</type></os></domain>"""


def test_a_guest_is_served_on_each_datapath(host, operator):
    host.run(f"apt install /out/*.deb; cp {CONFIG} /root/default.conf")
    script = "/out/clone/tests/system/systemd/every_datapath.py"
    served = host.run(["python3", script, "netdev"], timeout_s=240)
    assert served.splitlines() == every_datapath.expected()


def test_libvirt_is_followed_from_the_boot_on(host, operator):
    host.run(f"""apt install {debian.LIBVIRT}
        systemctl stop {UNIT} guest-tap guest-macvtap; ovn-metadata cleanup
        rm /var/lib/ovn-metadata/instances/*; cat /root/default.conf >{CONFIG}
        ovn-metadata install --libvirt; systemctl enable {UNIT}""")
    host.halt()
    host.boot()
    host.wait_for("ovn-metadata status")
    assert operator.checks() == (0, {})
    host.run("virsh define /dev/stdin", DOMAIN)
    host.wait_for("ovn-metadata instance list | grep web2")
    host.run("ovn-metadata status")
    assert (host.show("ActiveState"), host.show("NRestarts")) == ("active", "0")
    assert host.journal("--boot", "--priority=warning", f"--identifier={UNIT}") == ""


def test_taps_are_fenced_at_boot_even_if_the_agent_cannot_start(host):
    host.run(f"echo '[metadata' >>{CONFIG}")
    host.halt()
    host.boot()
    assert host.show("ActiveState") == "failed"
    assert '"vnet*"' in host.run("nft list ruleset bridge")
    started = "systemctl show --value --property=ExecMainStartTimestampMonotonic libvirtd"
    assert int(host.show("InactiveEnterTimestampMonotonic")) <= int(host.run(started))
