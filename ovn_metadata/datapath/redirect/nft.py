"""The nftables rules inside the namespace, which make a packet's device its identity.

On the way in, a packet's source becomes an address that stands for the NIC, and its destination
what the guest gave as its source. The reply carries both back, so undoing that needs no state.

`nft` loads the rules that all NICs share. It reads every chain and link each time that it runs, so
the little that a NIC adds goes by netlink: a chain that leads to those rules, and two map elements.
"""

from __future__ import annotations

import hashlib
import ipaddress
from collections.abc import Iterable, Iterator

from ovn_metadata.host.kernel.netlink import Nftables
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.system import programs

SERVER_MAC = "02:00:a9:fe:a9:fe"
SWAPPED_MARK = 1  # only a packet with this mark is delivered to haproxy
# Of each NIC's DHCP, and of its solicitations, which cost entries in the host's neighbour table.
PACKETS_PER_S = 10

_IPV4_IDENTITIES = ipaddress.IPv4Network("240.0.0.0/4")
_IPV6_IDENTITIES = ipaddress.IPv6Network("fe80:ffff:a9fe:a9fe::/64")
MAX_INDEX = _IPV4_IDENTITIES.num_addresses - 2

REQUESTS, CHAIN = "requests", "metadata"  # the table that NICs add to, and each table's chain


def identities(index: int) -> tuple[str, str]:
    """Return the addresses that stand for the guest's link with this index."""
    return str(_IPV4_IDENTITIES[index]), str(_IPV6_IDENTITIES[index])


def map_values(index: int) -> dict[str, bytes]:
    addresses = _IPV4_IDENTITIES[index], _IPV6_IDENTITIES[index]
    return {f"identities{each.version}": each.packed for each in addresses}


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


def _reply_rules() -> tuple[str, ...]:
    unswap = "{0} daddr {1} tcp sport 80 {0} daddr set {0} saddr {0} saddr set {2}".format
    return (
        unswap("ip", _IPV4_IDENTITIES, METADATA_IPV4),
        unswap("ip6", _IPV6_IDENTITIES, METADATA_IPV6),
        # The DHCP server sends from the client's address, or from ours to reach one that has none.
        f"udp sport 67 ip daddr set ip saddr ip saddr set {METADATA_IPV4}",
        f"udp sport 67 ip daddr {METADATA_IPV4} ip daddr set 255.255.255.255",
    )


_SETS = f"""table netdev {REQUESTS} {{
    map identities4 {{ type ifname : ipv4_addr; }}
    map identities6 {{ type ifname : ipv6_addr; }}
    set solicitors {{ type ifname; flags dynamic, timeout; timeout 1m; size 65535; }}
    set dhcp_clients {{ type ifname; flags dynamic, timeout; timeout 1m; size 65535; }}
}}"""
# The family and name of each table that all NICs share, and the hook and rules of its chain.
_TABLES = [
    ("netdev", REQUESTS, "", _request_rules()),
    ("inet", "replies", "postrouting priority 0", _reply_rules()),
]


def _label(rule: str) -> str:
    """Return a rule's comment. nft does not print a rule as it was given, so that identifies it."""
    return hashlib.sha256(rule.encode()).hexdigest()[:12]


def faulty_table(kernel: Nftables) -> str:
    """Return the name of a shared table that is missing or changed, or ""."""
    for family, name, _, rules in _TABLES:
        if [label for label, _ in kernel.rules(family, name, CHAIN)] != list(map(_label, rules)):
            return name
    return ""


def load() -> None:
    """Make or repair the tables in this thread's namespace. What the NICs have in them stays."""
    lines = [_SETS]
    for family, name, hook, rules in _TABLES:
        labelled = [f'{rule} comment "{_label(rule)}"' for rule in rules]
        lines += [f"add table {family} {name}", *chain(f"{family} {name}", CHAIN, labelled, hook)]
    run(lines)


def chain(table: str, name: str, rules: Iterable[str], hook: str = "") -> Iterator[str]:
    """Yield the commands that give a chain these rules and no others."""
    base = f"{{ type filter hook {hook}; }}" if hook else ""
    yield from (f"add chain {table} {name} {base}", f"flush chain {table} {name}")
    yield from (f"add rule {table} {name} {rule}" for rule in rules)


def run(commands: Iterable[str]) -> None:
    """Have `nft` run these in one transaction."""
    programs.run("nft", "-f", "-", stdin="\n".join([*commands, ""]))
