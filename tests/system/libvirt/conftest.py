"""Real libvirtd, with its system bus and polkit, on private copies of /etc and parts of /var."""

import contextlib
import json
import os
import select
import shlex
import stat
import time
import tty
import uuid
from pathlib import Path
from xml.etree import ElementTree

import pytest

from ovn_metadata.host.kernel import netlink
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.guest import META_DATA
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import watcher
from tests import manual
from tests.functional.agent.test_service import open_the_way_to_our_code
from tests.system.libvirt import image
from tests.system.qemu.image import INITRD, KERNEL

PAGE = manual.ROOT / "docs/libvirt.md"
URI = "qemu:///system"
IMAGES = Path("/var/lib/libvirt/images")
BOOT = {
    "kernel": f"{IMAGES}/vmlinuz",
    "initrd": f"{IMAGES}/initrd",
    "cmdline": "console=ttyS0 quiet no_timer_check mitigations=off",
}
BOOT_S = 180  # under emulation, on a busy machine


def _make_macvtap_nodes(listener):
    """The kernel does this in the machine's /dev, which the sandbox hides."""
    listener.take()
    for number in Path("/sys/class/net").glob("*/macvtap/tap*/dev"):
        with contextlib.suppress(OSError):
            device = os.makedev(*map(int, number.read_text().split(":")))
            os.mknod(f"/dev/{number.parent.name}", stat.S_IFCHR | 0o600, device)


class Libvirt:
    """libvirtd on a host. That of a further host has the first one's /etc and images."""

    def __init__(self, host):
        self.host, self.consoles = host, []
        self.uri = f"qemu+unix:///system?socket={host.root / 'run/libvirt/libvirt-sock'}"
        (self._prepare_first if host.number == 1 else self._prepare_further)()
        host.spawn(
            "virtlogd",
            f"exec virtlogd -p {host.directory}/virtlogd.pid",
            (host.root / "run/libvirt/virtlogd-sock").exists,
        )
        start = f"hostname {host.name}; exec libvirtd -p {host.directory}/libvirtd.pid"
        self.daemon = host.spawn(
            "libvirtd",
            ["unshare", "--uts", "sh", "-ec", start],
            lambda: not host.attempt(["virsh", "-c", URI, "uri"]).returncode,
        )
        if host.number == 1:
            self.virsh("net-start", "default")

    def _prepare_first(self):
        open_the_way_to_our_code(self.host)
        self.host.run(f"""cp -a /etc /run/etc; mount --bind /run/etc /etc
            find /etc -depth -path '*ovn-metadata*' -delete
            rm -rf /etc/libvirt/hooks /etc/libvirt/qemu/*.xml /etc/libvirt/qemu/networks/autostart/*
            printf '127.0.0.1 %s\\n' $(uname -n) hv1 hv2 >>/etc/hosts
            cp -a /var/lib/usbutils /run  # virt-install needs it
            for each in lib log cache; do mount -t tmpfs -o mode=755 tmpfs /var/$each; done
            mv /run/usbutils /var/lib
            # libvirt would trip over the machine's control groups and /dev, which are hidden here.
            printf '%s = []\\n' cgroup_controllers namespaces >>/etc/libvirt/qemu.conf
            rm -f /dev/kvm  # the sandbox's copy; the guests are emulated on every machine
            mkdir -p {IMAGES} /run/dbus /run/initrd /var/lib/polkit-1
            cp {KERNEL} {BOOT["kernel"]}
            install {Path(__file__).with_name("init")} /run/initrd
            cd /run/initrd
            echo init | busybox cpio -o -H newc | cat {INITRD} - >{BOOT["initrd"]}""")
        bus = ["dbus-daemon", "--system", "--nofork", "--nopidfile", "--nosyslog"]
        self.host.spawn("dbus", bus, Path("/run/dbus/system_bus_socket").exists)

    def _prepare_further(self):
        self.host.run(f"""cp -a /etc/libvirt {self.host.directory}; cd /etc
            mount --bind {self.host.directory}/libvirt libvirt; rm -f libvirt/qemu/*.xml
            echo 'host_uuid = "{uuid.uuid4()}"' >>libvirt/libvirtd.conf
            for each in /run/libvirt /var/lib/libvirt/qemu /var/log/libvirt; do
                mkdir -p $each; mount -t tmpfs -o mode=755 tmpfs $each
            done""")

    def virsh(self, *arguments, stdin=""):
        return self.host.run(["virsh", "--connect", URI, *arguments], stdin, BOOT_S)

    def define(self, name, *interfaces, keys=None, smbios=True):
        """Define the manual's domain, made small and diskless, and return its UUID."""
        [text] = [each for each in manual.blocks(PAGE, "xml") if each.startswith("<domain")]
        root = ElementTree.fromstring(text)
        root.set("type", "qemu")
        root.find("name").text, root.find("memory").text = name, "160"
        for tag, value in BOOT.items():
            ElementTree.SubElement(root.find("os"), tag).text = value
        if keys is not None:
            root.find("metadata/*").text = keys
        if not smbios:
            root.remove(root.find("sysinfo"))
            root.find("os").remove(root.find("os/smbios"))
        devices = root.find("devices")
        for each in devices.findall("disk") + (devices.findall("interface") if interfaces else []):
            devices.remove(each)
        for each in devices.findall("interface"):
            each.remove(each.find("mac"))  # several domains may run at once
        devices.extend(map(ElementTree.fromstring, interfaces))
        self.virsh("define", "--validate", "/dev/stdin", stdin=ElementTree.tostring(root).decode())
        return self.virsh("domuuid", name)

    def start(self, name):
        self.virsh("start", name)
        return self.console(name)

    def console(self, name):
        console = os.open(self.virsh("ttyconsole", name), os.O_RDWR | os.O_NOCTTY)
        self.consoles.append(console)
        tty.setraw(console)
        return Guest(name, console)


class Guest:
    """A Linux kernel and busybox, reached by the serial port."""

    def __init__(self, name, console):
        self.name, self._console, self._is_up = name, console, False

    def run(self, script):
        if not self._is_up:
            self._is_up = wait(lambda: self._try("", 2) is not None, f"{self.name} to boot", BOOT_S)
        output = self._try(script, 45)
        assert output is not None, f"{self.name} did not finish {script!r}: {self._seen[-2000:]!r}"
        return output

    def _try(self, script, timeout_s):
        mark, self._seen = uuid.uuid4().hex[:8], ""
        line = f"\necho begin''{mark}; sh -c {shlex.quote(script)} 2>&1; echo end''{mark}\n"
        os.write(self._console, line.encode())
        deadline = time.monotonic() + timeout_s
        while f"end{mark}" not in self._seen:
            if not select.select([self._console], [], [], max(0, deadline - time.monotonic()))[0]:
                return None
            self._seen += os.read(self._console, 4096).decode(errors="replace")
        return self._seen.partition(f"begin{mark}")[2].partition(f"end{mark}")[0].strip()

    def ask(self, nic="eth0", *, v6=False):
        """Return meta_data.json, or wget's complaint. Every guest has the same address."""
        address = f"[{METADATA_IPV6}%{nic}]" if v6 else METADATA_IPV4
        reply = self.run(
            f"ip link set {nic} up; ip address replace 192.168.122.9/24 dev {nic}; "
            f"ip route replace {METADATA_IPV4} dev {nic}; "
            f"timeout 20 wget -q -O- http://{address}{META_DATA}"
        )
        return json.loads(reply) if reply.startswith("{") else {"complaint": reply}

    def wait_for(self, key, value, nic="eth0", **options):
        """Return the first meta_data.json in which `key` holds `value`."""
        last = {}

        def matches():
            nonlocal last
            last = self.ask(nic, **options)
            return value in str(last.get(key, ""))

        try:
            wait(matches, f"{self.name} to see {value!r} in {key}", 60)
        except Exception as error:
            raise AssertionError(f"{error}; it saw {last}") from None
        return last


@pytest.fixture
def libvirt(host, need):
    need("libvirtd", "virt-install", "dnsmasq", "dbus-daemon", "qemu-system-x86_64", "busybox")
    if not (INITRD.exists() and image.DISK.exists()):
        pytest.skip("there is no guest image; run 'tox -e libvirt'")
    made, events = Libvirt(host), netlink.Events()
    (nodes := watcher.Task(lambda: _make_macvtap_nodes(events))).follow(events.fileno())
    yield made
    nodes.close()  # or it would bring a thread of this sandbox into the next test's pool
    for console in made.consoles:
        os.close(console)
