"""ovn-metadata: the operator's tool.

Each command is a module here, imported only when it is chosen. It has `add_arguments(parser)`
and `run(args) -> int`; its docstring is its help. `args.config_flags` selects the config files.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import ovn_metadata
from ovn_metadata.cmd import arguments, output
from ovn_metadata.errors import Error

COMMANDS = {
    "demo": "watch guests fetch their metadata in a sealed cloud",
    "status": "show the connections, and which networks and guests are served",
    "explain": "follow one guest's request hop by hop, and name the first that is broken",
    "check-config": "validate the options, files, programs and connections",
    "reload": "have the running agent read its config again, and fail if it refuses it",
    "cleanup": "remove all that the agent made",
    "fence": "keep libvirt's taps from asking the network, if the agent cannot start",
    "install": "put the user, unit, sudoers line, rootwrap files and a config in place",
    "uninstall": "undo 'install', and keep what the operator wrote",
    "wait": "block until ports can be answered",
    "northbound": "manage localports and routes, for OVN without Neutron",
    "serve": "offer the instance files to many hypervisors, as Nova would",
    "issuer": "sign the tokens with which guests prove who they are",
    "instance": "list, create, change and validate instances, and wait for their first boot",
    "profile": "list, show, change and delete the keys that instances share",
    "device": "attach and detach an instance's tagged devices",
    "config-drive": "write an instance's metadata as a config-2 drive",
    "macvtap": "create, hand over and remove macvtap NICs",
}


class _Command(argparse.ArgumentParser):
    """A command's parser, which imports the command when it is first asked to parse."""

    module: str | None = None

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.module:
            self._describe(importlib.import_module(self.module))
        return super().parse_known_args(args, namespace)

    def _describe(self, command: ModuleType) -> None:
        self.module, self.description = None, command.__doc__
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        command.add_arguments(self)
        self.set_defaults(run=command.run)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="ovn-metadata",
        description="The operator's tool for ovn-metadata-agent.",
        epilog="Exit status: 0 fine, 1 what was asked about is not fine, 2 wrong usage or input.",
    )
    parser.add_argument("--version", action="version", version=ovn_metadata.__version__)
    add = functools.partial(arguments.adder(parser), dest="config_flags")
    what = (
        "the agent's config file; may be repeated, and later ones win "
        "(default: /etc/ovn-metadata/ovn-metadata-agent.conf)"
    )
    add("--config-file FILE...", what, type="--config-file={}".format)
    add("--config-dir DIR...", "a directory of *.conf files", type="--config-dir={}".format)
    commands = parser.add_subparsers(
        title="commands", metavar="COMMAND", required=True, parser_class=_Command
    )
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary).module = f"{__package__}.{name.replace('-', '_')}"
    return parser


@output.escaping()
def main(argv: Sequence[str] | None = None) -> int:
    try:
        args = build_parser().parse_args(argv)
        status: int = args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or exit would flush again
        return 128 + signal.SIGPIPE
    except (Error, OSError) as error:
        print(f"ovn-metadata: {output.printable(str(error))}", file=sys.stderr)
        return error.exit_status if isinstance(error, Error) else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return status


if __name__ == "__main__":
    sys.exit(main())
