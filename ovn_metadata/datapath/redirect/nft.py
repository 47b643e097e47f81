"""The nftables rules inside the macvtap namespace, which make a packet's device its identity.

On the way in, a packet's source becomes an address that stands for the NIC, and its destination
what the guest gave as its source. The reply carries both back, so undoing that needs no state.
"""

from __future__ import annotations

import hashlib
import ipaddress
import os
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ovn_metadata.errors import HostError
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.system import programs

SERVER_MAC = "02:00:a9:fe:a9:fe"
SWAPPED_MARK = 1  # only a packet with this mark is delivered to haproxy
SOLICITATIONS_PER_S = 10  # each may cost an entry in the neighbour table, which the host shares

_IPV4_IDENTITIES = ipaddress.ip_network("240.0.0.0/4")
_IPV6_IDENTITIES = ipaddress.ip_network("fe80:ffff:a9fe:a9fe::/64")
MAX_INDEX = _IPV4_IDENTITIES.num_addresses - 2

_NETLINK_NETFILTER, _NLM_F_REQUEST, _NLM_F_DUMP, _ERROR, _DONE = 12, 0x1, 0x300, 2, 3
_GET_RULES, _GET_GENERATION, _RULE_TABLE, _RULE_USER_DATA = 0xA07, 0xA10, 1, 7
_MESSAGE, _ATTRIBUTE = struct.Struct("=IH10x"), struct.Struct("=HH")


def identities(index: int) -> tuple[str, str]:
    """Return the addresses that stand for the macvtap link with this index."""
    return str(_IPV4_IDENTITIES[index]), str(_IPV6_IDENTITIES[index])


class Table(NamedTuple):
    family: str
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
    "inet",
    "replies",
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
        "netdev",
        link,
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
        _deletion(f"{table.family} {table.name}"),
        f"table {table.family} {table.name} {{",
        "chain metadata {",
        table.chain,
        *rules,
        "}",
        "}",
    )


def delete(link: str) -> None:
    _run(_deletion(f"netdev {link}"))


def labels(table: str = "") -> dict[str, list[str]]:
    """Return the label of each rule, by its table's name; "" for a rule without one.

    `nft list` would take seconds for this with a hundred tables.
    """
    name = table.encode() + b"\0"
    wanted = _ATTRIBUTE.pack(4 + len(name), _RULE_TABLE) + name if table else b""
    found: dict[str, list[str]] = {}
    for body in _ask(_GET_RULES, _NLM_F_DUMP, wanted):
        fields = dict(_records(body[4:], _ATTRIBUTE))
        # The user data is a type, a length, and the comment.
        label = fields.get(_RULE_USER_DATA, b"")[2:].partition(b"\0")[0]
        found.setdefault(fields[_RULE_TABLE][:-1].decode(errors="replace"), []).append(
            label.decode(errors="replace")
        )
    return found


def generation() -> int:
    """Return a number that changes whenever the rules do."""
    return int.from_bytes(next(_ask(_GET_GENERATION))[2:4], "big")


def _ask(kind: int, flags: int = 0, attributes: bytes = b"") -> Iterator[bytes]:
    body = bytes(4) + attributes  # for every family
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_NETFILTER) as netlink:
        netlink.send(struct.pack("=IHH8x", 16 + len(body), kind, _NLM_F_REQUEST | flags) + body)
        while True:
            for reply_kind, reply in _records(netlink.recv(1 << 16), _MESSAGE):
                if reply_kind == _DONE:
                    return
                if reply_kind == _ERROR:
                    cause = os.strerror(-struct.unpack_from("=i", reply)[0])
                    raise HostError(f"cannot read the nftables rules: {cause}")
                yield reply


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and their attributes alike start with a length and a type."""
    offset = 0
    while offset < len(data):
        length, kind = header.unpack_from(data, offset)
        yield kind, data[offset + header.size : offset + length]
        offset += (length + 3) & ~3


def _deletion(table: str) -> str:
    return f"add table {table}\ndelete table {table}"  # adding it first makes this never fail


def _run(*lines: str) -> None:
    programs.run("nft", "-f", "-", stdin="\n".join([*lines, ""]))
