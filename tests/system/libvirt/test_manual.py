"""docs/libvirt.md, from nothing to a login, with a guest that runs real cloud-init and sshd."""

import configparser
import shlex
from pathlib import Path

import pytest

from ovn_metadata.sandbox.machine import Daemon
from tests import manual
from tests.functional.test_service import AS_AGENT, UNIT
from tests.system.libvirt import image
from tests.system.libvirt.conftest import BOOT, IMAGES, PAGE

CLOUD_IMAGE = IMAGES / "debian-12-genericcloud-amd64.qcow2"
# The machine may have no KVM, and our disk has no boot loader.
DIFFERENCES = f"""
    sudo() {{ "$@"; }}
    virt-install() {{
        command virt-install "$@" --virt-type qemu --serial file,path=/run/sandbox/hv1/guest.log \
            --boot 'kernel={BOOT["kernel"]},initrd={BOOT["initrd"]},kernel_args={BOOT["cmdline"]}'
    }}
    ssh() {{ command ssh "$@" 'hostname; cat /var/lib/cloud/data/instance-id'; }}
"""


@pytest.mark.timeout(900)
def test_from_nothing_to_a_login(libvirt, host, need):
    need("ssh", "qemu-img", "sudo", "systemd-sysusers", "haproxy")
    host.run(f"""cp --sparse=always {image.DISK} {IMAGES}/debian.img
        qemu-img create -f qcow2 -F raw -b {IMAGES}/debian.img {CLOUD_IMAGE}
        mkdir -p /run/home/.ssh; ssh-keygen -q -t ed25519 -N '' -f /run/home/.ssh/id_ed25519
        sed -i '/^root:/s|:/root:|:/run/home:|' /etc/passwd""")
    script = "".join(manual.blocks(PAGE, "console")[:3]).replace("\n$ ", "\n").removeprefix("$ ")
    before, after = script.split("sudo systemctl enable --now ovn-metadata-agent\n")

    def follow(commands):
        shell = ["env", "HOME=/run/home", "bash", "-euo", "pipefail", "-c"]
        return host.run([*shell, DIFFERENCES + commands], timeout_s=800)

    follow(before)
    unit = configparser.RawConfigParser()
    unit.read(UNIT)
    Daemon(host, "agent", [*AS_AGENT, *shlex.split(unit["Service"]["ExecStart"])]).start()
    logged_in = follow(after)

    assert logged_in.splitlines()[-2:] == ["web1", libvirt.virsh("domuuid", "web1")]
    assert "ssh-ed25519" in Path("/run/home/.ssh/known_hosts").read_text()
    assert not list(Path("/var/lib/ovn-metadata/instances").glob("*.yaml"))
    follow("ovn-metadata status; ovn-metadata explain web1")
