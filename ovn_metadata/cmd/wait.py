"""Block until each port's network is published by the chassis that holds the port.

A launcher plugs a guest's ports, runs this, and then starts the guest, whose first request is
then answered. On a time-out it says what is missing and exits 1. The database is
[ovn] ovn_sb_connection.
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
import sys

from ovn_metadata.cmd import arguments, output
from ovn_metadata.config import reading
from ovn_metadata.errors import InputError
from ovn_metadata.ovn.southbound import boot_gate

DEFAULT_TIMEOUT_S = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ports", nargs="+", metavar="PORT", help="a logical switch port's name")
    parser.add_argument(
        "--timeout",
        type=arguments.seconds,
        default=DEFAULT_TIMEOUT_S,
        metavar="S",
        help=f"seconds to wait; 0 looks once (default: {DEFAULT_TIMEOUT_S})",
    )
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    for name in args.ports:
        if not name or not name.isprintable():
            raise InputError(f"{name!r} is not the name of a port")
    remote = reading.load(args.config_flags).southbound
    logging.getLogger().addHandler(logging.NullHandler())  # the result says what went wrong
    ports = boot_gate.wait(remote, args.ports, args.timeout)
    late = [port for port in ports if port.missing]
    output.report(
        args,
        {
            "ready": not late,
            "ports": [{**dataclasses.asdict(port), "ready": not port.missing} for port in ports],
        },
        "\n".join(
            f"{port.port}: ready on chassis {', '.join(port.chassis)}"
            for port in ports
            if not port.missing
        ),
    )
    if args.format == "text":
        for port in late:
            print(
                f"ovn-metadata: port {port.port} is not ready after {args.timeout:g} s: "
                f"{port.missing}",
                file=sys.stderr,
            )
    return int(bool(late))
