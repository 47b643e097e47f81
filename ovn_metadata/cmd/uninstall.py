"""Undo 'install': stop and disable the agent, run 'cleanup', and remove our files and users.

An edited config stays, and so do instance files. The files of a distribution's package are left
to its manager. Guests here then get no metadata.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ovn_metadata.cmd import install
from ovn_metadata.host import units
from ovn_metadata.installation import removal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "leave what the agent made, as when Neutron's agent has taken over again"
    parser.add_argument("--no-cleanup", action="store_true", help=what)
    install.add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    root = install.chosen_root(args)
    changes_this_host = root == Path("/") and not args.dry_run
    if changes_this_host:
        removal.stop_service()
        if not args.no_cleanup:
            removal.clean_up()
    actions, kept = removal.remove_files(root, dry_run=args.dry_run), {}
    if changes_this_host:
        kept = {} if removal.is_packaged(root) else removal.remove_users()
        units.reload()
    last = "" if actions else "nothing to remove"
    if removal.is_packaged(root):
        last = "The other files and the users belong to the package, and go with its purge."
    install.report(args, actions, [f"kept the user {n}: {why}" for n, why in kept.items()], last)
    return 0
