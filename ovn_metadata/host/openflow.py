"""Talks OpenFlow to a bridge, mostly through ovs-ofctl. Runs in the helper."""

from __future__ import annotations

import contextlib
import os
import re
import struct
import subprocess
from collections.abc import Sequence
from pathlib import Path

from ovn_metadata import unix_socket
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, helper, programs
from ovn_metadata.host.helper import privileged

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

    This is asked every second, so it starts no program unless the bridge shuns OpenFlow 1.3.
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
    with unix_socket.connect(path, COUNT_TIMEOUT_S) as switch, switch.makefile("rb") as stream:
        switch.sendall(
            _HEADER.pack(_OPENFLOW_13, _HELLO, _HEADER.size, 0)
            + _HEADER.pack(_OPENFLOW_13, _MULTIPART_REQUEST, _HEADER.size + len(body), 1)
            + body
        )
        while True:
            _, kind, length, _ = _HEADER.unpack(stream.read(_HEADER.size))
            reply = stream.read(length - _HEADER.size)
            if kind == _MULTIPART_REPLY:
                return int(_AGGREGATE_REPLY.unpack(reply)[0])


@privileged
def ports_with_flows(bridge: str, ofports: Sequence[int]) -> Sequence[int]:
    """Return those of `ofports` from which table 0 takes packets."""
    wanted = {checks.number(ofport, 1, HIGHEST_OFPORT) for ofport in ofports}
    match = f"table=0,in_port={ofports[0]}" if len(wanted) == 1 else "table=0"
    flows = ofctl("--no-stats", "dump-flows", target(bridge), match)
    return sorted(wanted & set(map(int, re.findall(r"\bin_port=(\d+)", flows))))
