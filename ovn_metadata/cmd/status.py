"""Show the running agent's connections, its backend, and its networks and guests.

Exit status 1 if something is not served; 'explain' then says why.
"""

from __future__ import annotations

import argparse
import logging
import time
from collections.abc import Iterator
from typing import Any

from ovn_metadata.cmd import output
from ovn_metadata.config import reading
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.diagnosis.agent import Json
from ovn_metadata.diagnosis.overview import gather
from ovn_metadata.model import is_uuid

_UNITS_S = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "show every chassis instead, from the southbound alone; needs no agent here"
    parser.add_argument("--fleet", action="store_true", help=what)
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    config = reading.load(args.config_flags)
    if args.fleet:
        from ovn_metadata.diagnosis import fleet  # the OVSDB library is slow to import

        logging.getLogger().addHandler(logging.NullHandler())  # the error says what went wrong
        hosts = fleet.gather(config)
        found: Json = {"ok": not any(each["problems"] for each in hosts), "hosts": hosts}
        rows = [[*(each | {"problems": "; ".join(each["problems"])}).values()] for each in hosts]
        text = _table(["chassis", "host", "version", "heartbeat", "problems"], rows)
    else:
        text = "\n\n".join(_paragraphs(found := gather(config)))
    output.report(args, found, text)
    return int(not found["ok"])


def _paragraphs(found: Json) -> Iterator[str]:
    if found["agent"]:
        yield _table(["part", "state", "detail"], list(_parts(found)))
    # Without OVN each guest is a network of its own, which its row describes.
    networks = [each for each in found["networks"] if DATAPATHS[each["datapath"]].source == "ovn"]
    if networks:
        columns = ["datapath", "state", "guests", "error"]
        rows = [[each[key] for key in ["id", *columns]] for each in networks]
        yield _table(["network", *columns], rows)
    if found["guests"]:
        columns = ["port", "instance", "network", "address", "state", "last request", "last error"]
        yield _table(columns, [_guest(guest) for guest in found["guests"]])
    label = output.paint("problem", "red")
    problems = "\n".join(f"{label}: {output.printable(each)}" for each in found["problems"])
    fine = "Every guest is served." if found["guests"] else "No guest is plugged in here."
    yield problems or output.paint(fine, "green")


def _table(columns: list[str], rows: list[list[Any]]) -> str:
    return output.table(columns, [[str(cell) or "-" for cell in row] for row in rows])


def _parts(found: Json) -> Iterator[list[str]]:
    agent, datapaths = found["agent"], ",".join(found["agent"]["datapaths"])
    yield ["agent", "running", f"{agent['version']}, pid {agent['pid']}, datapaths {datapaths}"]
    for name, connection in found["connections"].items():
        yield [name, "connected" if connection["connected"] else "away", connection["remote"]]
    if backend := found["backend"]:
        place = backend.get("url") or f"{backend['instances']} instances in {backend['directory']}"
        state = "faulty" if backend["problems"] or backend["failing_since"] else "answers"
        yield ["backend", state, f"{backend['name']}, {place}"]


def _guest(guest: Json) -> list[str]:
    request, failure = guest["last_request"], guest["last_error"]
    return [
        guest["port"],
        guest["name"] or guest["instance"],
        guest["network"][:8] if is_uuid(guest["network"]) else guest["network"],
        " ".join(guest["addresses"] or guest["macs"]),
        guest["state"],
        f"{request['status']}, {_age(request['time'])}" if request else "",
        guest["error"] or (f"{failure['error']}, {_age(failure['time'])}" if failure else ""),
    ]


def _age(then: float) -> str:
    seconds = max(0, time.time() - then)
    unit = next((name for name, size in _UNITS_S.items() if seconds >= 2 * size), "s")
    return f"{seconds // _UNITS_S[unit]:.0f} {unit} ago"
