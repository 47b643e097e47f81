"""Talks OpenFlow to a bridge, mostly through ovs-ofctl. Runs in the helper."""

from __future__ import annotations

import contextlib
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
_ALL_TABLES, _ANY = 0xFF, 0xFFFFFFFF
_HEADER = struct.Struct("!BBHI")  # version, type, length, transaction
_AGGREGATE_REQUEST = struct.Struct("!HH4xB3xII4xQQHH4x")
_AGGREGATE_REPLY = struct.Struct("!24xI4x")  # of which we want the number of flows
_EMPTY_MATCH = (1, 4)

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


def count(bridge: str, cookie: int, mask: int) -> int | None:
    """Return the number of flows with a cookie, or None if the bridge does not answer.

    This is asked all the time, so it starts no program unless the bridge shuns OpenFlow 1.3.
    """
    where = target(bridge)
    usual = Path(os.environ.get("OVS_RUNDIR", "/run/openvswitch"), f"{bridge}.mgmt")
    path = usual if where == bridge else Path(where.removeprefix("unix:"))
    try:
        return _ask_for_count(path, cookie, mask)
    except (TimeoutError, ConnectionRefusedError):
        return None
    except (OSError, struct.error):
        with contextlib.suppress(HostError, IndexError):
            reply = ofctl(
                "dump-aggregate", where, f"cookie={cookie:#x}/{mask:#x}", any_version=True
            )
            return int(re.findall(r"flow_count=(\d+)", reply)[0])
        return None


def _ask_for_count(path: Path, cookie: int, mask: int) -> int:
    body = _AGGREGATE_REQUEST.pack(
        _AGGREGATE, 0, _ALL_TABLES, _ANY, _ANY, cookie, mask, *_EMPTY_MATCH
    )
    request = _message(_MULTIPART_REQUEST, body)
    if kept := _connections.pop(path, None):
        with contextlib.suppress(ConnectionError, struct.error):  # ovs-vswitchd has restarted
            return _exchange(path, kept, request)
    return _exchange(path, unix_socket.connect(path, COUNT_TIMEOUT_S), _message(_HELLO) + request)


def _message(kind: int, body: bytes = b"") -> bytes:
    return _HEADER.pack(_OPENFLOW_13, kind, _HEADER.size + len(body), 0) + body


def _exchange(path: Path, switch: socket.socket, request: bytes) -> int:
    def receive(size: int) -> bytes:
        data = b""
        while len(data) < size and (more := switch.recv(size - len(data))):
            data += more
        return data

    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(switch)
        switch.sendall(request)
        while True:
            _, kind, length, _ = _HEADER.unpack(receive(_HEADER.size))
            reply = receive(length - _HEADER.size)
            if kind == _MULTIPART_REPLY:
                flows: int = _AGGREGATE_REPLY.unpack(reply)[0]
                on_failure.pop_all()
                _connections[path] = switch
                return flows


@privileged
def ports_with_flows(bridge: str, ofports: Sequence[int]) -> Sequence[int]:
    """Return those of `ofports` from which table 0 takes packets."""
    wanted = {checks.number(ofport, 1, HIGHEST_OFPORT) for ofport in ofports}
    match = f"table=0,in_port={ofports[0]}" if len(wanted) == 1 else "table=0"
    flows = ofctl("--no-stats", "dump-flows", target(bridge), match)
    return sorted(wanted & set(map(int, re.findall(r"\bin_port=(\d+)", flows))))
