"""Remove all that the agent made on this host and in its chassis rows, and nothing else.

Guests here then get no metadata. It refuses while an agent runs. Instance files, guests'
passwords and boot reports, and macvtap NICs stay; 'northbound remove' takes back the northbound's
rows.
"""

from __future__ import annotations

import argparse
import logging

from oslo_config import cfg

from ovn_metadata.agent import cleanup
from ovn_metadata.cmd import output
from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.host import database_sockets, helper


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run", action="store_true", help="print what would be removed, and remove nothing"
    )
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    logging.getLogger().addHandler(logging.NullHandler())  # the result says what went wrong
    config = reading.build(reading.parse(cfg.CONF, args.config_flags))
    try:
        cleanup.claim(config, dry_run=args.dry_run)
    except PermissionError as error:
        raise Error(f"{error.strerror}: run this as root or as the agent's user") from None
    helper.start(config, reading.flags(cfg.CONF))
    database_sockets.reach_through_helper()
    done = cleanup.Cleanup(config, dry_run=args.dry_run)
    done.run()
    verb = "would remove" if args.dry_run else "removed"
    lines = [
        *(f"{verb} {item.kind} {item.name}" for item in done.removed),
        *(f"kept {what}" for what in done.kept),
        *(f"{output.paint('error', 'red')}: {problem}" for problem in done.problems),
    ]
    data = {
        "dry_run": args.dry_run,
        "removed": [item._asdict() for item in done.removed],
        "kept": done.kept,
        "problems": done.problems,
    }
    output.report(args, data, lines or ["nothing to remove"])
    return int(bool(done.problems))
