"""The nftables rules inside the macvtap namespace, which make a packet's device its identity.

On the way in, a packet's source becomes an address that stands for the NIC, and its destination
what the guest gave as its source. The reply carries both back, so undoing that needs no state.
"""

from __future__ import annotations

import hashlib
import ipaddress
import re
import socket
import struct
from typing import NamedTuple

from ovn_metadata.host import programs
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6

SERVER_MAC = "02:00:a9:fe:a9:fe"
SWAPPED_MARK = 1  # only a packet with this mark is delivered to haproxy
SOLICITATIONS_PER_S = 10  # each may cost an entry in the neighbour table, which the host shares

_IPV4_IDENTITIES = ipaddress.ip_network("240.0.0.0/4")
_IPV6_IDENTITIES = ipaddress.ip_network("fe80:ffff:a9fe:a9fe::/64")
MAX_INDEX = _IPV4_IDENTITIES.num_addresses - 2

_NETLINK_NETFILTER, _GET_GENERATION, _NLM_F_REQUEST = 12, 10 << 8 | 16, 1


def identities(index: int) -> tuple[str, str]:
    """Return the addresses that stand for the macvtap link with this index."""
    return str(_IPV4_IDENTITIES[index]), str(_IPV6_IDENTITIES[index])


class Table(NamedTuple):
    name: str
    chain: str
    rules: tuple[str, ...]

    @property
    def labels(self) -> list[str]:
        """nft does not print a rule as it was given, so each is known again by its comment."""
        return [
            hashlib.sha256(f"{self.chain} {rule}".encode()).hexdigest()[:12] for rule in self.rules
        ]


REPLIES = Table(
    "inet replies",
    "type filter hook postrouting priority 0",
    tuple(
        f"{ip} daddr {block} tcp sport 80 {ip} daddr set {ip} saddr {ip} saddr set {address}"
        for ip, block, address in [
            ("ip", _IPV4_IDENTITIES, METADATA_IPV4),
            ("ip6", _IPV6_IDENTITIES, METADATA_IPV6),
        ]
    ),
)


def requests(link: str, index: int, mac: str) -> Table:
    """Return the table for one NIC, whose frames arrive on `link`."""
    ipv4, ipv6 = identities(index)
    # The guest may have sent it to any next hop's MAC.
    deliver = f"meta pkttype set host meta mark set {SWAPPED_MARK} accept"
    answer = f'ether daddr set {mac} ether saddr set {SERVER_MAC} fwd to "{link}"'
    to_ipv4 = f"ip daddr {METADATA_IPV4} ip frag-off & 0x3fff == 0"
    swap_ipv4, swap_ipv6 = (f"{ip} daddr set {ip} saddr {ip} saddr set" for ip in ("ip", "ip6"))
    return Table(
        f"netdev {link}",
        f'type filter hook ingress device "{link}" priority 0',
        (
            f"{to_ipv4} tcp dport 80 {swap_ipv4} {ipv4} {deliver}",
            f"ip6 daddr {METADATA_IPV6} ip6 nexthdr tcp tcp dport 80 {swap_ipv6} {ipv6} {deliver}",
            f"arp operation request arp daddr ip {METADATA_IPV4} arp operation set reply "
            "arp daddr ether set arp saddr ether arp daddr ip set arp saddr ip "
            f"arp saddr ether set {SERVER_MAC} arp saddr ip set {METADATA_IPV4} {answer}",
            f"icmpv6 type nd-neighbor-solicit limit rate {SOLICITATIONS_PER_S}/second "
            f"burst {2 * SOLICITATIONS_PER_S} packets accept",
            f"{to_ipv4} icmp type echo-request icmp type set echo-reply "
            f"{swap_ipv4} {METADATA_IPV4} {answer}",
            f"ip6 daddr {METADATA_IPV6} ip6 nexthdr icmpv6 icmpv6 type echo-request "
            f"icmpv6 type set echo-reply {swap_ipv6} {METADATA_IPV6} {answer}",
            "drop",
        ),
    )


def load(table: Table) -> None:
    """Put a table in place of any with its name, atomically."""
    rules = (
        f'{rule} comment "{label}"' for rule, label in zip(table.rules, table.labels, strict=True)
    )
    _run(
        _deletion(table.name),
        f"table {table.name} {{",
        "chain metadata {",
        table.chain,
        *rules,
        "}",
        "}",
    )


def delete(link: str) -> None:
    _run(_deletion(f"netdev {link}"))


def labels(family: str = "") -> dict[str, list[str]]:
    """Return, by table, the label of each rule that is there; "" for a rule without one."""
    listing = programs.run("nft", "list", "ruleset", *family.split())
    return {
        name: [
            "".join(re.findall(r'comment "(\w+)"$', rule))
            for rule in re.findall(r"^\t\t(?!type ).+", body, re.MULTILINE)
        ]
        for name, body in re.findall(
            r"^table (\w+ \S+) {(.*?)^}", listing, re.MULTILINE | re.DOTALL
        )
    }


def generation() -> int:
    """Return a number that changes whenever the rules do."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.send(struct.pack("=IHH12x", 20, _GET_GENERATION, _NLM_F_REQUEST))
        return int.from_bytes(netlink.recv(256)[18:20], "big")


def _deletion(table: str) -> str:
    return f"add table {table}\ndelete table {table}"  # adding it first makes this never fail


def _run(*lines: str) -> None:
    programs.run("nft", "-f", "-", stdin="\n".join([*lines, ""]))
