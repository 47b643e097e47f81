"""Ties each guest's address to its port's MAC, inside a network's namespace. Runs in the helper.

With a permanent neighbour entry, a guest that borrows an address never sees a reply, so it cannot
even connect. A host route besides serves an address that lies in none of the localport's subnets.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Collection, Iterable, Mapping

from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.rtnetlink import (
    NUD_PERMANENT,
    RT_SCOPE_LINK,
    RT_TABLE_MAIN,
    RTPROT_STATIC,
)
from ovn_metadata.system import programs

_ADDRESSES_PER_FILTER = 200  # the kernel takes 64 KiB of filter
_NEW_ROUTE, _DELETE_ROUTE, _GET_ROUTE = 24, 25, 26
_NEW_NEIGHBOUR, _DELETE_NEIGHBOUR, _GET_NEIGHBOUR = 28, 29, 30
_NEIGHBOUR = struct.Struct("=B3xiH2x")  # family, link, state
_ROUTE = struct.Struct("=BB2xBBBB4x")  # family, prefix length, table, protocol, scope, type
_DST, _LLADDR, _OIF, _UNICAST = 1, 2, 4, 1
_PUT = netlink.CREATE | netlink.REPLACE


def _family(ip: str) -> int:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _destination(ip: str) -> bytes:
    return netlink.attribute(_DST, socket.inet_pton(_family(ip), ip))


def _dump(kind: int, header: struct.Struct) -> Iterable[tuple[tuple[int, ...], dict[int, bytes]]]:
    with netlink.Socket() as kernel:
        found = kernel.ask(kind, bytes(header.size), netlink.DUMP)
    return ((header.unpack_from(body), netlink.attributes(body[header.size :])) for body in found)


def read(ifindex: int) -> dict[str, str]:
    return {
        socket.inet_ntop(family, fields[_DST]): fields.get(_LLADDR, b"").hex(":")
        for (family, index, state), fields in _dump(_GET_NEIGHBOUR, _NEIGHBOUR)
        if index == ifindex and state & NUD_PERMANENT
    }


def host_routes(ifindex: int) -> set[str]:
    return {
        socket.inet_ntop(family, fields[_DST])
        for (family, length, table, protocol, _, _), fields in _dump(_GET_ROUTE, _ROUTE)
        if (table, protocol, fields.get(_OIF))
        == (RT_TABLE_MAIN, RTPROT_STATIC, struct.pack("=I", ifindex))
        and length == 8 * len(fields.get(_DST, b"-"))
    }


def routed(ips: Iterable[str]) -> set[str]:
    return {ip for ip in ips if not ip.startswith("fe80:")}


def abort_connections(ips: Collection[str]) -> None:
    """Abort the connections of addresses that change hands.

    Otherwise TCP would send what it still has for the previous owner to the next one.
    """
    clauses = [f"dst [{ip}]" if ":" in ip else f"dst {ip}" for ip in ips]
    for start in range(0, len(clauses), _ADDRESSES_PER_FILTER):
        chosen = " or ".join(clauses[start : start + _ADDRESSES_PER_FILTER])
        programs.run("ss", "--kill", "--tcp", "--numeric", "state", "connected", chosen)


def change_neighbours(ifindex: int, add: Mapping[str, str], drop: Iterable[str]) -> None:
    def entry(ip: str, state: int = 0) -> bytes:
        return _NEIGHBOUR.pack(_family(ip), ifindex, state) + _destination(ip)

    # A guest may have connected from an address while it was free, to speak for its next owner.
    squatted = []
    with netlink.Socket() as kernel:
        for ip in drop:
            kernel.find(_DELETE_NEIGHBOUR, entry(ip))
        for ip, mac in add.items():
            packed = bytes.fromhex(mac.replace(":", ""))
            for last in kernel.find(_GET_NEIGHBOUR, entry(ip)):
                if netlink.attributes(last[_NEIGHBOUR.size :]).get(_LLADDR, packed) != packed:
                    squatted.append(ip)
            pinned = entry(ip, NUD_PERMANENT) + netlink.attribute(_LLADDR, packed)
            kernel.ask(_NEW_NEIGHBOUR, pinned, _PUT)
    abort_connections(squatted)


def change_routes(ifindex: int, add: Iterable[str], drop: Iterable[str]) -> None:
    def route(ip: str) -> bytes:
        kind = (RT_TABLE_MAIN, RTPROT_STATIC, RT_SCOPE_LINK, _UNICAST)
        header = _ROUTE.pack(_family(ip), 128 if ":" in ip else 32, *kind)
        return header + _destination(ip) + netlink.attribute(_OIF, ifindex)

    with netlink.Socket() as kernel:
        for ip in drop:
            with contextlib.suppress(ProcessLookupError):  # ESRCH: there is no such route
                kernel.find(_DELETE_ROUTE, route(ip))
        for ip in add:
            kernel.ask(_NEW_ROUTE, route(ip), _PUT)
