"""Build a small cloud in private namespaces, and watch two guests fetch their metadata.

The guests belong to different tenants and have the same address. Every answer is checked, and the
exit status is 1 if one is wrong. It needs root, touches nothing of this machine's network, and
leaves nothing behind.
"""

from __future__ import annotations

import argparse
import os
import shutil
import signal
import sys
import time

from ovn_metadata.cmd import arguments, issuer, output
from ovn_metadata.errors import Error, InputError
from ovn_metadata.sandbox import seal
from ovn_metadata.sandbox.demo import links, shell, switches
from ovn_metadata.sandbox.demo.story import Story

# Programs that the demo runs, and the Debian package of each.
_PROGRAMS = {"ip": "iproute2", "ethtool": "ethtool", "haproxy": "haproxy"}
_OVS = {"ovs-vswitchd": "openvswitch-switch"}
_OVN = {**_OVS, "ovn-northd": "ovn-central", "ovn-controller": "ovn-host"}
_FILTERS = {"nft": "nftables", "tc": "iproute2"}

_LOG_LINES_SHOWN = 20
_DATAPATHS = {
    "namespace": (switches.boot_on_ovn, _OVN),
    "flow": (switches.boot_on_ovn, _OVN),
    "bridge": (switches.boot_on_bridge, _OVS),
    "macvtap": (links.boot_on_macvtap, _FILTERS),
    "tap": (links.boot_on_tap, _FILTERS),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = arguments.adder(parser)
    what = "how requests reach the agent (default: %(default)s)"
    add("--datapath", what, choices=_DATAPATHS, default="namespace")
    add("--outage", "also show a boot that outlasts a stopped backend")
    add("--identity", "also show identity tokens and the guards")
    add("--migrate", "also show a live migration between two hosts")
    add("--shell", "afterwards, stay in a shell inside the cloud")


def run(args: argparse.Namespace) -> int:
    boot, programs = _DATAPATHS[args.datapath]
    if args.migrate and (args.outage or boot is not switches.boot_on_ovn):
        raise InputError("--migrate needs the datapath namespace or flow, and no --outage")
    _check_needs(_PROGRAMS | programs)
    if args.identity:
        _check_needs({"nft": "nftables", "openssl": "openssl"})
        issuer.check_libraries()
        from ovn_metadata.sandbox.demo import identity
    started = time.monotonic()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # it may come twice, and there is nothing to undo
    seal.enter()
    print(output.paint(f"ovn-metadata-agent on the {args.datapath} datapath", "bold"))
    print("All of this runs in private namespaces, and is gone when the demo ends.")
    story = Story(output.paint, args.datapath, with_outage=args.outage)
    try:
        boot(story)
        story.tell()
        if args.migrate:
            switches.migrate(story)
        if args.identity:
            identity.tell(story)
    except Error:
        _show_log(story)
        raise
    story.conclude(time.monotonic() - started)
    if story.failures:
        _show_log(story)
    if args.shell:
        shell.stay(story)
    return int(bool(story.failures))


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


def _show_log(story: Story) -> None:
    if lines := story.agent.log().splitlines()[-_LOG_LINES_SHOWN:]:
        print("\nThe end of the agent's log:", *lines, sep="\n", file=sys.stderr)
