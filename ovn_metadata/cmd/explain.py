"""Follow a guest's request hop by hop, and name the first hop that is broken.

It probes haproxy and the backend for real, changes nothing, and prints no secret and no user
data. While the agent is down it says so, and checks what shows from outside. If several ports
match, each is explained. Exit status 1 if a hop is broken, or if there is no such port.
"""

from __future__ import annotations

import argparse
import logging
from collections.abc import Iterator
from typing import Any

from ovn_metadata.cmd import output
from ovn_metadata.config import reading
from ovn_metadata.diagnosis.explanation import explain
from ovn_metadata.diagnosis.hops import host_hops
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.verdicts import Explanation, first_fault


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "a port or tap device, an instance's id or name, an IP or a MAC"
    parser.add_argument("port", metavar="PORT", help=what)
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    logging.getLogger().addHandler(logging.NullHandler())  # the result says what went wrong
    query = Query(reading.load(args.config_flags), args.port)
    found = explain(query)
    is_fine = not any(first_fault(each.hops) for each in found)
    data = {"query": query.text, "ok": is_fine, "ports": [_as_data(each) for each in found]}
    output.report(args, data, [line for each in found for line in ("", *_lines(each))][1:])
    return int(not is_fine)


def _as_data(explanation: Explanation) -> dict[str, Any]:
    broken = first_fault(explanation.hops)
    return explanation._asdict() | {
        "ok": not broken,
        "first_broken": broken._asdict() if broken else None,
        "hops": [hop._asdict() for hop in explanation.hops],
    }


def _lines(explanation: Explanation) -> Iterator[str]:
    facts = explanation._replace(hops=[])._asdict().items()
    yield output.paint(", ".join(f"{name} {text}" for name, text in facts if text), "bold")
    broken = first_fault(explanation.hops)
    # One next step is enough: a later fault often follows from the first.
    yield from output.verdicts(
        [hop._replace(next_step="") if broken else hop for hop in explanation.hops]
    )
    if broken:
        yield f"{output.paint('First broken hop', 'red')}: {broken.name}"
        yield f"Cause: {broken.detail}"
        yield f"Next step: {broken.next_step}"
    elif not host_hops.has_asked(explanation.hops):
        yield output.paint("Every hop holds, but no request of this guest has arrived.", "yellow")
    else:
        yield output.paint("Every hop holds: this guest is served.", "green")
