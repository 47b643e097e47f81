"""Put the users, the unit, the sudoers line, the rootwrap files and a config in place.

A file that exists is never overwritten, so this is safe to repeat. Nothing is enabled or started.
With --root only files are written; a package then runs systemd-sysusers and systemd-tmpfiles.
"""

from __future__ import annotations

import argparse
import os
import sysconfig
from pathlib import Path

from ovn_metadata.cmd import output
from ovn_metadata.errors import InputError
from ovn_metadata.installation import layout, placing

_NOTES = {"kept": " (it differs from ours; remove it to get ours)"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--root", default="/", metavar="DIR", help="write the files below DIR, for a package"
    )
    parser.add_argument(
        "--user",
        default=layout.DEFAULT_USER,
        metavar="NAME",
        help="the agent's user, such as neutron; made if missing (default: %(default)s)",
    )
    parser.add_argument(
        "--bin-dir",
        default=sysconfig.get_path("scripts"),
        metavar="DIR",
        help="where our programs are on the target host (default: %(default)s)",
    )
    parser.add_argument(
        "--dry-run", action="store_true", help="print what would be written, and write nothing"
    )
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    if not args.root:  # such as an unset $DESTDIR
        raise InputError("--root: empty; give a directory, or leave it out to install on this host")
    root, bin_dir = Path(args.root).resolve(), args.bin_dir.rstrip("/")
    is_this_host = root == Path("/")
    wanted = layout.files(args.user, bin_dir)
    if is_this_host and os.geteuid() and not args.dry_run:
        raise InputError("installing on this host needs root; run this with sudo, or give --root")
    actions = {str(file.path): placing.place(file, root, dry_run=args.dry_run) for file in wanted}
    if is_this_host and not args.dry_run:
        placing.activate()
    warnings = placing.hazards(bin_dir) if is_this_host else []
    lines = [
        *(
            f"{action:<10}{root / path[1:]}{_NOTES.get(action, '')}"
            for path, action in actions.items()
        ),
        *(f"{output.paint('warning', 'yellow')}: {warning}" for warning in warnings),
    ]
    if args.dry_run:
        lines.append("dry run: nothing was written")
    elif is_this_host:
        lines.append(
            f"Next: edit {layout.CONFIG}, run 'ovn-metadata check-config', "
            "and then 'systemctl enable --now ovn-metadata-agent'."
        )
    data = {
        "dry_run": args.dry_run,
        "root": str(root),
        "user": args.user,
        "files": [{"path": path, "action": action} for path, action in actions.items()],
        "warnings": warnings,
    }
    output.report(args, data, "\n".join(lines))
    return 0
