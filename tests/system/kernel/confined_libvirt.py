"""Runs in the test machine: libvirt under enforcing AppArmor, with its own bandwidth limits.

Each domain stays paused, and a network namespace stands in for its guest: this copies the frames
between that and QEMU's own descriptor of the link.
"""

import contextlib
import ctypes
import fcntl
import os
import re
import struct
import subprocess
import threading
import time
from pathlib import Path

from tests.system.systemd.every_datapath import ask, boot, open_tap, relay, sh, user_data

DOMAIN = """<domain type='qemu'><name>{name}</name><memory unit='MiB'>32</memory>
    <os><type>hvm</type></os><devices><controller type='usb' model='none'/>
    <interface {source}<mac address='{mac}'/><model type='virtio'/>{limit}</interface>
    </devices></domain>"""
LIMIT = "<bandwidth><inbound average='{0}'/><outbound average='{0}'/></bandwidth>"
# By datapath: the interface, and the first three octets of its network.
NETWORKS = {
    "tap": ("type='network'><source network='default'/>", "192.168.122"),
    "macvtap": ("type='direct'><source dev='lower' mode='bridge'/>", "192.168.123"),
}
FILE_KB = 600
FAILED = []
_PIDFD_GETFD, _TUNGETVNETHDRSZ, _TUNSETVNETHDRSZ = 438, 0x800454D7, 0x400454D8


def assert_enforced(pid):
    label = Path(f"/proc/{pid}/attr/current").read_text()
    assert re.fullmatch(r"libvirt\S+ \(enforce\)\n", label), label


def relay_and_close(ends):
    relay(ends)
    for end in ends:  # or the tap would outlive its domain
        os.close(end)


def stand_in(name, mac, network):
    qemu = int(Path(f"/run/libvirt/qemu/{name}.pid").read_text())
    assert_enforced(qemu)
    descriptors = Path(f"/proc/{qemu}/fd").iterdir()
    [number] = [fd.name for fd in descriptors if re.match("/dev/(net/tun|tap)", os.readlink(fd))]
    theirs = ctypes.CDLL(None).syscall(_PIDFD_GETFD, os.pidfd_open(qemu), int(number), 0)
    ours = open_tap(f"{name}-nic")
    fcntl.ioctl(ours, _TUNSETVNETHDRSZ, fcntl.ioctl(theirs, _TUNGETVNETHDRSZ, struct.pack("i", 0)))
    threading.Thread(target=relay_and_close, args=[[ours, theirs]], daemon=True).start()
    boot(name, mac, offloads=True)
    # libvirt brings a macvtap up only when its domain runs.
    sh(f"ip link set $(virsh domiflist {name} | awk 'NR == 3 {{ print $1 }}') up")
    sh(f"""ip -n {name} address add {network}.9/24 dev eth0
        ip netns exec {name} busybox httpd -p 8080 -h /run/www >/dev/null""")


@contextlib.contextmanager
def case(title):
    """Report a failure and go on, since another boot takes minutes."""
    try:
        yield
    except (AssertionError, subprocess.CalledProcessError) as error:
        FAILED.append(title)
        print(f"FAILED: {title}: {error}\n{sh('tc -statistics qdisc; ip -brief link')}", flush=True)


def assert_limited(name, network, kb_per_s):
    for where, server in [(f"ip netns exec {name}", f"{network}.1"), ("", f"{network}.9")]:
        began = time.monotonic()
        sh(f"{where} curl -sSf --connect-timeout 10 -m 120 -o /dev/null http://{server}:8080/file")
        rate = FILE_KB / (time.monotonic() - began)
        print(f"{name}: {rate:.0f} kB/s from {server}, with a limit of {kb_per_s}", flush=True)
        assert rate < 1.6 * kb_per_s if kb_per_s else rate > 400  # a second's worth is a burst


def try_domain(name, mac, kb_per_s):
    """Start with that limit, or with none. Then set another, and take it away."""
    source, network = NETWORKS[name]
    limit = LIMIT.format(kb_per_s) if kb_per_s else ""
    Path("/run/domain.xml").write_text(
        DOMAIN.format(name=name, mac=mac, source=source, limit=limit)
    )
    Path("/run/user-data").write_text(user_data(name))
    sh(f"""virsh define /run/domain.xml; virsh start --paused {name}
        ovn-metadata instance create {name} --user-data /run/user-data""")
    stand_in(name, mac, network)
    for step, now in enumerate([kb_per_s, 100, 0]):
        with case(f"{name} that started with a limit of {kb_per_s}, at {now}"):
            if step:
                sh(f"virsh domiftune {name} {mac} --live --inbound {now} --outbound {now}")
            assert ask(name), "a wrong answer"
            assert_limited(name, network, now)
    sh("ovn-metadata status >&2")


def remove_domain(name):
    sh(f"""set +e; ovn-metadata instance delete {name}; virsh destroy {name}; virsh undefine {name}
        kill $(ip netns pids {name}); ip -n {name} link delete eth0; ip netns delete {name}""")


def main():
    sh(f"""apparmor_parser --replace /etc/apparmor.d/usr.*libvirt*
        systemctl restart libvirtd; virsh net-start default
        ip link add lower up type veth peer name lan; ip link set lan up
        ip address add {NETWORKS["macvtap"][1]}.1/24 dev lan
        mkdir /run/www; head -c {FILE_KB}000 /dev/zero >/run/www/file
        busybox httpd -p 8080 -h /run/www >/dev/null
        ovn-metadata install --libvirt; systemctl start ovn-metadata-agent""")
    assert_enforced(sh("systemctl show --property=MainPID --value libvirtd").strip())
    for number, (name, kb_per_s) in enumerate((name, kb) for kb in (200, 0) for name in NETWORKS):
        with case(f"{name} that starts with a limit of {kb_per_s}"):
            try_domain(name, f"52:54:00:09:01:0{number}", kb_per_s)
        with case(f"removing {name}"):
            remove_domain(name)
    denied = re.findall(r'apparmor="DENIED".*(?:ovn.meta|tap|tun).*', sh("dmesg"))
    assert not denied and not FAILED, (denied, FAILED)


if __name__ == "__main__":
    main()
