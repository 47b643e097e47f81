"""The DHCP server's process, which the helper starts with a UDP socket in a datapath's namespace.

nftables has replaced each request's source with the address that stands for the guest's link. That
alone picks the lease; what the guest says of itself is only echoed.

Standard input is a socket to the helper, with one JSON value in each message. An object sets
leases by such an address, or with null withdraws them. A list asks how many seconds ago each was
last given. When the socket closes, the server ends.
"""

from __future__ import annotations

import contextlib
import json
import select
import socket
import struct
import sys
import time

from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.system import confinement

SERVER_PORT, CLIENT_PORT = 67, 68
MAX_DATAGRAM, MAX_MESSAGE = 1472, 1 << 18  # from a guest, and from the helper
# A guest outlasts a long outage of the agent, and yet hears of an edit within the hour.
LEASE_S, RENEW_S, REBIND_S = 7 * 86400, 3600, 7200

DISCOVER, OFFER, REQUEST, ACK, NAK = (bytes([kind]) for kind in (1, 2, 3, 5, 6))
_WANTED, _LEASE_TIME, _KIND, _SERVER, _RENEWAL, _REBINDING, _CLIENT = 50, 51, 53, 54, 58, 59, 61
_PAD, _END, _IP_PKTINFO = 0, 255, 8
# The operation and hardware type, the transaction, flags, the client's address, the one given to
# it, its MAC, and the cookie (RFC 2131).
_HEADER = struct.Struct("!3sx4s2x2s4s4s8x16s192x4s")
_FROM_CLIENT, _FROM_SERVER, _COOKIE = b"\1\1\6", b"\2\1\6", b"\x63\x82\x53\x63"
_US, _NO_ADDRESS = socket.inet_aton(METADATA_IPV4), bytes(4)
_MIN_REPLY = 300  # BOOTP's size; some clients ignore less


def option(code: int, value: bytes) -> bytes:
    """Encode an option: not at all if it is empty, and in parts if it is long (RFC 3396)."""
    parts = (value[start : start + 255] for start in range(0, len(value), 255))
    return b"".join(bytes([code, len(part)]) + part for part in parts)


def parse_options(data: bytes) -> dict[int, bytes] | None:
    """Return the options by code, or None if one is cut short."""
    options, at = dict[int, bytes](), 0
    while at < len(data) and (code := data[at]) != _END:
        if code == _PAD:
            at += 1
            continue
        if at + 1 == len(data) or (end := at + 2 + data[at + 1]) > len(data):
            return None
        options[code], at = options.get(code, b"") + data[at + 2 : end], end
    return options


def answer(request: bytes, address: bytes, settings: bytes) -> tuple[bytes, bytes] | None:
    """Return the kind of the reply and its datagram, for a link that has this lease."""
    if not _HEADER.size <= len(request) <= MAX_DATAGRAM:
        return None
    start, transaction, flags, current, _, mac, cookie = _HEADER.unpack_from(request)
    said = parse_options(request[_HEADER.size :]) or {}
    is_for_us = (start, cookie, said.get(_SERVER, _US)) == (_FROM_CLIENT, _COOKIE, _US)
    if not is_for_us or said.get(_KIND) not in (DISCOVER, REQUEST):
        return None
    kind = ACK if said.get(_WANTED, current) == address else NAK
    kind = OFFER if said[_KIND] == DISCOVER else kind
    options = option(_KIND, kind) + option(_SERVER, _US)
    options += option(_CLIENT, said.get(_CLIENT, b"")[:255])  # RFC 6842
    if kind != NAK:
        times = {_LEASE_TIME: LEASE_S, _RENEWAL: RENEW_S, _REBINDING: REBIND_S}
        options += b"".join(option(code, struct.pack("!I", each)) for code, each in times.items())
        options += settings
    current = address if kind == ACK and current == address else _NO_ADDRESS
    given = _NO_ADDRESS if kind == NAK else address
    header = _HEADER.pack(_FROM_SERVER, transaction, flags, current, given, mac, _COOKIE)
    return kind, (header + options + bytes([_END])).ljust(_MIN_REPLY, b"\0")


def _send(guests: socket.socket, link: str, reply: bytes) -> None:
    """Send a reply from the client's address, which nftables turns into its destination."""
    current = _HEADER.unpack_from(reply)[3]
    source = struct.pack("4x4s4x", _US if current == _NO_ADDRESS else current)  # ours: broadcast
    guests.sendmsg([reply], [(socket.SOL_IP, _IP_PKTINFO, source)], 0, (link, CLIENT_PORT))


def serve(helper: socket.socket, guests: socket.socket) -> None:
    """Answer guests until the helper has gone. Its messages go first, so no lease is stale."""
    leases: dict[str, list[str] | None] = {}
    given_at: dict[str, float] = {}
    while True:
        if helper not in select.select([helper, guests], [], [])[0]:
            with contextlib.suppress(OSError):  # the link has gone, or its queue is full
                request, (link, _) = guests.recvfrom(MAX_DATAGRAM + 1)
                if (lease := leases.get(link)) and (
                    reply := answer(request, *map(bytes.fromhex, lease))
                ):
                    _send(guests, link, reply[1])
                    given_at |= {link: time.monotonic()} if reply[0] == ACK else {}
        elif (message := json.loads(helper.recv(MAX_MESSAGE) or "null")) is None:
            return
        elif isinstance(message, list):
            now = time.monotonic()
            ages = [int(now - given_at[link]) if link in given_at else None for link in message]
            helper.send(json.dumps(ages).encode())
        else:
            for link, lease in message.items():
                if leases.pop(link, None) != lease:
                    given_at.pop(link, None)
                leases |= {link: lease} if lease else {}


if __name__ == "__main__":
    confinement.give_up_root(int(sys.argv[1]), int(sys.argv[1]), b"ovn-meta-dhcp")
    with contextlib.suppress(ConnectionError):  # the helper has ended with a reply unread
        serve(socket.socket(fileno=0), socket.socket(fileno=1))
