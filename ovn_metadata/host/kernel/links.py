"""Links and their settings, in the namespace of the calling thread. Anyone may read them.

Each `ensure_` function changes only what differs, and returns whether anything did.
"""

from __future__ import annotations

import array
import fcntl
import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple

# The alias of a macvtap link that we made, followed by its instance's id. 1 is the version.
NIC_MARK = "ovn-metadata:1:instance:"

LOOPBACK = 1  # its index in every namespace
_SIOCETHTOOL, _ETHTOOL_GTXCSUM, _ETHTOOL_STXCSUM = 0x8946, 0x16, 0x17


class Link(NamedTuple):
    ifindex: int
    name: str
    kind: str
    mac: str
    mtu: int
    up: bool
    has_carrier: bool
    alias: str
    group: int
    master: int
    lower: int  # or a veth's peer; 0 if there is none
    peer_nsid: int | None  # the namespace in which `lower` is an index, if it is another
    mode: str  # of a macvtap or a macvlan

    @property
    def veth_peer(self) -> int:
        return self.lower if self.kind == "veth" else 0

    @property
    def lower_is_elsewhere(self) -> bool:
        return self.peer_nsid is not None

    @property
    def instance(self) -> str:
        """The instance that `ovn-metadata macvtap` made this link for, if it did."""
        is_marked = self.kind == "macvtap" and self.alias.startswith(NIC_MARK)
        return self.alias.removeprefix(NIC_MARK) if is_marked else ""

    def is_on(self, other: Link) -> bool:
        return self.lower == other.ifindex != self.ifindex and not self.lower_is_elsewhere


def ensure_sysctls(values: Mapping[str, int]) -> bool:
    """Set files below /proc/sys/net. Those of IPv6 are missing if a link or host has none."""
    changed = False
    for name, value in values.items():
        try:
            with open(f"/proc/sys/net/{name}", "r+b", buffering=0) as file:
                if int(file.read(32)) != value:
                    file.seek(0)
                    file.write(b"%d" % value)
                    changed = True
        except FileNotFoundError:
            if not name.startswith("ipv6/"):
                raise
    return changed


def has_ipv6(name: str) -> bool:
    """A link has none below an MTU of 1280, nor on a host that has turned it off."""
    try:
        with open(f"/proc/sys/net/ipv6/conf/{name}/disable_ipv6", "rb") as file:
            return not int(file.read())
    except FileNotFoundError:
        return False


def ensure_own_checksums(name: str) -> bool:
    """Turn transmit checksum offload off: OVS's userspace datapath would not complete them."""

    def ethtool(command: int) -> int:
        value = array.array("I", [command, 0])
        fcntl.ioctl(
            handle, _SIOCETHTOOL, struct.pack("16sP16x", name.encode(), value.buffer_info()[0])
        )
        return value[1]

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        offloaded = ethtool(_ETHTOOL_GTXCSUM)
        if offloaded:
            ethtool(_ETHTOOL_STXCSUM)
    return bool(offloaded)
