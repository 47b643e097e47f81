"""DHCP option 121 (RFC 3442), as the text that OVN keeps in `DHCP_Options.options`.

OVN hands out no lease at all if it cannot parse the value, so nothing is written that was not
built from parsed routes.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from ovn_metadata.model import METADATA_IPV4

OPTION = "classless_static_route"
MAX_OPTION_BYTES = 255  # an option's length is one octet

METADATA = IPv4Network(METADATA_IPV4)
ON_LINK = IPv4Address("0.0.0.0")


class Route(NamedTuple):
    destination: IPv4Network
    via: IPv4Address


def parse(text: str) -> list[Route]:
    """Return the routes in `{DESTINATION,VIA, ...}`; raise ValueError, with the cause, if bad."""
    text = text.strip()
    if text and not (text.startswith("{") and text.endswith("}")):
        raise ValueError("it is not enclosed in braces")
    words = re.findall(r"[^,\s]+", text[1:-1])
    if len(words) % 2:
        raise ValueError("it is not pairs of a destination and a next hop")
    return [
        Route(IPv4Network(destination), IPv4Address(via))
        for destination, via in zip(words[::2], words[1::2], strict=True)
    ]


def render(routes: Iterable[Route]) -> str:
    return "{" + ", ".join(f"{route.destination},{route.via}" for route in routes) + "}"


def size(routes: Iterable[Route]) -> int:
    """Return the option's length on the wire, in bytes."""
    return sum(1 + (route.destination.prefixlen + 7) // 8 + 4 for route in routes)


def metadata_next_hop(routes: Sequence[Route]) -> IPv4Address | None:
    """Return where the host route to the metadata address leads, if there is one."""
    return next((route.via for route in routes if route.destination == METADATA), None)
