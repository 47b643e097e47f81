"""A switch's subnets, the addresses that are spoken for, and the choice of free ones."""

from __future__ import annotations

import functools
import hashlib
import ipaddress
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from ovn_metadata.model import METADATA_IPV4, is_unicast, link_local, parse_mac

Ip = IPv4Address | IPv6Address
Subnet = IPv4Network | IPv6Network
Ips = dict[Subnet, Ip]  # a port's address in each subnet
Ranges = list[tuple[Ip, Ip]]
Taken = tuple[Callable[[Ip], bool], Ranges]  # whether somebody has an address, and `exclude_ips`

# Each pass reads every port again, and parsing is most of its cost.
_CACHED_TEXTS = 1 << 16


@functools.lru_cache(_CACHED_TEXTS)
def ips_in(text: str) -> tuple[Ip, ...]:
    """Return the IP addresses in a column's value, whatever separates them."""
    found = []
    for word in re.findall(r"[0-9A-Fa-f:.]{3,}", text):
        # The second form is a load balancer's ADDRESS:PORT.
        ip = _ip(word) or ("." in word and _ip(word.partition(":")[0]))
        if ip:
            found.append(ip)
    return tuple(found)


def macs_in(text: str) -> list[str]:
    return list(filter(None, map(parse_mac, re.findall(r"\w*:[\w:]*", text))))


def _ip(text: str) -> Ip | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None


@functools.lru_cache(_CACHED_TEXTS)
def subnet_of(text: str) -> Subnet | None:
    try:
        return ipaddress.ip_network(text.strip(), strict=False)
    except ValueError:
        return None


def usable(subnets: Iterable[Subnet | None]) -> list[Subnet]:
    """Return those in which a port can have an address, the narrowest of each family first."""
    return sorted(
        {
            subnet
            for subnet in subnets
            if subnet
            and 0 < subnet.prefixlen < subnet.max_prefixlen
            and not subnet.is_multicast
            and not (subnet.version == 6 and subnet.is_link_local)
        },
        key=lambda subnet: (subnet.version, -subnet.prefixlen, int(subnet[0])),
    )


def excluded_ranges(text: str) -> tuple[Ranges, list[str]]:
    """Return the ranges in an `exclude_ips` value, and the words that are none."""
    ranges, unreadable = [], []
    for word in re.findall(r"[^,\s]+", re.sub(r"\s*\.\.\s*", "..", text)):
        ends = [_ip(end) for end in word.split("..")]
        if len(ends) == 2 and ends[0] and ends[1] and ends[0].version == ends[1].version:
            ranges.append((min(ends[0], ends[1], key=int), max(ends[0], ends[1], key=int)))
        elif block := subnet_of(word):
            ranges.append((block[0], block[-1]))
        else:
            unreadable.append(word)
    return ranges, unreadable


def choose_mac(seed: str, current: Sequence[str], taken: set[str]) -> str:
    """Return the current MAC if it will do, or one that every copy derives alike from `seed`."""
    derived = (
        "02:" + hashlib.sha256(f"{seed}/{attempt}".encode()).digest()[:5].hex(":")
        for attempt in itertools.count()
    )
    return next(
        mac for mac in itertools.chain(current, derived) if mac not in taken and is_unicast(mac)
    )


def choose_ips(
    subnets: Sequence[Subnet], current: Sequence[Ip], taken: Taken, mac: str, may_pick: bool = True
) -> Ips:
    """Return an address for each subnet that has room. Nested subnets share one.

    Unless we `may_pick`, it is a `current` one, or the IPv6 address that `mac` makes unique.
    """
    edges = {subnet[end] for subnet in subnets for end in (0, -1) if subnet.num_addresses > 2}
    edges.add(IPv4Address(METADATA_IPV4))
    is_held, ranges = taken
    chosen: Ips = {}
    for subnet in subnets:
        # Leases name the current address, so it stays for as long as it can.
        wishes = [*chosen.values(), *current]
        if subnet.version == 6 and subnet.prefixlen <= 64:  # as autoconfiguration would
            wishes.append(subnet[int(IPv6Address(link_local(mac))) % (1 << 64)])
        for ip in itertools.chain(wishes, _downwards(subnet, ranges) if may_pick else ()):
            if ip in subnet and not (ip in edges or _starts_around(ip, ranges) or is_held(ip)):
                chosen[subnet] = ip
                break
    return chosen


def _starts_around(ip: Ip, ranges: Ranges) -> list[int]:
    """Return where each range that holds `ip` starts."""
    ends = ((int(first), int(last)) for first, last in ranges if first.version == ip.version)
    return [first for first, last in ends if first <= int(ip) <= last]


def _downwards(subnet: Subnet, ranges: Ranges) -> Iterator[Ip]:
    # People and ovn-northd both count upwards, so the top is least likely to be wanted later.
    offset = subnet.num_addresses - 1
    while offset >= 0:
        yield (ip := subnet[offset])
        offset = min(_starts_around(ip, ranges), default=int(ip)) - int(subnet[0]) - 1
