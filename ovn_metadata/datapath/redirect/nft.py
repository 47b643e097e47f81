"""The nftables rules inside the namespace, which make a packet's device its identity.

On the way in, a packet's source becomes an address that stands for the NIC, and its destination
what the guest gave as its source. The reply carries both back, so undoing that needs no state.

`nft` loads the rules that all NICs share. It reads every chain and link each time that it runs, so
the little that a NIC adds goes by netlink: a chain that leads to those rules, and two map elements.
"""

from __future__ import annotations

import hashlib
import ipaddress
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.netlink import attribute, attributes, nested
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.system import programs

SERVER_MAC = "02:00:a9:fe:a9:fe"
SWAPPED_MARK = 1  # only a packet with this mark is delivered to haproxy
# Of each NIC's DHCP, and of its solicitations, which cost entries in the host's neighbour table.
PACKETS_PER_S = 10

_IPV4_IDENTITIES = ipaddress.IPv4Network("240.0.0.0/4")
_IPV6_IDENTITIES = ipaddress.IPv6Network("fe80:ffff:a9fe:a9fe::/64")
MAX_INDEX = _IPV4_IDENTITIES.num_addresses - 2

_CHAIN = "metadata"
_FAMILIES = {"inet": b"\1\0\0\0", "netdev": b"\5\0\0\0", "bridge": b"\7\0\0\0"}
_GET_TABLE, _DELETE_TABLE, _NEW_CHAIN, _GET_CHAIN, _DELETE_CHAIN = 0xA01, 0xA02, 0xA03, 0xA04, 0xA05
_NEW_RULE, _GET_RULE, _GET_GENERATION = 0xA06, 0xA07, 0xA10
_NEW_ELEMENT, _GET_ELEMENT, _DELETE_ELEMENT = 0xA0C, 0xA0D, 0xA0E
_BEGIN, _END = ((kind, 0, b"\0\0\0\x0a") for kind in (16, 17))  # of a transaction
_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY, _CHAIN_TYPE = 1, 3, 4, 5, 7
_RULE_CHAIN, _RULE_EXPRESSIONS, _RULE_USER_DATA, _MAP, _MAP_ELEMENTS = 2, 4, 7, 2, 3
_GOTO = struct.pack("!i", -4)

Identity = ipaddress.IPv4Address | ipaddress.IPv6Address


def identities(index: int) -> tuple[Identity, ...]:
    """Return the addresses that stand for the guest's link with this index."""
    return _IPV4_IDENTITIES[index], _IPV6_IDENTITIES[index]


class Table(NamedTuple):
    family: str
    name: str
    sets: tuple[str, ...]
    hook: str
    rules: tuple[str, ...]

    @property
    def header(self) -> bytes:
        return _FAMILIES[self.family] + attribute(_TABLE, self.name)

    @property
    def labels(self) -> list[str]:
        """nft does not print a rule as it was given, so each is known again by its comment."""
        return [
            hashlib.sha256(f"{self.hook} {rule}".encode()).hexdigest()[:12] for rule in self.rules
        ]


def _request_rules() -> tuple[str, ...]:
    # The guest may have sent it to any next hop's MAC.
    deliver = f"meta pkttype set host meta mark set {SWAPPED_MARK} accept"
    answer = f"ether daddr set ether saddr ether saddr set {SERVER_MAC} fwd to iif"
    limit = f"{{ iifname limit rate {PACKETS_PER_S}/second burst {2 * PACKETS_PER_S} packets }}"
    to_ipv4 = f"ip daddr {METADATA_IPV4} ip frag-off & 0x3fff == 0"
    to_ipv6 = f"ip6 daddr {METADATA_IPV6} ip6 nexthdr"
    swap_ipv4, swap_ipv6 = (f"{ip} daddr set {ip} saddr {ip} saddr set" for ip in ("ip", "ip6"))
    return (
        f"{to_ipv4} tcp dport 80 {swap_ipv4} iifname map @identities4 {deliver}",
        f"{to_ipv6} tcp tcp dport 80 {swap_ipv6} iifname map @identities6 {deliver}",
        f"arp operation request arp daddr ip {METADATA_IPV4} arp operation set reply "
        "arp daddr ether set arp saddr ether arp daddr ip set arp saddr ip "
        f"arp saddr ether set {SERVER_MAC} arp saddr ip set {METADATA_IPV4} {answer}",
        f"icmpv6 type nd-neighbor-solicit update @solicitors {limit} accept",
        f"ip frag-off & 0x3fff == 0 udp sport 68 udp dport 67 update @dhcp_clients {limit} "
        f"ip daddr set {METADATA_IPV4} ip saddr set iifname map @identities4 {deliver}",
        f"{to_ipv4} icmp type echo-request icmp type set echo-reply "
        f"{swap_ipv4} {METADATA_IPV4} {answer}",
        f"{to_ipv6} icmpv6 icmpv6 type echo-request icmpv6 type set echo-reply "
        f"{swap_ipv6} {METADATA_IPV6} {answer}",
        "drop",
    )


_REQUESTS = Table(
    "netdev",
    "requests",
    (
        "map identities4 { type ifname : ipv4_addr; }",
        "map identities6 { type ifname : ipv6_addr; }",
        "set solicitors { type ifname; flags dynamic, timeout; timeout 1m; size 65535; }",
        "set dhcp_clients { type ifname; flags dynamic, timeout; timeout 1m; size 65535; }",
    ),
    "",
    _request_rules(),
)
_REPLIES = Table(
    "inet",
    "replies",
    (),
    "postrouting priority 0",
    (
        *(
            f"{ip} daddr {block} tcp sport 80 {ip} daddr set {ip} saddr {ip} saddr set {address}"
            for ip, block, address in [
                ("ip", _IPV4_IDENTITIES, METADATA_IPV4),
                ("ip6", _IPV6_IDENTITIES, METADATA_IPV6),
            ]
        ),
        # A DHCP reply goes to the client's address that it names, or else to all.
        f"udp sport 67 ip saddr set {METADATA_IPV4} ip daddr set @th,160,32",
        "udp sport 67 ip daddr 0.0.0.0 ip daddr set 255.255.255.255",
    ),
)


def faulty_tables(rules: netlink.Socket) -> list[Table]:
    return [each for each in (_REQUESTS, _REPLIES) if _labels(rules, each, _CHAIN) != each.labels]


def load(tables: list[Table]) -> None:
    """Make or repair tables in this thread's namespace. What the NICs have in them stays."""
    lines = []
    for table in tables:
        name, labelled = f"{table.family} {table.name}", zip(table.rules, table.labels, strict=True)
        lines += [f"table {name} {{", *table.sets, "}"]
        commented = [f'{rule} comment "{label}"' for rule, label in labelled]
        lines += chain(name, _CHAIN, commented, table.hook)
    run(lines)


def chain(table: str, name: str, rules: Iterable[str], hook: str = "") -> Iterator[str]:
    """Yield the commands that give a chain these rules and no others."""
    base = f"{{ type filter hook {hook}; }}" if hook else ""
    yield from (f"add chain {table} {name} {base}", f"flush chain {table} {name}")
    yield from (f"add rule {table} {name} {rule}" for rule in rules)


def run(commands: Iterable[str]) -> None:
    """Have `nft` run these in one transaction."""
    programs.run("nft", "-f", "-", stdin="\n".join([*commands, ""]))


def has_nic(rules: netlink.Socket, link: str, index: int) -> bool:
    return len(_labels(rules, _REQUESTS, link)) == 1 and all(
        any(identity.packed in body for body in rules.find(_GET_ELEMENT, _element(link, identity)))
        for identity in identities(index)
    )


def add_nic(rules: netlink.Socket, link: str, index: int) -> None:
    """Give the frames that arrive on `link` the identities for `index`, in one transaction."""
    at_ingress = nested(_CHAIN_HOOK, attribute(1, 0), attribute(2, 0), attribute(3, link))
    dropping = attribute(_CHAIN_POLICY, 0) + attribute(_CHAIN_TYPE, "filter")
    verdict = nested(2, nested(2, attribute(1, _GOTO), attribute(2, _CHAIN)))
    goto = nested(1, attribute(1, "immediate"), nested(2, attribute(1, 0), verdict))
    rule = _REQUESTS.header + attribute(_RULE_CHAIN, link) + nested(_RULE_EXPRESSIONS, goto)
    additions = [
        (_NEW_CHAIN, _chain(link) + at_ingress + dropping),
        (_NEW_RULE, rule),
        *((_NEW_ELEMENT, _element(link, each, with_value=True)) for each in identities(index)),
    ]
    _commit(
        rules,
        [
            *_deletions(rules, link, index),
            *((kind, netlink.CREATE, body) for kind, body in additions),
        ],
    )


def delete_nic(rules: netlink.Socket, link: str, index: int) -> bool:
    """Return whether there was anything to delete."""
    if deletions := _deletions(rules, link, index):
        _commit(rules, deletions)
    return bool(deletions)


def chains(rules: netlink.Socket) -> list[str]:
    found = rules.ask(_GET_CHAIN, _FAMILIES["netdev"], netlink.DUMP)
    return [netlink.text(attributes(body[4:])[_CHAIN_NAME]) for body in found]


def rules(kernel: netlink.Socket, family: str, table: str) -> list[bytes]:
    return kernel.find(_GET_RULE, _FAMILIES[family] + attribute(_TABLE, table), netlink.DUMP)


def generation(rules: netlink.Socket) -> int:
    """Return a number that each transaction raises by one."""
    return int.from_bytes(attributes(rules.ask(_GET_GENERATION, bytes(4))[0][4:])[1], "big")


def _chain(name: str) -> bytes:
    return _REQUESTS.header + attribute(_CHAIN_NAME, name)


def _element(link: str, identity: Identity, *, with_value: bool = False) -> bytes:
    key = nested(1, attribute(1, link.encode().ljust(16, b"\0")))
    value = nested(2, attribute(1, identity.packed)) if with_value else b""
    in_map = _REQUESTS.header + attribute(_MAP, f"identities{identity.version}")
    return in_map + nested(_MAP_ELEMENTS, nested(1, key, value))


def _deletions(rules: netlink.Socket, link: str, index: int) -> list[netlink.Request]:
    candidates = [
        # The first release gave each NIC a table of its own.
        (_GET_TABLE, _DELETE_TABLE, _REQUESTS._replace(name=link).header),
        (_GET_CHAIN, _DELETE_CHAIN, _chain(link)),
        *((_GET_ELEMENT, _DELETE_ELEMENT, _element(link, each)) for each in identities(index)),
    ]
    return [(delete, 0, body) for get, delete, body in candidates if rules.find(get, body)]


def _commit(rules: netlink.Socket, requests: list[netlink.Request]) -> None:
    *first, (kind, flags, body) = requests
    rules.ask_together([_BEGIN, *first, (kind, flags | netlink.ACK, body), _END])


def _labels(rules: netlink.Socket, table: Table, chain: str) -> list[str]:
    found = rules.find(_GET_RULE, table.header + attribute(_RULE_CHAIN, chain), netlink.DUMP)
    # The user data is a type, a length, and the comment.
    return [netlink.text(attributes(body[4:]).get(_RULE_USER_DATA, b"")[2:]) for body in found]
