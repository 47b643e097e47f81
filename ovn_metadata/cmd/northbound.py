"""Manage the northbound rows that bring guests' requests to the agent, for OVN without Neutron.

Every logical switch with guest ports gets a metadata localport, and a route to 169.254.169.254
in its DHCP replies and in its routers. What Neutron manages is left alone, and so is a switch
with external_ids:ovn-metadata=off. The database is [ovn] ovn_nb_connection.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import logging
import signal
import sys
from collections.abc import Iterator
from typing import Any

from ovn_metadata.cmd import arguments, output
from ovn_metadata.config import Remote, reading
from ovn_metadata.ovn.northbound import plan
from ovn_metadata.ovn.northbound.apply import Northbound
from ovn_metadata.ovn.northbound.changes import Plan
from ovn_metadata.ovn.northbound.watch import Watcher
from ovn_metadata.system import threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = arguments.actions(parser)
    epilog = "Exits 1 if an error is reported; the rest of the work is still done."
    for name, steps, summary in [
        ("sync", plan.SYNC, "add, update and remove our rows to suit the switches and routers"),
        ("remove", plan.REMOVE, "take back all that sync wrote; stop every watching copy first"),
    ]:
        flags = argparse.ArgumentParser(add_help=False)
        add = arguments.adder(flags)
        if name == "sync":
            add("--watch", "keep running and follow changes; JSON is one object a line")
        add("--dry-run", "print what would change, and change nothing")
        description = f"{summary.capitalize()}."
        action(name, steps, summary, description=description, epilog=epilog, parents=[flags])


def run(args: argparse.Namespace) -> int:
    remote = reading.load(args.config_flags).northbound
    if getattr(args, "watch", False):
        return _watch(args, remote)
    logging.getLogger().addHandler(logging.NullHandler())  # a failure is raised as well
    northbound = Northbound(remote, args.action)
    with contextlib.closing(northbound.database):
        northbound.connect()
        done = northbound.preview() if args.dry_run else northbound.converge()
    output.report(args, _as_data(args, done), [*_lines(done), _summary(args, done)])
    return int(any(problem.level == "error" for problem in done.problems))


def _watch(args: argparse.Namespace, remote: Remote) -> int:
    def report(fresh: Plan) -> None:
        lines = [json.dumps(_as_data(args, fresh))] if args.format == "json" else _lines(fresh)
        print("\n".join(lines), flush=True)

    logging.basicConfig(level=logging.WARNING, format="ovn-metadata: %(message)s")
    logging.getLogger("ovn_metadata").setLevel(logging.INFO)
    # A transaction is all or nothing, so there is never anything to finish.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    threads.end_process_on_failure()
    Watcher(remote, dry_run=args.dry_run, report=report).start()
    threads.handle_signals()


def _as_data(args: argparse.Namespace, done: Plan) -> dict[str, Any]:
    return {
        "dry_run": args.dry_run,
        "changes": [dataclasses.asdict(change) for change in done.changes],
        "problems": [dataclasses.asdict(problem) for problem in done.problems],
    }


def _lines(done: Plan) -> Iterator[str]:
    yield from map(str, done.changes)
    for problem in done.problems:
        colour = "red" if problem.level == "error" else "yellow"
        yield f"{output.paint(problem.level, colour)}: {problem}"


def _summary(args: argparse.Namespace, done: Plan) -> str:
    if not done.changes:
        return "nothing to change"
    count = f"{len(done.changes)} change{'s' if len(done.changes) > 1 else ''}"
    return f"dry run: {count} not made" if args.dry_run else f"{count} made"
