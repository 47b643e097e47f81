"""Ties each guest's address to its port's MAC, inside a network's namespace. Runs in the helper.

With a permanent neighbour entry, a guest that borrows an address never sees a reply, so it cannot
even connect. A host route besides serves an address that lies in none of the localport's subnets.
"""

from __future__ import annotations

import errno
import socket
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ovn_metadata.host import rtnetlink
from ovn_metadata.host.rtnetlink import (
    NUD_PERMANENT,
    RT_SCOPE_LINK,
    RT_TABLE_MAIN,
    RTPROT_STATIC,
    tolerating,
)
from ovn_metadata.system import programs

_ADDRESSES_PER_FILTER = 200  # the kernel takes 64 KiB of filter


def _family(ip: str) -> int:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def read(route: Any, ifindex: int) -> dict[str, str]:
    return {
        message.get_attr("NDA_DST"): message.get_attr("NDA_LLADDR")
        for message in route.get_neighbours()
        if message["ifindex"] == ifindex and message["state"] & NUD_PERMANENT
    }


def host_routes(route: Any, ifindex: int) -> set[str]:
    return {
        message.get_attr("RTA_DST")
        for message in route.route("dump")
        if (message["table"], message["proto"]) == (RT_TABLE_MAIN, RTPROT_STATIC)
        and message.get_attr("RTA_OIF") == ifindex
        and message["dst_len"] in (32, 128)
    }


def routed(ips: Iterable[str]) -> set[str]:
    return {ip for ip in ips if not ip.startswith("fe80:")}


def hang_up(ips: Collection[str]) -> None:
    """Abort the connections of addresses that change hands.

    Otherwise TCP would send what it still has for the previous owner to the next one.
    """
    clauses = [f"dst [{ip}]" if ":" in ip else f"dst {ip}" for ip in ips]
    for start in range(0, len(clauses), _ADDRESSES_PER_FILTER):
        chosen = " or ".join(clauses[start : start + _ADDRESSES_PER_FILTER])
        programs.run("ss", "--kill", "--tcp", "--numeric", "state", "connected", chosen)


def _last_user(route: Any, ifindex: int, ip: str) -> str | None:
    """Return the MAC that last answered for an address."""
    with rtnetlink.tolerating(errno.ENOENT):
        [entry] = route.neigh("get", ifindex=ifindex, family=_family(ip), dst=ip, state=0)
        mac: str | None = entry.get_attr("NDA_LLADDR")
        return mac
    return None


def change_neighbours(
    route: Any, ifindex: int, add: Mapping[str, str], drop: Iterable[str]
) -> None:
    for ip in drop:
        _delete(route.neigh, ifindex=ifindex, family=_family(ip), dst=ip)
    # A guest may have connected from an address while it was free, to speak for its next owner.
    squatted = [ip for ip, mac in add.items() if _last_user(route, ifindex, ip) not in (None, mac)]
    add_neighbours(route, ifindex, add)
    hang_up(squatted)


def add_neighbours(route: Any, ifindex: int, add: Mapping[str, str]) -> None:
    for ip, mac in add.items():
        route.neigh(
            "replace", ifindex=ifindex, family=_family(ip), dst=ip, lladdr=mac, state=NUD_PERMANENT
        )


def change_routes(route: Any, ifindex: int, add: Iterable[str], drop: Iterable[str]) -> None:
    def fields(ip: str) -> dict[str, Any]:
        return {
            "family": _family(ip),
            "dst": f"{ip}/{128 if ':' in ip else 32}",
            "oif": ifindex,
            "proto": RTPROT_STATIC,
            "scope": RT_SCOPE_LINK,
        }

    for ip in drop:
        _delete(route.route, **fields(ip))
    for ip in add:
        route.route("replace", **fields(ip))


def _delete(request: Any, **fields: Any) -> None:
    with tolerating(errno.ENOENT, errno.ESRCH):
        request("del", **fields)
