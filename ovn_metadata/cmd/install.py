"""Put the users, the unit, the sudoers line, the rootwrap files and a config in place.

This is safe to repeat. The config is yours, and stays. The other files are this command's, say so,
and are brought up to date; one that does not say so is first copied to /etc/ovn-metadata/replaced.
Nothing is enabled or started.
With --root only files are written; a package then runs systemd-sysusers and systemd-tmpfiles.
"""

from __future__ import annotations

import argparse
import os
import shutil
import sysconfig
from pathlib import Path

from ovn_metadata.cmd import arguments, output
from ovn_metadata.errors import InputError
from ovn_metadata.installation import layout, libvirt_host, placing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, here = arguments.adder(parser), sysconfig.get_path("scripts")
    whose = f"the one already installed for, or {layout.DEFAULT_USER}"
    add("--user NAME", f"the agent's user, such as neutron; made if missing (default: {whose})")
    add("--bin-dir DIR", "where our programs are on the target (default: as here)", default=here)
    add("--libvirt", "also write a config for a libvirt host, and a profile for all its guests")
    add("--key FILE...", "with --libvirt: SSH public keys for every guest; may be repeated")
    add_shared_arguments(parser)


def add_shared_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `uninstall` has too."""
    add = arguments.adder(parser)
    add("--root DIR", "touch only the files below DIR, as for a package", default="/")
    add("--dry-run", "list the files, and change nothing")
    output.add_format(parser)


def report(
    args: argparse.Namespace, actions: dict[str, str], warnings: list[str], last: str, **more: str
) -> None:
    """Print what became of each file, the warnings, and a last line."""
    root = chosen_root(args)
    lines = [f"{action:<10}{root / path[1:]}" for path, action in actions.items()]
    lines += [f"{output.paint('warning', 'yellow')}: {warning}" for warning in warnings]
    lines.append("dry run: nothing was changed" if args.dry_run else last)
    files = [{"path": path, "action": action} for path, action in actions.items()]
    data = {"dry_run": args.dry_run, "root": str(root), "files": files, "warnings": warnings}
    output.report(args, data | more, "\n".join(lines).strip())


def chosen_root(args: argparse.Namespace) -> Path:
    if not args.root:  # such as an unset $DESTDIR
        raise InputError("--root: empty; give a directory, or leave it out for this host")
    root = Path(args.root).resolve()
    if root == Path("/") and os.geteuid() and not args.dry_run:
        raise InputError("changing this host needs root; run this with sudo, or give --root")
    return root


def run(args: argparse.Namespace) -> int:
    root, bin_dir = chosen_root(args), args.bin_dir.rstrip("/")
    is_this_host = root == Path("/")
    user = layout.installed(root).user if args.user is None else args.user
    target = layout.Target(user, bin_dir, placing.systemd_version())
    wanted = {file.path: file for file in layout.files(target)}
    operators, advice = {layout.CONFIG}, list[str]()
    if args.libvirt:
        wanted[layout.CONFIG], profile, advice = libvirt_host.files(root, args.key)
        wanted[profile.path] = profile
        operators.add(profile.path)
        if layout.is_ours(root, layout.CONFIG):
            operators.remove(layout.CONFIG)
    elif args.key:
        raise InputError("--key goes with --libvirt; for one guest, see 'instance create'")
    actions = {
        str(path): placing.place(file, root, replace=path not in operators, dry_run=args.dry_run)
        for path, file in wanted.items()
    }
    if is_this_host and not args.dry_run:
        placing.activate()
        if args.libvirt and actions[str(profile.path)] == "created":
            shutil.chown(profile.path, group=user)
    warnings = [*(placing.hazards(bin_dir) if is_this_host else []), *advice]
    edit = "" if args.libvirt and not advice else f"edit {layout.CONFIG}, "
    step = "run 'ovn-metadata check-config', and then 'systemctl enable --now ovn-metadata-agent'"
    report(args, actions, warnings, f"Next: {edit}{step}." if is_this_host else "", user=user)
    return 0
