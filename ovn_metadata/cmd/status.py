"""Show the running agent's connections, its backend, and its networks and guests.

Exit status 1 if something is not served; 'explain' then says why.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Iterator
from typing import Any

from ovn_metadata.cmd import output
from ovn_metadata.config import reading
from ovn_metadata.diagnosis import overview
from ovn_metadata.model import is_uuid

_UNITS_S = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    found = overview.gather(reading.load(args.config_flags))
    output.report(args, found, "\n\n".join(_paragraphs(found)))
    return int(not found["ok"])


def _paragraphs(found: dict[str, Any]) -> Iterator[str]:
    if found["agent"]:
        yield _table(["part", "state", "detail"], list(_parts(found)))
    if networks := found["networks"]:
        yield _table(
            ["network", "datapath", "state", "guests", "error"],
            [
                [each[key] for key in ("id", "datapath", "state", "guests", "error")]
                for each in networks
            ],
        )
    if guests := found["guests"]:
        yield _table(
            ["port", "instance", "network", "address", "state", "last request", "last error"],
            [_guest(guest) for guest in guests],
        )
    problems = [
        f"{output.paint('problem', 'red')}: {output.printable(each)}" for each in found["problems"]
    ]
    yield "\n".join(problems) or output.paint(
        "Every guest is served." if guests else "No guest is plugged in here.", "green"
    )


def _table(columns: list[str], rows: list[list[Any]]) -> str:
    return output.table(columns, [[str(cell) or "-" for cell in row] for row in rows])


def _parts(found: dict[str, Any]) -> Iterator[list[str]]:
    agent, backend = found["agent"], found["backend"]
    datapaths = ",".join(agent["datapaths"])
    yield ["agent", "running", f"{agent['version']}, pid {agent['pid']}, datapaths {datapaths}"]
    for name, connection in found["connections"].items():
        yield [name, "connected" if connection["connected"] else "away", connection["remote"]]
    if backend:
        place = backend.get("url") or f"{backend['instances']} instances in {backend['directory']}"
        state = "faulty" if backend["problems"] or backend["failing_since"] else "answers"
        yield [
            "backend",
            state,
            "; ".join([f"{backend['name']}, {place}", *backend["problems"][:1]]),
        ]


def _guest(guest: dict[str, Any]) -> list[str]:
    request, error = guest["last_request"], guest["last_error"]
    return [
        guest["port"],
        guest["instance"],
        guest["network"][:8] if is_uuid(guest["network"]) else guest["network"],
        " ".join(guest["addresses"] or guest["macs"]),
        guest["state"],
        f"{request['status']}, {_age(request['time'])}" if request else "",
        guest["error"] or (f"{error['error']}, {_age(error['time'])}" if error else ""),
    ]


def _age(then: float) -> str:
    seconds = max(0, time.time() - then)
    unit = next((name for name, size in _UNITS_S.items() if seconds >= 2 * size), "s")
    return f"{seconds // _UNITS_S[unit]:.0f} {unit} ago"
