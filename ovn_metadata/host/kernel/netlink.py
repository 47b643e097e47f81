"""The netlink requests of the datapaths, packed by hand: every network, port or NIC repeats them.

pyroute2 takes some thirty times as long for each, and a fifth of a second to import, which a
booting guest would wait for; nor can it encode a classic BPF filter or a chain on a link.
"""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import os
import random
import socket
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from ipaddress import IPv4Interface, IPv6Interface
from typing import Any, NamedTuple

from ovn_metadata.host.kernel import netns
from ovn_metadata.host.kernel.links import Link

SOCK_DIAG, NETFILTER = 4, 12
ACK, ECHO, REPLACE, EXCLUSIVE, CREATE, DUMP = 0x4, 0x8, 0x100, 0x200, 0x400, 0x300
NEW_LINK, DELETE_LINK, GET_LINK = 16, 17, 18
NEW_ADDRESS, DELETE_ADDRESS, GET_ADDRESS = 20, 21, 22
NEW_ROUTE, DELETE_ROUTE, GET_ROUTE = 24, 25, 26
NEW_NEIGHBOUR, DELETE_NEIGHBOUR, GET_NEIGHBOUR = 28, 29, 30
NEW_RULE, GET_RULE, NEW_QDISC, DELETE_QDISC, GET_QDISC = 32, 34, 36, 37, 38
NEW_FILTER, DELETE_FILTER, GET_FILTER = 44, 45, 46
IFLA_ADDRESS, IFLA_IFNAME, IFLA_LINKINFO, IFLA_IFALIAS = 1, 3, 18, 20
NUD_NOARP, NUD_PERMANENT, RT_TABLE_MAIN = 0x40, 0x80, 254

_REQUEST, _ERROR, _DONE, _NESTED = 0x1, 2, 3, 0x8000
_SOL_NETLINK, _STRICT_CHECK = 270, 12
_IFLA_MTU, _IFLA_LINK, _IFLA_MASTER, _IFLA_GROUP, _IFLA_LINK_NETNSID = 4, 5, 10, 27, 37
_IFLA_NET_NS_FD, _IFLA_NUM_TX_QUEUES, _IFLA_NUM_RX_QUEUES = 28, 31, 32
_IFF_UP, _IFF_NOARP, _IFF_LOWER_UP, _IFA_F_NODAD = 0x1, 0x80, 0x10000, 0x2
_RT_SCOPE_LINK, _RT_SCOPE_HOST, _RTNH_F_ONLINK, _RTPROT_STATIC = 253, 254, 0x4, 4
_MACVLAN_MODES = {1: "private", 2: "vepa", 4: "bridge", 8: "passthru", 16: "source"}
_GET_NSID, _NETNSA_NSID, _NETNSA_FD = 90, 1, 3
_DESTINATION, _IFA_LOCAL, _NDA_LLADDR, _RTA_OIF, _UNICAST = 1, 2, 2, 4, 1
_RTA_GATEWAY, _PRIORITY, _FROM_LINK, _MARK, _LOCAL, _TO_TABLE = 5, 6, 3, 10, 2, 1
_GET_SOCKETS, _DESTROY_SOCKET = 20, 21
_LISTENING, _TIME_WAIT, _CLOSED = 1 << 10, 1 << 6, 1 << 7  # masks of TCP states

_MESSAGE, _ATTRIBUTE, _LINK = struct.Struct("=IH10x"), struct.Struct("=HH"), struct.Struct("=4xiII")
_ADDRESS = struct.Struct("=BBBxI")  # family, prefix length, flags, link
_NEIGHBOUR = struct.Struct("=B3xiH2x")  # family, link, state
_ROUTE = struct.Struct("=BB2xBBBBI")  # family, prefix length, table, protocol, scope, type, flags
_SOCKET_QUERY = struct.Struct("=BB2xI48s")  # family, protocol, states, id
_SOCKET = struct.Struct("=B2xB48s8xI")  # family, retransmissions, id, bytes to send

_GROUP_LINKS, _GROUP_TC = 0x1, 0x8
_TC, _MIRRED = struct.Struct("=4xiIII"), struct.Struct("=8xi8xiI")  # link, handle, parent, priority
_KIND, _OPTIONS, _PARAMETERS, _STOLEN, _OUR_FILTER = 1, 2, 2, 4, 0xA9FEA9FE
_BPF_ACTIONS, _BPF_LENGTH, _BPF_PROGRAM, _BPF_FLAGS, _DIRECT_ACTION = 1, 4, 5, 8, 1
_REDIRECTS = ["", "egress", "", "ingress", ""]  # the others are mirrors
_HTB_WITHOUT_CLASSES = struct.pack("=HHII12x", 24, 2, 3, 10)  # it delays nothing

_FAMILIES = {"inet": b"\1\0\0\0", "netdev": b"\5\0\0\0", "bridge": b"\7\0\0\0"}
_GET_TABLE, _DELETE_TABLE, _NEW_CHAIN, _GET_CHAIN, _DELETE_CHAIN = range(0xA01, 0xA06)
_NEW_NFT_RULE, _GET_NFT_RULE, _GET_GENERATION = 0xA06, 0xA07, 0xA10
_NEW_ELEMENT, _GET_ELEMENT, _DELETE_ELEMENT = range(0xA0C, 0xA0F)
_CHAIN_NAME, _CHAIN_HOOK, _CHAIN_POLICY, _CHAIN_TYPE = 3, 4, 5, 7
_RULE_CHAIN, _EXPRESSIONS, _COMMENT, _GOTO = 2, 4, 7, struct.pack("!i", -4)
_BEGIN, _END = ((kind, 0, b"\0\0\0\x0a") for kind in (16, 17))  # of a transaction

Request = tuple[int, int, bytes]  # type, flags and body


class Route(NamedTuple):
    """A route to `ip`, with that as its gateway; with none, one that makes every address local."""

    family: int
    table: int
    link: int
    ip: str = ""
    metric: int = 0
    cidr: str = ""  # to lead to all of these, and not to the gateway alone


class Filter(NamedTuple):
    """A tc filter of ours: a classic BPF program."""

    hook: str  # ingress or egress
    priority: int
    program: bytes
    redirect: tuple[str, int] | None = None  # a hook and a link; or the program gives the verdict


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
        for name, bit, sets in [("up", _IFF_UP, True), ("arp", _IFF_NOARP, False)]:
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

    def _dump(
        self, kind: int, header: struct.Struct, query: bytes = b""
    ) -> Iterator[tuple[Any, dict[int, bytes]]]:
        for body in self.find(kind, query or bytes(header.size), DUMP):
            yield header.unpack_from(body), attributes(body[header.size :])

    def addresses(self, index: int) -> set[IPv4Interface | IPv6Interface]:
        return {
            ipaddress.ip_interface((fields[_DESTINATION], length))
            for family in (socket.AF_INET, socket.AF_INET6)
            for (found, length, _, link), fields in self._dump(
                GET_ADDRESS, _ADDRESS, _ADDRESS.pack(family, 0, 0, index)
            )
            if (found, link) == (family, index)  # without IPv6, the kernel dumps every family
        }

    def ensure_addresses(self, index: int, cidrs: Iterable[str]) -> bool:
        """Give a link these, and no others but IPv6 link-local ones. Return if any differed."""
        wanted, found = set(map(ipaddress.ip_interface, cidrs)), self.addresses(index)
        unwanted = [each for each in found - wanted if each.version == 4 or not each.is_link_local]
        for each in [*unwanted, *sorted(wanted - found, key=str)]:
            no_dad = _IFA_F_NODAD * (each.version == 6)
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
            if link == index and state & NUD_PERMANENT
        }

    def neighbour(self, index: int, ip: str) -> str:
        """Return the MAC in an address's entry, permanent or learnt, or ""."""
        entry = b"".join(self.find(GET_NEIGHBOUR, _neighbour(index, ip)))
        return attributes(entry[_NEIGHBOUR.size :]).get(_NDA_LLADDR, b"").hex(":")

    def put_neighbour(self, index: int, ip: str, mac: str) -> None:
        entry = _neighbour(index, ip, NUD_PERMANENT)
        self.ask(NEW_NEIGHBOUR, entry + attribute(_NDA_LLADDR, _packed_mac(mac)), CREATE | REPLACE)

    def delete_neighbour(self, index: int, ip: str) -> None:
        self.find(DELETE_NEIGHBOUR, _neighbour(index, ip))

    def host_routes(self, index: int) -> set[str]:
        """Return the addresses that have a static route of their own by a link."""
        ours = RT_TABLE_MAIN, _RTPROT_STATIC, struct.pack("=I", index)
        return {
            socket.inet_ntop(family, fields[_DESTINATION])
            for (family, length, table, protocol, *_), fields in self._dump(GET_ROUTE, _ROUTE)
            if (table, protocol, fields.get(_RTA_OIF)) == ours
            and length == 8 * len(fields.get(_DESTINATION, b"-"))
        }

    def change_host_routes(self, index: int, add: Iterable[str], drop: Iterable[str]) -> None:
        def route(ip: str) -> bytes:
            kind = RT_TABLE_MAIN, _RTPROT_STATIC, _RT_SCOPE_LINK
            header = _ROUTE.pack(family_of(ip), 128 if ":" in ip else 32, *kind, _UNICAST, 0)
            return header + _destination(ip) + attribute(_RTA_OIF, index)

        for ip in drop:
            self.find(DELETE_ROUTE, route(ip))
        for ip in add:
            self.ask(NEW_ROUTE, route(ip), CREATE | REPLACE)

    def ensure_route(self, route: Route, *, dry_run: bool = False) -> bool:
        """Add a route unless it exists, and return whether it was missing."""
        family, table, link, ip, metric, cidr = route
        kind, by_link = _UNICAST if ip else _LOCAL, attribute(_RTA_OIF, link)
        query = _ROUTE.pack(family, 0, table, 0, 0, kind, 0) + by_link
        length, wanted = 0, {}
        if ip:
            target, gateway = ipaddress.ip_interface(cidr or ip), socket.inet_pton(family, ip)
            length = target.network.prefixlen
            wanted = {_DESTINATION: target.packed, _RTA_GATEWAY: gateway}
        found = self._dump(GET_ROUTE, _ROUTE, query)
        is_missing = not any(at[1] == length and wanted.items() <= it.items() for at, it in found)
        if is_missing and not dry_run:
            scope = 0 if ip else _RT_SCOPE_HOST
            flags = _RTNH_F_ONLINK * bool(ip and family == socket.AF_INET)
            body = _ROUTE.pack(family, length, table, _RTPROT_STATIC, scope, kind, flags)
            body += b"".join(map(attribute, wanted, wanted.values()))
            self.ask(NEW_ROUTE, body + by_link + attribute(_PRIORITY, metric), CREATE | REPLACE)
        return is_missing

    def ensure_rule(self, family: int, by: int | str, table: int, *, dry_run: bool = False) -> bool:
        """Send packets to a table `by` their mark or their link's name. Return if that was new."""
        match = attribute(_FROM_LINK if isinstance(by, str) else _MARK, by)
        rules = self.find(GET_RULE, _ROUTE.pack(family, 0, 0, 0, 0, 0, 0), DUMP)
        is_missing = not any(match in it and _ROUTE.unpack_from(it)[2] == table for it in rules)
        if is_missing and not dry_run:
            header = _ROUTE.pack(family, 0, table, 0, 0, _TO_TABLE, 0)
            self.ask(NEW_RULE, header + match + attribute(_PRIORITY, table), CREATE)
        return is_missing

    def qdisc(self, link: int, parent: int) -> tuple[str, int]:
        """Return a qdisc's kind and handle. The kernel's default has no handle."""
        for body in self.find(GET_QDISC, _TC.pack(link, 0, parent, 0), ECHO):
            return text(attributes(body[_TC.size :])[_KIND]), _TC.unpack_from(body)[1]
        return "", 0

    def put_qdisc(self, link: int, parent: int, kind: str, handle: int) -> None:
        options = nested(_OPTIONS, _HTB_WITHOUT_CLASSES * (kind == "htb"))
        body = _TC.pack(link, handle, parent, 0) + attribute(_KIND, kind) + options
        self.ask(NEW_QDISC, body, CREATE | REPLACE)

    def delete_qdisc(self, link: int, parent: int, handle: int = 0) -> None:
        self.find(DELETE_QDISC, _TC.pack(link, handle, parent, 0))

    def filters(self, link: int, parent: int, hook: str) -> list[Filter | None]:
        """Return the filters of one of a link's hooks; None for each that is another program's."""
        found: list[Filter | None] = []
        query = _TC.pack(link, 0, parent, 0)
        for (_, handle, _, priority), fields in self._dump(GET_FILTER, _TC, query):
            if handle == _OUR_FILTER and text(fields[_KIND]) == "bpf":
                options = attributes(fields[_OPTIONS])
                action = attributes(attributes(options.get(_BPF_ACTIONS, b"")).get(1, b""))
                redirect = None
                if text(action.get(_KIND, b"")) == "mirred":
                    _, how, target = _MIRRED.unpack(attributes(action[_OPTIONS])[_PARAMETERS])
                    redirect = _REDIRECTS[how], target
                found.append(Filter(hook, priority >> 16, options.get(_BPF_PROGRAM, b""), redirect))
            elif handle:  # each priority has a heading, without one
                found.append(None)
        return found

    def put_filter(self, link: int, parent: int, wanted: Filter) -> None:
        verdict = attribute(_BPF_FLAGS, _DIRECT_ACTION)
        if wanted.redirect:
            hook, target = wanted.redirect
            where = attribute(_PARAMETERS, _MIRRED.pack(_STOLEN, _REDIRECTS.index(hook), target))
            action = nested(1, attribute(_KIND, "mirred"), nested(_OPTIONS, where))
            verdict = nested(_BPF_ACTIONS, action)
        length = attribute(_BPF_LENGTH, struct.pack("=H", len(wanted.program) // 8))
        options = nested(_OPTIONS, length, attribute(_BPF_PROGRAM, wanted.program), verdict)
        self.ask(NEW_FILTER, _filter_header(link, parent, wanted) + options, CREATE)

    def delete_filter(self, link: int, parent: int, found: Filter) -> None:
        self.find(DELETE_FILTER, _filter_header(link, parent, found))


def _filter_header(link: int, parent: int, each: Filter) -> bytes:
    every_protocol = socket.htons(3)
    header = _TC.pack(link, _OUR_FILTER, parent, each.priority << 16 | every_protocol)
    return header + attribute(_KIND, "bpf")


class Events(Socket):
    """Hears of changes to the namespace's links, and if asked their tc filters. Anyone may."""

    def __init__(self, *, tc: bool = False) -> None:
        super().__init__()
        self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 20)
        self.setblocking(False)
        self.bind((0, _GROUP_LINKS | _GROUP_TC * tc))

    def take(self) -> list[tuple[int, int, Link | None]] | None:
        """Return each event's type, link index and new link; None if some events were lost."""
        found: list[tuple[int, bytes]] = []
        is_whole = True
        with contextlib.suppress(BlockingIOError):
            while True:
                try:
                    found += messages(self.recv(1 << 16))
                except OSError as error:
                    if error.errno != errno.ENOBUFS:
                        raise
                    is_whole = False
        events = [
            (kind, _LINK.unpack_from(body)[0], parse_link(body) if kind == NEW_LINK else None)
            for kind, body in found
            if body[0] == socket.AF_UNSPEC  # a bridge announces its ports in a family of its own
        ]
        return events if is_whole else None


class Nftables(Socket):
    """Reads rules, and edits what one link has in a table of the netdev family.

    That is a chain of the link's name on its ingress, and its `values` in maps, by their names.
    """

    def __init__(self) -> None:
        super().__init__(NETFILTER)

    def generation(self) -> int:
        """Return a number that each transaction raises by one."""
        return int.from_bytes(attributes(self.ask(_GET_GENERATION, bytes(4))[0][4:])[1], "big")

    def chains(self) -> list[str]:
        found = self.ask(_GET_CHAIN, _FAMILIES["netdev"], DUMP)
        return [text(attributes(body[4:])[_CHAIN_NAME]) for body in found]

    def rules(self, family: str, table: str, chain: str = "") -> list[tuple[str, bytes]]:
        """Return each rule's comment, and the rule as the kernel encodes it."""
        query = _table(table, family) + (attribute(_RULE_CHAIN, chain) if chain else b"")
        found = [body[4:] for body in self.find(_GET_NFT_RULE, query, DUMP)]
        return [(text(attributes(rule).get(_COMMENT, b"")[2:]), rule) for rule in found]

    def has_link(self, table: str, link: str, values: Mapping[str, bytes]) -> bool:
        return len(self.rules("netdev", table, link)) == 1 and all(
            value in b"".join(self.find(_GET_ELEMENT, _element(table, name, link)))
            for name, value in values.items()
        )

    def set_link_chain(
        self, table: str, link: str, values: Mapping[str, bytes], goto: str | None
    ) -> bool:
        """Have the link's frames go to a chain; with None, remove what the link has.

        It takes one transaction. Return whether there was anything to do.
        """
        chain = _table(table) + attribute(_CHAIN_NAME, link)
        candidates = [
            (_GET_TABLE, _DELETE_TABLE, _table(link)),  # version 1 gave each link a table
            (_GET_CHAIN, _DELETE_CHAIN, chain),
            *((_GET_ELEMENT, _DELETE_ELEMENT, _element(table, name, link)) for name in values),
        ]
        steps = [(delete, 0, body) for get, delete, body in candidates if self.find(get, body)]
        if goto:
            hook = nested(_CHAIN_HOOK, attribute(1, 0), attribute(2, 0), attribute(3, link))
            dropping = attribute(_CHAIN_POLICY, 0) + attribute(_CHAIN_TYPE, "filter")
            verdict = nested(2, nested(2, attribute(1, _GOTO), attribute(2, goto)))
            jump = nested(1, attribute(1, "immediate"), nested(2, attribute(1, 0), verdict))
            rule = _table(table) + attribute(_RULE_CHAIN, link) + nested(_EXPRESSIONS, jump)
            steps += [(_NEW_CHAIN, CREATE, chain + hook + dropping), (_NEW_NFT_RULE, CREATE, rule)]
            steps += [(_NEW_ELEMENT, CREATE, _element(table, n, link, values[n])) for n in values]
        if steps:
            *first, (kind, flags, body) = steps
            self.ask_together([_BEGIN, *first, (kind, flags | ACK, body), _END])
        return bool(steps)


def _table(name: str, family: str = "netdev") -> bytes:
    return _FAMILIES[family] + attribute(1, name)


def _element(table: str, map: str, link: str, value: bytes = b"") -> bytes:
    key = nested(1, attribute(1, link.encode().ljust(16, b"\0")))
    data = nested(2, attribute(1, value)) if value else b""
    return _table(table) + attribute(2, map) + nested(3, nested(1, key, data))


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


def link_header(index: int = 0) -> bytes:
    return _LINK.pack(index, 0, 0)


def parse_link(body: bytes) -> Link:
    index, flags, _ = _LINK.unpack_from(body)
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
        up=bool(flags & _IFF_UP),
        has_carrier=bool(flags & _IFF_LOWER_UP),
        alias=text(fields.get(IFLA_IFALIAS, b"")),
        group=number(_IFLA_GROUP),
        master=number(_IFLA_MASTER),
        lower=number(_IFLA_LINK),
        peer_nsid=number(_IFLA_LINK_NETNSID) if _IFLA_LINK_NETNSID in fields else None,
        mode=mode,
    )
