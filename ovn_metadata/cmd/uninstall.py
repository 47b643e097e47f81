"""Undo 'install': stop and disable the agent, run 'cleanup', and remove our files and users.

An edited config stays, and so do instance files. The files of a distribution's package are left
to its manager. Guests here then get no metadata.
"""

from __future__ import annotations

import argparse
from pathlib import Path

from ovn_metadata.cmd import install, output
from ovn_metadata.installation import layout, removal
from ovn_metadata.system import programs, units


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root", default="/", metavar="DIR", help="only remove the files below DIR"
    )
    parser.add_argument(
        "--no-cleanup",
        action="store_true",
        help="leave what the agent made, as when Neutron's agent has taken over again",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print which files would go, and change nothing"
    )
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    root = install.chosen_root(args)
    changes_this_host = root == Path("/") and not args.dry_run
    if changes_this_host:
        removal.stop_service()
        if not args.no_cleanup:
            removal.clean_up()
    steps = removal.remove_files(root, dry_run=args.dry_run)
    warnings = []
    if changes_this_host and not removal.is_packaged(root):
        warnings = [f"kept the user {name}: {why}" for name, why in removal.remove_users().items()]
    if changes_this_host and units.is_running():
        programs.run("systemctl", "daemon-reload")
    lines = [
        *(f"{action:<10}{layout.below(root, Path(path))}" for action, path in steps),
        *(f"{output.paint('warning', 'yellow')}: {warning}" for warning in warnings),
    ]
    if args.dry_run:
        lines.append("dry run: nothing was removed")
    elif removal.is_packaged(root):
        lines.append("The other files and the users belong to the package, and go with its purge.")
    data = {
        "dry_run": args.dry_run,
        "root": str(root),
        "files": [{"path": path, "action": action} for action, path in steps],
        "warnings": warnings,
    }
    output.report(args, data, "\n".join(lines) or "nothing to remove")
    return 0
