"""Check the options, Python, the kernel, the programs, the files and the connections.

It changes nothing, and may run beside the agent. Run it as root: it then tries the files, the
privileged helper and the connections as the agent's user.
Exit status: 0 fine, 1 a fault, 2 the options cannot be read.
"""

from __future__ import annotations

import argparse
import logging

from ovn_metadata.cmd import arguments, output
from ovn_metadata.diagnosis import requirements
from ovn_metadata.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.adder(parser)("--offline", "do not try the helper, the databases or Nova")
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    logging.getLogger().addHandler(logging.NullHandler())  # the result says what went wrong
    found = [requirements.python()]
    if found[0].state == "ok":  # or this import would fail
        from ovn_metadata.diagnosis import checkup

        found += checkup.check(args.config_flags, connect=not args.offline)
    faults = [verdict for verdict in found if verdict.state == "fault"]
    summary = f"{len(faults)} to fix" if faults else "The configuration is fine."
    data = {"ok": not faults, "checks": [verdict._asdict() for verdict in found]}
    output.report(args, data, [*output.verdicts(found), summary])
    if faults and faults[-1].name == "options":  # without which there are no other checks
        return InputError.exit_status
    return int(bool(faults))
