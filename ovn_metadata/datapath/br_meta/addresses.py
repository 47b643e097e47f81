"""Meta IPs and MACs. A port's key is the last 16 bits of all three, so flows can compute them."""

from __future__ import annotations

import ipaddress

from ovn_metadata.config import Flow
from ovn_metadata.errors import InputError
from ovn_metadata.model import is_unicast

IPV6_PREFIX = "fe80:ffff:a9fe:a9fe::"

# The kernel takes no packet from these, or they would hide the metadata address.
_UNUSABLE = ["0.0.0.0/8", "127.0.0.0/8", "169.254.169.254/32", "224.0.0.0/3"]


class MetaRange:
    """The range of Meta IPs. Its first host is the listener's next hop; its last is not used."""

    def __init__(self, flow: Flow) -> None:
        network = ipaddress.IPv4Network(flow.provider_cidr)
        if network.prefixlen > 30:
            raise InputError(
                f"[flow] provider_cidr: {network} has no room for a port; use /30 or a larger range"
            )
        for unusable in _UNUSABLE:
            if network.overlaps(ipaddress.IPv4Network(unusable)):
                raise InputError(f"[flow] provider_cidr: {network} must not overlap {unusable}")
        if not is_unicast(flow.provider_base_mac) or flow.provider_base_mac[:11] == "00:00:00:00":
            raise InputError(
                f"[flow] provider_base_mac: {flow.provider_base_mac} is not a unicast address"
            )
        self.network = next(network.subnets(new_prefix=max(network.prefixlen, 16)))
        self._ip_prefix = str(self.network.network_address).rsplit(".", 2)[0]
        self._mac_prefix = flow.provider_base_mac[:11]
        first = int(self.network.network_address) & 0xFFFF
        self.keys = range(first + 2, first + self.network.num_addresses - 1)
        self.next_hop_ipv4, self.next_hop_ipv6 = self.ipv4(first + 1), self.ipv6(1)
        self.next_hop_mac, self.listener_mac = self.mac(0), self.mac(1)

    def __str__(self) -> str:
        return f"{self.network},{self.next_hop_mac}"

    def ipv4(self, key: int) -> str:
        return f"{self._ip_prefix}.{key >> 8}.{key & 0xFF}"

    def ipv6(self, key: int) -> str:
        return f"{IPV6_PREFIX}{key:x}" if key else IPV6_PREFIX

    def ips(self, key: int) -> tuple[str, str]:
        return self.ipv4(key), self.ipv6(key)

    def mac(self, key: int) -> str:
        return f"{self._mac_prefix}:{key >> 8:02x}:{key & 0xFF:02x}"

    def key_of(self, ip: str) -> int | None:
        """Return the key of a Meta IP, or None for any other text."""
        try:
            key = int(ipaddress.ip_address(ip)) & 0xFFFF
        except ValueError:
            return None
        return key if key in self.keys and ip in self.ips(key) else None
