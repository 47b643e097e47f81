"""The netlink requests that are packed by hand: those that every network, port or NIC repeats.

pyroute2 takes some thirty times as long for each, and a fifth of a second to import, which a
booting guest would wait for. All other work goes through it; see `rtnetlink`.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import random
import socket
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import IPv4Interface, IPv6Interface
from typing import Any, NamedTuple

from ovn_metadata.host.kernel import netns, rtnetlink
from ovn_metadata.host.kernel.links import Link

SOCK_DIAG, NETFILTER = 4, 12
ACK, ECHO, REPLACE, EXCLUSIVE, CREATE, DUMP = 0x4, 0x8, 0x100, 0x200, 0x400, 0x300
NEW_LINK, DELETE_LINK, GET_LINK = 16, 17, 18
NEW_ADDRESS, DELETE_ADDRESS, GET_ADDRESS = 20, 21, 22
NEW_ROUTE, DELETE_ROUTE, GET_ROUTE = 24, 25, 26
NEW_NEIGHBOUR, DELETE_NEIGHBOUR, GET_NEIGHBOUR = 28, 29, 30
IFLA_ADDRESS, IFLA_IFNAME, IFLA_LINKINFO, IFLA_IFALIAS = 1, 3, 18, 20

_REQUEST, _ERROR, _DONE, _NESTED = 0x1, 2, 3, 0x8000
_SOL_NETLINK, _STRICT_CHECK = 270, 12
_IFLA_MTU, _IFLA_LINK, _IFLA_MASTER, _IFLA_GROUP, _IFLA_LINK_NETNSID = 4, 5, 10, 27, 37
_IFLA_NET_NS_FD, _IFLA_NUM_TX_QUEUES, _IFLA_NUM_RX_QUEUES = 28, 31, 32
_MACVLAN_MODES = {1: "private", 2: "vepa", 4: "bridge", 8: "passthru", 16: "source"}
_GET_NSID, _NETNSA_NSID, _NETNSA_FD = 90, 1, 3
_DESTINATION, _IFA_LOCAL, _NDA_LLADDR, _RTA_OIF, _UNICAST = 1, 2, 2, 4, 1
_GET_SOCKETS, _DESTROY_SOCKET = 20, 21
_LISTENING, _TIME_WAIT, _CLOSED = 1 << 10, 1 << 6, 1 << 7  # masks of TCP states

_MESSAGE, _ATTRIBUTE, _LINK = struct.Struct("=IH10x"), struct.Struct("=HH"), struct.Struct("=4xiII")
_ADDRESS = struct.Struct("=BBBxI")  # family, prefix length, flags, link
_NEIGHBOUR = struct.Struct("=B3xiH2x")  # family, link, state
_ROUTE = struct.Struct("=BB2xBBBB4x")  # family, prefix length, table, protocol, scope, type
_SOCKET_QUERY = struct.Struct("=BB2xI48s")  # family, protocol, states, id
_SOCKET = struct.Struct("=B2xB48s8xI")  # family, retransmissions, id, bytes to send

Request = tuple[int, int, bytes]  # type, flags and body


class Socket(socket.socket):
    """A netlink socket. It stays in the namespace in which it was made. A refusal is an OSError."""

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
            if error.errno not in (errno.ENOENT, errno.ENODEV, errno.ESRCH):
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
                    with contextlib.suppress(BlockingIOError):
                        while self.recv(1, socket.MSG_DONTWAIT):  # the remaining replies
                            pass
                    raise OSError(code, os.strerror(code))
                else:
                    return replies

    def link(self, which: int | str) -> Link | None:
        """Return a link by its index or name."""
        request = link_header() + attribute(IFLA_IFNAME, which) if isinstance(which, str) else None
        found = self.find(GET_LINK, request or link_header(int(which)))
        return parse_link(found[0]) if found else None

    def links(self) -> list[Link]:
        return [parse_link(body) for body in self.ask(GET_LINK, link_header(), DUMP)]

    def namespace_id(self, namespace: str) -> int:
        """Return the number by which links and events name a namespace here; -1 if it has none."""
        with open(netns.path(namespace)) as target:
            [reply] = self.ask(_GET_NSID, bytes(4) + attribute(_NETNSA_FD, target.fileno()))
        return int(struct.unpack("=i", attributes(reply[4:])[_NETNSA_NSID])[0])

    def add_veth(
        self, name: str, peer: str, namespace: str = "", mac: str = "", peer_mac: str = ""
    ) -> None:
        """Create a veth pair. Its `peer` end may be born in one of our namespaces."""

        def end(name: str, mac: str) -> bytes:
            # By default it gets a queue for each CPU, and waits a grace period to be rid of them.
            queues = attribute(_IFLA_NUM_TX_QUEUES, 1) + attribute(_IFLA_NUM_RX_QUEUES, 1)
            address = attribute(IFLA_ADDRESS, _packed_mac(mac)) if mac else b""
            return link_header() + attribute(IFLA_IFNAME, name) + queues + address

        with open(netns.path(namespace)) if namespace else contextlib.nullcontext() as home:
            far = end(peer, peer_mac) + (attribute(_IFLA_NET_NS_FD, home.fileno()) if home else b"")
            pair = nested(IFLA_LINKINFO, attribute(1, "veth"), nested(2, attribute(1, far)))
            self.ask(NEW_LINK, end(name, mac) + pair, CREATE | EXCLUSIVE)

    def set_link(self, index: int, **settings: Any) -> None:
        """Set any of a link's `up`, `arp`, `mac`, `mtu`, `alias` and `group`."""
        flags = mask = 0
        for name, bit, sets in [
            ("up", rtnetlink.IFF_UP, True),
            ("arp", rtnetlink.IFF_NOARP, False),
        ]:
            if name in settings:
                flags, mask = flags | bit * (settings.pop(name) == sets), mask | bit
        kinds = {"mac": IFLA_ADDRESS, "mtu": _IFLA_MTU, "alias": IFLA_IFALIAS, "group": _IFLA_GROUP}
        fields = (
            attribute(kinds[k], _packed_mac(v) if k == "mac" else v) for k, v in settings.items()
        )
        self.ask(NEW_LINK, b"".join([_LINK.pack(index, flags, mask), *fields]))

    def ensure_link(self, link: Link, **wanted: Any) -> bool:
        """Set those of a link's settings that differ, and return whether any did."""
        if differing := {
            key: value for key, value in wanted.items() if getattr(link, key) != value
        }:
            self.set_link(link.ifindex, **differing)
        return bool(differing)

    def delete_links(self, indices: Collection[int]) -> None:
        """Delete links. Each request waits some 30 ms for the kernel, so many go as one group."""
        if len(indices) == 1:
            self.find(DELETE_LINK, link_header(*indices))
        elif indices:
            taken = {link.group for link in self.links()}
            while (group := random.randrange(1 << 30, 1 << 31)) in taken:
                pass
            for index in indices:
                self.find(NEW_LINK, link_header(index) + attribute(_IFLA_GROUP, group))
            self.find(DELETE_LINK, link_header() + attribute(_IFLA_GROUP, group))

    def _dump(self, kind: int, header: struct.Struct) -> Iterator[tuple[Any, dict[int, bytes]]]:
        for body in self.ask(kind, bytes(header.size), DUMP):
            yield header.unpack_from(body), attributes(body[header.size :])

    def addresses(self, index: int) -> set[IPv4Interface | IPv6Interface]:
        return {
            ipaddress.ip_interface((fields[_DESTINATION], length))
            for (_, length, _, link), fields in self._dump(GET_ADDRESS, _ADDRESS)
            if link == index
        }

    def ensure_addresses(self, index: int, cidrs: Iterable[str]) -> bool:
        """Give a link these, and no others but IPv6 link-local ones. Return if any differed."""
        wanted, found = set(map(ipaddress.ip_interface, cidrs)), self.addresses(index)
        unwanted = [each for each in found - wanted if each.version == 4 or not each.is_link_local]
        for each in [*unwanted, *sorted(wanted - found, key=str)]:
            no_dad = rtnetlink.IFA_F_NODAD * (each.version == 6)
            body = _ADDRESS.pack(family_of(str(each)), each.network.prefixlen, no_dad, index)
            body += attribute(_DESTINATION, each.packed) + attribute(_IFA_LOCAL, each.packed)
            if each in wanted:
                self.ask(NEW_ADDRESS, body, CREATE | REPLACE)
            else:
                self.ask(DELETE_ADDRESS, body)
        return bool(unwanted or wanted - found)

    def neighbours(self, index: int) -> dict[str, str]:
        """Return the MAC of each address that has a permanent entry on a link."""
        return {
            socket.inet_ntop(family, fields[_DESTINATION]): fields.get(_NDA_LLADDR, b"").hex(":")
            for (family, link, state), fields in self._dump(GET_NEIGHBOUR, _NEIGHBOUR)
            if link == index and state & rtnetlink.NUD_PERMANENT
        }

    def neighbour(self, index: int, ip: str) -> str:
        """Return the MAC in an address's entry, permanent or learnt, or ""."""
        entry = b"".join(self.find(GET_NEIGHBOUR, _neighbour(index, ip)))
        return attributes(entry[_NEIGHBOUR.size :]).get(_NDA_LLADDR, b"").hex(":")

    def put_neighbour(self, index: int, ip: str, mac: str) -> None:
        entry = _neighbour(index, ip, rtnetlink.NUD_PERMANENT)
        self.ask(NEW_NEIGHBOUR, entry + attribute(_NDA_LLADDR, _packed_mac(mac)), CREATE | REPLACE)

    def delete_neighbour(self, index: int, ip: str) -> None:
        self.find(DELETE_NEIGHBOUR, _neighbour(index, ip))

    def host_routes(self, index: int) -> set[str]:
        """Return the addresses that have a static route of their own by a link."""
        ours = rtnetlink.RT_TABLE_MAIN, rtnetlink.RTPROT_STATIC, struct.pack("=I", index)
        return {
            socket.inet_ntop(family, fields[_DESTINATION])
            for (family, length, table, protocol, _, _), fields in self._dump(GET_ROUTE, _ROUTE)
            if (table, protocol, fields.get(_RTA_OIF)) == ours
            and length == 8 * len(fields.get(_DESTINATION, b"-"))
        }

    def change_host_routes(self, index: int, add: Iterable[str], drop: Iterable[str]) -> None:
        def route(ip: str) -> bytes:
            kind = rtnetlink.RT_TABLE_MAIN, rtnetlink.RTPROT_STATIC, rtnetlink.RT_SCOPE_LINK
            header = _ROUTE.pack(family_of(ip), 128 if ":" in ip else 32, *kind, _UNICAST)
            return header + _destination(ip) + attribute(_RTA_OIF, index)

        for ip in drop:
            self.find(DELETE_ROUTE, route(ip))
        for ip in add:
            self.ask(NEW_ROUTE, route(ip), CREATE | REPLACE)


class TcpSocket(NamedTuple):
    local_ip: str
    local_port: int
    peer_ip: str
    unacknowledged: int  # bytes
    retransmissions: int  # of the oldest of them
    handle: bytes


def tcp_sockets(*, listening: bool = False) -> list[TcpSocket]:
    """Return the connections, or the listeners, of this thread's namespace."""
    states = _LISTENING if listening else 0xFFF & ~(_LISTENING | _TIME_WAIT | _CLOSED)
    found = []
    with Socket(SOCK_DIAG) as kernel:
        for family, size in [(socket.AF_INET, 4), (socket.AF_INET6, 16)]:
            query = _SOCKET_QUERY.pack(family, socket.IPPROTO_TCP, states, b"")
            for body in kernel.find(_GET_SOCKETS, query, DUMP):
                _, retransmissions, name, unsent = _SOCKET.unpack_from(body)
                local, peer = (socket.inet_ntop(family, name[at : at + size]) for at in (4, 20))
                port = int.from_bytes(name[:2], "big")
                handle = _SOCKET_QUERY.pack(family, socket.IPPROTO_TCP, 0, name)
                found.append(TcpSocket(local, port, peer, unsent, retransmissions, handle))
    return found


def abort(connections: Iterable[TcpSocket]) -> None:
    """Reset connections, and discard what they have yet to send. Not every kernel allows it."""
    with Socket(SOCK_DIAG) as kernel:
        for connection in connections:
            with contextlib.suppress(OSError):
                kernel.ask(_DESTROY_SOCKET, connection.handle)


def abort_connections(ips: Collection[str]) -> None:
    """Abort the connections of addresses that change hands, in this thread's namespace.

    Otherwise TCP would send what it still has for the previous owner to the next one.
    """
    if packed := set(map(_destination, ips)):
        abort(each for each in tcp_sockets() if _destination(each.peer_ip) in packed)


def family_of(ip: str) -> int:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def _packed_mac(mac: str) -> bytes:
    return bytes.fromhex(mac.replace(":", ""))


def _destination(ip: str) -> bytes:
    return attribute(_DESTINATION, socket.inet_pton(family_of(ip), ip))


def _neighbour(index: int, ip: str, state: int = 0) -> bytes:
    return _NEIGHBOUR.pack(family_of(ip), index, state) + _destination(ip)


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
