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
from collections.abc import Iterator

from ovn_metadata.cmd import arguments, output
from ovn_metadata.config import Config, reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.ovn.southbound import boot_gate
from ovn_metadata.system import control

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
    config = reading.load(args.config_flags)
    logging.getLogger().addHandler(logging.NullHandler())  # the result says what went wrong
    ports = boot_gate.wait(config.southbound, args.ports, args.timeout)
    if any(port.missing for port in ports):
        ports = list(_with_agents_word(config, ports))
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
                f"{output.printable(port.missing)}",
                file=sys.stderr,
            )
    return int(bool(late))


def _with_agents_word(
    config: Config, ports: list[boot_gate.Readiness]
) -> Iterator[boot_gate.Readiness]:
    """The southbound only shows that a network is not published. Its agent, if here, knows why."""
    try:
        attachments = control.status(config.state.agent_control)["sites"]
    except Error:
        attachments = []
    known = {port["name"]: port for attachment in attachments for port in attachment["ports"]}
    for port in ports:
        if port.missing and (error := known.get(port.port, {}).get("error")):
            port = dataclasses.replace(port, missing=f"the agent here does not serve it: {error}")
        yield port
