"""docs/libvirt.md, command by command, with guests that run real systemd, cloud-init and sshd."""

import configparser
import shlex
from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import Daemon
from tests import manual
from tests.functional.agent.test_service import AS_AGENT, UNIT
from tests.system.libvirt import image
from tests.system.libvirt.conftest import BOOT, IMAGES, PAGE

pytestmark = pytest.mark.timeout(900)

SET_UP, START, LOG_IN, STATIC = (
    text.replace("\n$ ", "\n").removeprefix("$ ") for text in manual.blocks(PAGE, "console")[:4]
)
CLOUD_IMAGE = IMAGES / "debian-12-genericcloud-amd64.qcow2"
REPORT = """hostname; cat /var/lib/cloud/data/instance-id /proc/1/comm
    sudo cloud-init status --wait --long 2>&1; ip route"""
# The machine may have no KVM, and our disk has no boot loader.
DIFFERENCES = f"""
    sudo() {{ "$@"; }}
    virt-install() {{
        command virt-install "$@" --virt-type qemu --serial file,path=/run/sandbox/hv1/guest.log \
            --boot 'kernel={BOOT["kernel"]},initrd={BOOT["initrd"]},kernel_args={BOOT["cmdline"]}'
    }}
    ssh() {{ command ssh "$@" '{REPORT}'; }}
"""


@pytest.fixture
def follow(libvirt, host, need):
    """Set the host up as the page says. Return a function that runs more of its commands."""
    need("ssh", "qemu-img", "sudo", "systemd-sysusers", "haproxy")
    host.run(f"""cp --sparse=always {image.DISK} {IMAGES}/debian.img
        qemu-img create -f qcow2 -F raw -b {IMAGES}/debian.img {CLOUD_IMAGE}
        mkdir -p /run/home/.ssh; ssh-keygen -q -t ed25519 -N '' -f /run/home/.ssh/id_ed25519
        sed -i '/^root:/s|:/root:|:/run/home:|' /etc/passwd""")

    def run(commands):
        shell = ["env", "HOME=/run/home", "bash", "-euo", "pipefail", "-c"]
        return host.run([*shell, DIFFERENCES + commands], timeout_s=800).splitlines()

    install, enable = SET_UP.splitlines()
    run(install)
    assert enable == "sudo systemctl enable --now ovn-metadata-agent"  # no systemd runs here
    unit = configparser.RawConfigParser()
    unit.read(UNIT)
    agent = host.daemons["agent"] = Daemon(
        host, "agent", [*AS_AGENT, *shlex.split(unit["Service"]["ExecStart"])]
    )
    agent.start()
    return run


def assert_logged_in(lines, libvirt, name):
    start = lines.index(name)
    assert lines[start : start + 3] == [name, libvirt.virsh("domuuid", name), "systemd"]
    assert "status: done" in lines, "\n".join(lines)
    assert "ssh-ed25519" in Path("/run/home/.ssh/known_hosts").read_text()


def test_from_nothing_to_a_login(libvirt, follow):
    assert_logged_in(follow(START + LOG_IN), libvirt, "web1")
    assert not list(Path("/var/lib/ovn-metadata/instances").glob("*.yaml"))
    [address] = follow("ovn-metadata instance wait web1")
    assert f"web1,{address} " in Path("/run/home/.ssh/known_hosts").read_text()  # by its lease
    follow("ovn-metadata status; ovn-metadata explain web1")


def test_a_static_address_on_a_bridge_with_no_dhcp_server(libvirt, host, follow):
    host.run("ip link add br0 up type bridge; ip address add 192.0.2.1/24 dev br0")
    lines = follow(STATIC)
    assert_logged_in(lines, libvirt, "db1")
    assert any(line.startswith("default via 192.0.2.1 ") for line in lines)
    [lease] = [line for line in follow("ovn-metadata explain db1") if "DHCP lease" in line]
    assert "192.0.2.10/24" in lease and "s ago" in lease
