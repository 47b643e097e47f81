"""A physical network, and guests that sit on it through macvtap links, without QEMU."""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import select
import socket
import struct
import threading
from typing import Any

from ovn_metadata.datapath.macvtap import device
from ovn_metadata.host import links, rtnetlink
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.machine import SandboxError
from ovn_metadata.sandbox.ports import Port

_TUNSETIFF, _PLAIN_TAP = 0x400454CA, 0x1002
_ETH_P_ALL, _SO_RCVBUFFORCE = 3, 33
_MAX_FRAME = 65600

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

    def frames(self) -> list[bytes]:
        """Return every frame that the host has put on the wire, less its outer VLAN tag."""
        with contextlib.suppress(BlockingIOError):
            while True:
                frame, (port, _, kind, *_) = self._capture.recvfrom(_MAX_FRAME)
                if port.startswith("to-") and kind != socket.PACKET_OUTGOING:
                    self._frames.append(frame)
        return list(self._frames)

    def metadata_frames(self) -> list[bytes]:
        """Return those that have a metadata address anywhere in them. Both end in these bytes."""
        return [frame for frame in self.frames() if socket.inet_aton(METADATA_IPV4) in frame]

    def close(self) -> None:
        self._capture.close()


class MacvtapGuest(Guest):
    """Its eth0 is a tap device. A thread copies frames to and from the macvtap, as QEMU would."""

    def __init__(self, port: Port, name: str = "", next_hop: str | None = "") -> None:
        super().__init__(port, name, next_hop)
        with self.inside():
            self._own = os.open("/dev/net/tun", os.O_RDWR)
            fcntl.ioctl(self._own, _TUNSETIFF, struct.pack("16sH22x", b"eth0", _PLAIN_TAP))
        self.run(["ip", "link", "set", "eth0", "address", self.mac])
        self.configure()
        self._attached = contextlib.ExitStack()

    def instance_file(self, lower: str, mode: str = "bridge") -> dict[str, Any]:
        return {
            "id": self.instance,
            "name": self.name,
            "project": self.project,
            "nics": [
                {
                    "mac": self.mac,
                    "addresses": self.port.cidrs,
                    "macvtap": {"link": lower, "mode": mode},
                }
            ],
        }

    def attach(self, name: str) -> None:
        """Hold the macvtap link `name` open, in place of any other."""
        self.detach()
        with rtnetlink.session(f"find {name}") as route:
            link = links.get(route, name)
        if not link:
            raise SandboxError(f"there is no link {name}")
        self.tap = name
        [queue] = device.open_queues(link, 1, vnet_header=False)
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
                    os.write(peers[ready], os.read(ready, _MAX_FRAME))
