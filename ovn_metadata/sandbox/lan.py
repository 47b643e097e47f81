"""A physical network, on which every frame that the host sends is captured."""

from __future__ import annotations

import contextlib
import itertools
import socket

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.ports import Port

_ETH_P_ALL, _SO_RCVBUFFORCE = 3, 33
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
