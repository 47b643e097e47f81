"""Netlink requests that are packed by hand, for work that is repeated for every NIC.

pyroute2 needs about a millisecond for a request, thirty times as long as this.
"""

from __future__ import annotations

import errno
import os
import socket
import struct
from collections.abc import Iterator, Sequence

from ovn_metadata.host.kernel import rtnetlink
from ovn_metadata.host.kernel.links import Link

NETFILTER = 12
ACK, ECHO, REPLACE, EXCLUSIVE, CREATE, DUMP = 0x4, 0x8, 0x100, 0x200, 0x400, 0x300
NEW_LINK, DELETE_LINK, GET_LINK = 16, 17, 18
IFLA_ADDRESS, IFLA_IFNAME, IFLA_LINKINFO, IFLA_IFALIAS = 1, 3, 18, 20

_REQUEST, _ERROR, _DONE, _NESTED = 0x1, 2, 3, 0x8000
_SOL_NETLINK, _STRICT_CHECK = 270, 12
_MESSAGE, _ATTRIBUTE, _LINK = struct.Struct("=IH10x"), struct.Struct("=HH"), struct.Struct("=4xiII")
_IFLA_MTU, _IFLA_LINK, _IFLA_MASTER, _IFLA_GROUP, _IFLA_LINK_NETNSID = 4, 5, 10, 27, 37
_MACVLAN_MODES = {1: "private", 2: "vepa", 4: "bridge", 8: "passthru", 16: "source"}

Request = tuple[int, int, bytes]  # type, flags and body


class Socket(socket.socket):
    """It stays in the namespace in which it was made. A refusal is an OSError."""

    def __init__(self, protocol: int = socket.NETLINK_ROUTE) -> None:
        super().__init__(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
        self.setsockopt(_SOL_NETLINK, _STRICT_CHECK, 1)  # or the kernel would not filter a dump

    def ask(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        return self.ask_together([(kind, flags | ACK, body)])

    def find(self, kind: int, body: bytes, flags: int = 0) -> list[bytes]:
        """Like `ask`, but it is no error if the object does not exist."""
        try:
            return self.ask(kind, body, flags)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENODEV):
                raise
            return []

    def ask_together(self, requests: Sequence[Request]) -> list[bytes]:
        """Return the bodies of the replies. One of the requests must have the flag ACK."""
        self.send(
            b"".join(
                struct.pack("=IHH8x", _MESSAGE.size + len(body), kind, _REQUEST | flags) + body
                for kind, flags, body in requests
            )
        )
        replies: list[bytes] = []
        while True:
            for kind, body in messages(self.recv(1 << 16)):
                if kind not in (_ERROR, _DONE):
                    replies.append(body)
                elif code := -struct.unpack_from("=i", body)[0]:
                    self._discard_replies()
                    raise OSError(code, os.strerror(code))
                else:
                    return replies

    def _discard_replies(self) -> None:
        try:
            while self.recv(1, socket.MSG_DONTWAIT):
                pass
        except BlockingIOError:
            pass

    def link(self, which: int | str) -> Link | None:
        request = link_header() + attribute(IFLA_IFNAME, which) if isinstance(which, str) else None
        found = self.find(GET_LINK, request or link_header(int(which)))
        return parse_link(found[0]) if found else None

    def links(self) -> list[Link]:
        return [parse_link(body) for body in self.ask(GET_LINK, link_header(), DUMP)]


def attribute(kind: int, value: bytes | str | int) -> bytes:
    """A number is 32 bits, in the host's order."""
    if not isinstance(value, bytes):
        value = value.encode() + b"\0" if isinstance(value, str) else struct.pack("=I", value)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def nested(kind: int, *members: bytes) -> bytes:
    return attribute(kind | _NESTED, b"".join(members))


def attributes(data: bytes) -> dict[int, bytes]:
    return {kind & ~_NESTED: value for kind, value in _records(data, _ATTRIBUTE)}


def messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    return _records(data, _MESSAGE)


def text(value: bytes) -> str:
    return value.partition(b"\0")[0].decode(errors="replace")


def _records(data: bytes, header: struct.Struct) -> Iterator[tuple[int, bytes]]:
    """Messages and their attributes alike start with a length and a type."""
    offset = 0
    while offset < len(data):
        length, kind = header.unpack_from(data, offset)
        yield kind, data[offset + header.size : offset + length]
        offset += (length + 3) & ~3


def link_header(index: int = 0, set_flags: int = 0) -> bytes:
    return _LINK.pack(index, set_flags, set_flags)


def index_and_flags(body: bytes) -> tuple[int, int]:
    """A message about tc has its link's index in the same place."""
    index, flags, _ = _LINK.unpack_from(body)
    return index, flags


def parse_link(body: bytes) -> Link:
    index, flags = index_and_flags(body)
    fields = attributes(body[_LINK.size :])
    details = attributes(fields.get(IFLA_LINKINFO, b""))
    kind, mode = text(details.get(1, b"")), ""
    if kind in ("macvtap", "macvlan"):
        mode = _MACVLAN_MODES[struct.unpack("=I", attributes(details[2])[1])[0]]

    def number(field: int) -> int:
        return int(struct.unpack("=I", fields.get(field, bytes(4)))[0])

    return Link(
        ifindex=index,
        name=text(fields[IFLA_IFNAME]),
        kind=kind,
        mac=fields.get(IFLA_ADDRESS, b"").hex(":"),
        mtu=number(_IFLA_MTU),
        up=bool(flags & rtnetlink.IFF_UP),
        has_carrier=bool(flags & rtnetlink.IFF_LOWER_UP),
        alias=text(fields.get(IFLA_IFALIAS, b"")),
        group=number(_IFLA_GROUP),
        master=number(_IFLA_MASTER),
        lower=number(_IFLA_LINK),
        peer_nsid=number(_IFLA_LINK_NETNSID) if _IFLA_LINK_NETNSID in fields else None,
        mode=mode,
    )
