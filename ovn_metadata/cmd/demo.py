"""Build a small cloud in private namespaces, and watch two guests fetch their metadata.

The guests belong to different tenants and have the same address. Every answer is checked, and the
exit status is 1 if one is wrong. It needs root, touches nothing of this machine's network, and
leaves nothing behind.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sys
import time

from ovn_metadata.cmd import issuer, output
from ovn_metadata.errors import Error, InputError
from ovn_metadata.sandbox import seal
from ovn_metadata.sandbox.agent import Agent
from ovn_metadata.sandbox.demo import bridge, macvtap, migration, ovn, shell, tap
from ovn_metadata.sandbox.demo.narrator import Narrator
from ovn_metadata.sandbox.demo.story import Story
from ovn_metadata.sandbox.demo.topology import Topology
from ovn_metadata.sandbox.host import Host

_PROGRAMS = {"ip": "iproute2", "ethtool": "ethtool", "haproxy": "haproxy"}
_LOG_LINES_SHOWN = 20
_FLAGS = {
    "--outage": "also show a boot that outlasts a stopped backend",
    "--identity": "also show identity tokens and the guards",
    "--migrate": "also show a live migration between two hosts",
    "--shell": "afterwards, stay in a shell inside the cloud",
}
TOPOLOGIES: dict[str, type[Topology]] = {
    "namespace": ovn.NamespaceTopology,
    "flow": ovn.FlowTopology,
    "bridge": bridge.BridgeTopology,
    "macvtap": macvtap.MacvtapTopology,
    "tap": tap.TapTopology,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "how requests reach the agent (default: %(default)s)"
    parser.add_argument("--datapath", choices=TOPOLOGIES, default="namespace", help=what)
    for flag, what in _FLAGS.items():
        parser.add_argument(flag, action="store_true", help=what)


def run(args: argparse.Namespace) -> int:
    topology_class: type[Topology] = TOPOLOGIES[args.datapath]
    if args.migrate and (args.outage or not issubclass(topology_class, ovn.OvnTopology)):
        raise InputError("--migrate needs the datapath namespace or flow, and no --outage")
    _check_needs({**_PROGRAMS, **topology_class.programs})
    if args.identity:
        _check_needs({"nft": "nftables", "openssl": "openssl"})
        issuer.check_libraries()
        from ovn_metadata.sandbox.demo import identity
    started = time.monotonic()
    seal.enter()
    print(output.paint(f"ovn-metadata-agent on the {args.datapath} datapath", "bold"))
    print("All of this runs in private namespaces, and is gone when the demo ends.")
    agent = Agent(Host())
    narrator = Narrator(agent, output.paint)
    story = Story(topology := topology_class(agent, narrator), agent, narrator)
    try:
        story.tell(with_outage=args.outage)
        if args.migrate and isinstance(topology, ovn.OvnTopology):
            migration.tell(topology)
        if args.identity:
            identity.tell(agent, narrator, story.guests)
    except Error:
        _show_log(agent)
        raise
    narrator.conclude(time.monotonic() - started)
    if narrator.failures:
        _show_log(agent)
    if args.shell:
        shell.stay(agent, story.guests, narrator, topology_class.suggestions)
    return int(bool(narrator.failures))


def _check_needs(packages: dict[str, str]) -> None:
    """Name all that is lacking at once. `packages` has the Debian package of each program."""
    path = os.pathsep.join([os.environ.get("PATH", os.defpath), *seal.SYSTEM_PATH])
    missing = [program for program in packages if not shutil.which(program, path=path)]
    needs = [seal.obstacle()]
    if missing:
        needs.append(
            f"not found: {', '.join(missing)}; on Debian and Ubuntu, install "
            f"{' '.join(sorted({packages[program] for program in missing}))}"
        )
    if any(needs):
        raise InputError("; ".join(filter(None, needs)))


def _show_log(agent: Agent) -> None:
    if lines := agent.log().splitlines()[-_LOG_LINES_SHOWN:]:
        print("\nThe end of the agent's log:", *lines, sep="\n", file=sys.stderr)
