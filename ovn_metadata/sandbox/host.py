"""A hypervisor, with or without Open vSwitch."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ovn_metadata.sandbox.database import Database
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.machine import TIMEOUT_S, Daemon, Machine
from ovn_metadata.sandbox.ports import Port, new_id

FIRST_HOST_IP = "198.51.100.1"  # where further hosts reach the first, and so Nova
DATAPATH_TYPE = os.environ.get("SANDBOX_OVS_DATAPATH", "netdev")  # "system" needs the kernel module


class Host(Machine):
    """A hypervisor. Number 1 is the sandbox's own namespaces, where the caller runs too.

    Each further one has its own network, /sys, /run/netns and /run/openvswitch, and a management
    link to the first.
    """

    ovsdb: Database  # these three exist once they have been started
    vswitchd: Daemon
    controller: Daemon

    def __init__(self, number: int = 1) -> None:
        super().__init__(f"hv{number}", [], f"/proc/{os.getpid()}/ns/net")
        self.number, self.chassis = number, new_id()
        self.root = Path("/")  # where the caller finds this host's files
        self.settings: dict[str, object] = {}  # the options that an agent needs on this host
        self.names_instances = True  # whether `plug` says whom it plugs in
        if number > 1:
            self._separate()

    def _separate(self) -> None:
        done = self.directory / "separate"
        script = f"""umount --lazy /run/netns
            mount -t tmpfs -o mode=755 tmpfs /run/netns; mount --make-shared /run/netns
            mount -t tmpfs -o mode=755 tmpfs /run/openvswitch; mount -t sysfs sysfs /sys
            touch {done}; exec sleep infinity"""
        command = ["unshare", "--net", "--mount", "sh", "-ec", script]
        holder = self.spawn("namespaces", command, done.exists)
        ip = f"198.51.100.{self.number}"
        self.run(f"""ip link add to-{self.name} up type veth peer name mgmt netns {holder.pid}
                     ip address add {FIRST_HOST_IP} peer {ip} dev to-{self.name}""")
        self.prefix = ["nsenter", f"--target={holder.pid}", "--net", "--mount", "--root", "--wd"]
        self.netns, self.root = f"/proc/{holder.pid}/ns/net", Path(f"/proc/{holder.pid}/root")
        self.run(f"""ip link set lo up; ip link set mgmt up
                     ip address add {ip} peer {FIRST_HOST_IP} dev mgmt""")
        self.settings["nova_metadata_host"] = FIRST_HOST_IP

    def start_ovs(self) -> None:
        """Start ovsdb-server and ovs-vswitchd."""
        socket = Path("/run/openvswitch/db.sock")
        self.ovsdb = Database(
            self, "ovsdb", "Open_vSwitch", self.directory / "db.sock", f"--remote=punix:{socket}"
        )
        self.ovsdb.start()
        self.vsctl("--no-wait", "init")
        flags = ["--pidfile", *["--disable-system"] * (DATAPATH_TYPE == "netdev")]
        self.vswitchd = self.spawn("ovs-vswitchd", ["ovs-vswitchd", f"unix:{socket}", *flags])
        self.settings["ovs.ovsdb_connection"] = f"unix:{socket}"

    def vsctl(self, *arguments: str) -> str:
        return self.run(["ovs-vsctl", f"--timeout={TIMEOUT_S}", *arguments])

    def add_guest(self, port: Port, name: str = "", next_hop: str | None = "") -> Guest:
        """Return a guest that is not plugged into any bridge yet."""
        guest = Guest(port, name, next_hop)
        self.cable(guest)
        return guest

    def cable(self, guest: Guest, nic: str = "eth0") -> None:
        """Give `guest` a NIC: a veth pair, whose end on this host is `guest.tap`."""
        mtu = guest.port.network.mtu if guest.port.network else 1500
        with open(guest.netns) as namespace:
            self.run(f"""ip link add {guest.tap} up mtu {mtu} type veth peer name {nic} \
                address {guest.mac} mtu {mtu} netns /proc/{os.getpid()}/fd/{namespace.fileno()}""")
        if nic == "eth0":
            guest.configure()

    def plug(self, *guests: Guest, bridge: str = "br-int") -> None:
        """Add guests to a bridge in one transaction, and write the keys that libvirt writes."""
        arguments = []
        for guest in guests:
            keys = {"iface-id": guest.port.name, "attached-mac": guest.mac}
            keys |= {"vm-id": guest.instance} if self.names_instances else {}
            arguments += ["--", "--may-exist", "add-port", bridge, guest.tap]
            arguments += ["--", "set", "Interface", guest.tap, "external_ids:iface-status=active"]
            arguments += [f"external_ids:{key}={json.dumps(text)}" for key, text in keys.items()]
        self.vsctl(*arguments)

    def links(self, namespace: str = "") -> dict[str, Any]:
        """Return what `ip address` says of each link, on the host or in one of its namespaces."""
        where = ["-netns", namespace] if namespace else []
        listing = json.loads(self.run(["ip", *where, "-json", "-details", "address"]))
        return {link["ifname"]: link for link in listing}
