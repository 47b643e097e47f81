"""A physical network that captures what the host sends, and guests on taps and macvtaps."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import select
import socket
import struct
import threading
from collections.abc import Iterator
from typing import Any

from ovn_metadata.host.kernel import netlink
from ovn_metadata.macvtap import device
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.machine import SandboxError
from ovn_metadata.sandbox.ports import Port

_ETH_P_ALL, _SO_RCVBUFFORCE, _TUNSETIFF, _PLAIN_TAP = 3, 33, 0x400454CA, 0x1002
MAX_FRAME = 65600

_serials = itertools.count()


class Lan:
    """A switch outside the host. `station` is a machine on it, and its router, at 10.0.0.1."""

    def __init__(self, host: Host, name: str = "") -> None:
        self.host = host
        self.station = Guest(Port(["10.0.0.1/24", "fd00::1/64"]), name)
        # A real switch passes on a frame whatever is in it.
        self.station.run(f"""
            ip link add eth0 address {self.station.mac} type bridge mcast_snooping 0
            for check in /proc/sys/net/bridge/bridge-nf-call-*; do
                [ ! -e $check ] || echo 0 >$check
            done""")
        self.station.configure()
        with self.station.inside():
            self._capture = socket.socket(
                socket.AF_PACKET, socket.SOCK_RAW, socket.htons(_ETH_P_ALL)
            )
        self._capture.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 64 << 20)
        self._capture.setblocking(False)
        self._frames: list[bytes] = []

    def add_lower(self, *, hairpin: bool = False) -> str:
        """Cable one more of the host's NICs to the switch, and return its name."""
        name = f"eth{next(_serials)}"
        self.host.run(
            f"ip link add {name} up type veth peer name to-{name} netns {self.station.name}"
        )
        self.station.run(f"""
            ip link set to-{name} master eth0 up
            ip link set to-{name} type bridge_slave hairpin {"on" if hairpin else "off"}
            ethtool -K eth0 tx off""")
        return name

    def add_bridge(self) -> str:
        """Make a Linux bridge on the host with one such NIC, and return its name."""
        lower = self.add_lower()
        name = lower.replace("eth", "br")
        self.host.run(f"""ip link add {name} up type bridge mcast_snooping 0
                          ip link set {lower} master {name}""")
        return name

    def frames(self) -> list[bytes]:
        """Return every frame that the host has put on the wire, less its outer VLAN tag."""
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, (port, _, kind, *_) = self._capture.recvfrom(MAX_FRAME)
                if port.startswith("to-") and kind != socket.PACKET_OUTGOING:
                    self._frames.append(frame)
        return list(self._frames)

    def metadata_frames(self) -> list[bytes]:
        """Return those that have a metadata address anywhere in them. Both end in these bytes."""
        return [frame for frame in self.frames() if socket.inet_aton(METADATA_IPV4) in frame]

    def close(self) -> None:
        self._capture.close()


def _open_tap(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TAP))
    return descriptor


class EmulatedGuest(Guest):
    """Its eth0 is a tap device. A thread copies frames to and from the host, as QEMU would."""

    def __init__(self, port: Port, name: str = "", next_hop: str | None = "") -> None:
        super().__init__(port, name, next_hop)
        with self.inside():
            self._own = _open_tap("eth0")
        self.run(["ip", "link", "set", "eth0", "address", self.mac])
        self.configure()
        self._attached = contextlib.ExitStack()

    def instance_file(self, **nic: object) -> dict[str, Any]:
        nic |= {"mac": self.mac, "addresses": self.port.cidrs}
        return {"id": self.instance, "name": self.name, "project": self.project, "nics": [nic]}

    def _connect(self, queue: int) -> None:
        stopped, stop = os.pipe()
        thread = threading.Thread(target=self._copy, args=[queue, stopped], daemon=True)
        thread.start()
        for descriptor in (queue, stopped):
            self._attached.callback(os.close, descriptor)
        self._attached.callback(thread.join)
        self._attached.callback(os.close, stop)

    def detach(self) -> None:
        self._attached.close()

    def close(self) -> None:
        self.detach()
        os.close(self._own)

    def _copy(self, queue: int, stopped: int) -> None:
        peers, poller = {queue: self._own, self._own: queue}, select.poll()
        for descriptor in (*peers, stopped):
            poller.register(descriptor, select.POLLIN)
        while True:
            for ready, events in poller.poll():
                if ready == stopped:
                    return
                if not events & select.POLLIN:  # its link has been deleted
                    poller.unregister(ready)
                    continue
                with contextlib.suppress(OSError):  # a link that is down loses frames
                    os.write(peers[ready], os.read(ready, MAX_FRAME))


class TapGuest(EmulatedGuest):
    """A guest on a tap."""

    def attach(self, host: Host, bridge: str = "") -> None:
        with self.booting(host, bridge):
            pass

    @contextlib.contextmanager
    def booting(self, host: Host, bridge: str = "") -> Iterator[None]:
        """Make the tap as libvirt does: it has a MAC like the guest's, and goes with `detach`.

        The guest's frames pass once the block has ended.
        """
        self.detach()
        queue = _open_tap(self.tap)
        try:
            master = ["master", bridge] if bridge else []
            host.run(["ip", "link", "set", self.tap, "address", f"fe{self.mac[2:]}", *master, "up"])
            yield
        finally:
            self._connect(queue)


class MacvtapGuest(EmulatedGuest):
    """A guest on a macvtap link."""

    def attach(self, name: str) -> None:
        """Hold the macvtap link `name` open, in place of any other."""
        self.detach()
        with netlink.Socket() as route:
            if not (link := route.link(name)):
                raise SandboxError(f"there is no link {name}")
        self.tap = name
        [queue] = device.open_queues(link, 1, vnet_header=False)
        self._connect(queue)
