"""A guest that moves between hypervisors, in the steps that Neutron and QEMU take."""

from __future__ import annotations

import socket

from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.ports import Port

_RARP_REQUEST = bytes.fromhex("80350001080006040003")


class MovableGuest(Guest):
    """A guest whose eth0 is a bridge, with a leg to each host that has plugged it in."""

    def __init__(self, port: Port, host: Host, name: str = "", next_hop: str = "") -> None:
        super().__init__(port, name, next_hop)
        self.host = host
        self.run(f"ip link add eth0 address {self.mac} type bridge")
        self.configure()
        self.bind(host)
        self.plug(host)
        self.resume(host)

    def bind(self, *hosts: Host) -> None:
        """Request the port's chassis. With two, the second takes over at the guest's RARP."""
        options = ["requested-chassis=" + ",".join(host.chassis for host in hosts)]
        options += ["activation-strategy=rarp"] if hosts[1:] else []
        self.host.run(["ovn-nbctl", "lsp-set-options", self.port.name, *options])

    def plug(self, host: Host) -> None:
        host.cable(self, host.name)
        self.run(
            f"ethtool -K {host.name} tx off; ip link set {host.name} addrgenmode none arp off up"
        )
        host.plug(self)

    def unplug(self, host: Host) -> None:
        host.vsctl("del-port", self.tap)
        self.run(f"ip link del {host.name}")

    def resume(self, host: Host) -> None:
        """Run on `host` from now on, with the same neighbour cache, and send QEMU's RARP."""
        self.run(f"ip link set {self.host.name} nomaster; ip link set {host.name} master eth0")
        self.host, mac = host, bytes.fromhex(self.mac.replace(":", ""))
        frame = b"\xff" * 6 + mac + _RARP_REQUEST + (mac + bytes(4)) * 2
        with self.inside(), socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
            wire.sendto(frame.ljust(60, b"\0"), (host.name, 0))
