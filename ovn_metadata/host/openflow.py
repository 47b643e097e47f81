"""Talks OpenFlow to a bridge, mostly through ovs-ofctl. Runs in the helper."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import socket
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, helper
from ovn_metadata.host.helper import privileged
from ovn_metadata.system import programs, unix_socket

HIGHEST_OFPORT = 0xFEFF
COUNT_TIMEOUT_S = 2

_PROTOCOLS = "--protocols=OpenFlow13,OpenFlow14,OpenFlow15"
_DIFFERENT = 2  # the exit status of diff-flows

_OPENFLOW_13 = 4
_HELLO, _MULTIPART_REQUEST, _MULTIPART_REPLY, _AGGREGATE = 0, 18, 19, 2
_ANY = 0xFFFFFFFF
_HEADER = struct.Struct("!BBHI")  # version, type, length, transaction
_AGGREGATE_REQUEST = struct.Struct("!HH4xB3xII4xQQ")
_AGGREGATE_REPLY = struct.Struct("!24xI4x")  # of which we want the number of flows
_NO_MATCH = struct.pack("!HH4x", 1, 4)
_IN_PORT = struct.Struct("!HHII4x")  # a match: its type and length, the field, and the ofport

Query = tuple[str, int, int, int]  # a bridge, a cookie, its mask, and an in_port of table 0, or 0

# Kept open, because a handshake costs ovs-vswitchd several rounds over all its ports.
_connections: dict[Path, socket.socket] = {}


class OldProtocol(HostError):
    """The bridge speaks no version of OpenFlow that has bundles."""


def target(bridge: str) -> str:
    """Return a bridge's management socket: beside the database's, or where ovs-ofctl looks."""
    kind, _, database = helper.settings().config.vswitch.addresses[0].partition(":")
    beside = Path(database).with_name(f"{checks.bridge(bridge)}.mgmt")
    return f"unix:{beside}" if kind == "unix" and beside.exists() else bridge


def ofctl(*arguments: str, stdin: str = "", any_version: bool = False) -> str:
    protocols = _PROTOCOLS + (",OpenFlow10,OpenFlow11,OpenFlow12" if any_version else "")
    try:
        return programs.run("ovs-ofctl", protocols, "--no-names", *arguments, stdin=stdin)
    except HostError as error:
        if "version negotiation failed" in str(error):
            raise OldProtocol(
                "the bridge does not speak OpenFlow 1.3 or later; add OpenFlow13 to its protocols"
            ) from None
        raise


def differences(bridge: str, flows: Sequence[str]) -> str:
    """Return the flows that are on the bridge or in `flows`, but not the same in both."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        done = subprocess.run(
            [programs.find("ovs-ofctl"), _PROTOCOLS, "diff-flows", target(bridge), "/dev/stdin"],
            input="\n".join(flows),
            capture_output=True,
            text=True,
            errors="replace",
            timeout=programs.TIMEOUT_S,
        )
        if done.returncode in (0, _DIFFERENT):
            return done.stdout
    raise HostError(f"cannot read the flows of {bridge}; is ovs-vswitchd running?")


@privileged
def count_flows(queries: Sequence[Query]) -> Sequence[int | None]:
    """Return how many flows match each query; None if its bridge does not answer.

    This is asked all the time, so it starts no program unless a bridge shuns OpenFlow 1.3.
    """
    counts: list[int | None] = []
    for bridge, group in itertools.groupby(queries, lambda query: query[0]):
        matches = [
            (_cookie(cookie), _cookie(mask), checks.number(ofport, 0, HIGHEST_OFPORT))
            for _, cookie, mask, ofport in group
        ]
        counts += _count(checks.bridge(bridge), matches) or [None] * len(matches)
    return counts


def _cookie(value: int) -> int:
    return checks.number(value, 0, 2**64 - 1)


def _count(bridge: str, queries: Sequence[tuple[int, int, int]]) -> list[int] | None:
    where = target(bridge)
    usual = Path(os.environ.get("OVS_RUNDIR", "/run/openvswitch"), f"{bridge}.mgmt")
    path = usual if where == bridge else Path(where.removeprefix("unix:"))
    requests = [_aggregate_request(*query) for query in queries]
    try:
        if kept := _connections.pop(path, None):
            with contextlib.suppress(ConnectionError, struct.error):  # ovs-vswitchd has restarted
                return _exchange(path, kept, requests)
        return _exchange(
            path, unix_socket.connect(path, COUNT_TIMEOUT_S), requests, _message(_HELLO)
        )
    except (TimeoutError, ConnectionRefusedError):
        return None
    except (OSError, struct.error):
        with contextlib.suppress(HostError, IndexError):
            return [_count_by_ofctl(where, *query) for query in queries]
        return None


def _count_by_ofctl(where: str, cookie: int, mask: int, ofport: int) -> int:
    match = f"cookie={cookie:#x}/{mask:#x}" + f",table=0,in_port={ofport}" * bool(ofport)
    reply = ofctl("dump-aggregate", where, match, any_version=True)
    return int(re.findall(r"flow_count=(\d+)", reply)[0])


def _aggregate_request(cookie: int, mask: int, ofport: int) -> bytes:
    table, match = (0, _IN_PORT.pack(1, 12, 0x80000004, ofport)) if ofport else (0xFF, _NO_MATCH)
    body = _AGGREGATE_REQUEST.pack(_AGGREGATE, 0, table, _ANY, _ANY, cookie, mask)
    return _message(_MULTIPART_REQUEST, body + match)


def _message(kind: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(_OPENFLOW_13, kind, _HEADER.size + len(body), 0) + body


def _exchange(
    path: Path, switch: socket.socket, requests: Sequence[bytes], hello: bytes = b""
) -> list[int]:
    """Send all requests at once, and keep the connection if all are answered."""
    counts: list[int] = []
    with contextlib.ExitStack() as on_failure, switch.makefile("rb") as replies:
        on_failure.enter_context(switch)
        switch.sendall(b"".join([hello, *requests]))
        while len(counts) < len(requests):
            _, kind, length, _ = _HEADER.unpack(replies.read(_HEADER.size))
            reply = replies.read(length - _HEADER.size)
            if kind == _MULTIPART_REPLY:
                counts += _AGGREGATE_REPLY.unpack(reply)
        on_failure.pop_all()
    _connections[path] = switch
    return counts
