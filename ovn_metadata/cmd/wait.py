"""Block until a guest's first request would be answered.

A launcher plugs a guest's ports, runs this, and then lets the guest boot. For an OVN port, the
chassis that holds it must have published its network, and its agent must answer; the database is
[ovn] ovn_sb_connection. On the other datapaths the agent on this host must serve the guest, which
is named by its instance, domain or port. On a time-out this says what is missing and exits 1.
To wait until a guest has booted, use 'instance wait'.
"""

from __future__ import annotations

import argparse
import dataclasses
import logging
import sys
import time
from typing import Any

from ovn_metadata.cmd import arguments, output
from ovn_metadata.config import Config, reading
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.errors import Error, InputError
from ovn_metadata.ovn.southbound import boot_gate
from ovn_metadata.ovn.southbound.boot_gate import Readiness
from ovn_metadata.system import control
from ovn_metadata.system.backoff import Backoff

DEFAULT_TIMEOUT_S = 30

_NOT_SERVED = "the agent here does not serve it"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = arguments.adder(parser)
    what = "a logical switch port; without OVN, an instance, a domain or a port"
    add("names NAME", what, nargs="+")
    what = f"seconds to wait; 0 looks once (default: {DEFAULT_TIMEOUT_S})"
    add("--timeout S", what, type=arguments.seconds, default=DEFAULT_TIMEOUT_S)
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    for name in args.names:
        if not name or not name.isprintable():
            raise InputError(f"{name!r} is not the name of a port or an instance")
    config = reading.load(args.config_flags)
    logging.getLogger().addHandler(logging.NullHandler())  # the result says what went wrong
    found = _wait(config, args.names, time.monotonic() + args.timeout)
    late = [each for each in found if each.missing]
    ports = [{**dataclasses.asdict(each), "ready": not each.missing} for each in found]
    lines = [
        f"{each.port}: ready" + (f" on chassis {', '.join(each.chassis)}" if each.chassis else "")
        for each in found
        if not each.missing
    ]
    output.report(args, {"ready": not late, "ports": ports}, lines)
    for each in late if args.format == "text" else ():
        text = f"{each.port} is not ready after {args.timeout:g} s: {each.missing}"
        print(f"ovn-metadata: {output.printable(text)}", file=sys.stderr)
    return int(bool(late))


def _wait(config: Config, names: list[str], deadline: float) -> list[Readiness]:
    has_only_ovn = all(DATAPATHS[each].source == "ovn" for each in config.datapaths)
    gated: dict[str, Readiness] = {}
    pauses = Backoff(0.05, 0.5)
    while True:
        here = {} if has_only_ovn else _ask_agent(config, names, on_ovn=False)
        passed = {name for name, each in gated.items() if not each.missing}
        if ports := sorted(set(names) - passed - here.keys()):
            timeout_s = max(deadline - time.monotonic(), 0) if has_only_ovn else 0
            gated |= {
                each.port: each for each in boot_gate.wait(config.southbound, ports, timeout_s)
            }
        found = [here.get(name) or gated[name] for name in dict.fromkeys(names)]
        if time.monotonic() >= deadline or not any(each.missing for each in found):
            break
        time.sleep(pauses.next_s())
    # The southbound only shows that a network is not published. Its agent, if here, knows why.
    late = [name for name, each in gated.items() if each.missing]
    causes = _ask_agent(config, late, on_ovn=True) if late else {}
    return [
        dataclasses.replace(each, missing=own.missing)
        if (own := causes.get(each.port)) and own.missing.startswith(_NOT_SERVED)
        else each
        for each in found
    ]


def _ask_agent(config: Config, names: list[str], *, on_ovn: bool) -> dict[str, Readiness]:
    """Return what this host's agent says of each name, but those that are left to OVN."""
    unknown = "the agent has no such guest; check the name, and that its domain has been started"
    ports: list[dict[str, Any]] = []
    try:
        for attachment in control.status(config.state.agent_control)["attachments"]:
            if (DATAPATHS[attachment["datapath"]].source == "ovn") == on_ovn:
                ports += [port for port in attachment["ports"] if port["state"] != "unused"]
    except Error as error:
        unknown = str(error)
    found = {} if config.uses("southbound") else {name: Readiness(name, unknown) for name in names}
    for name in names:
        own = [
            port
            for port in ports
            if name in (port["name"], port["instance"], port["instance_name"])
        ]
        if own:
            causes = [
                f"{_NOT_SERVED}: {port['error']}" if port["error"] else "it is being set up"
                for port in own
                if port["state"] != "served"
            ]
            found[name] = Readiness(name, max(causes, default=""))
    return found
