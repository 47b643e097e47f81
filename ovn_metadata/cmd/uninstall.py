"""Undo 'install': stop and disable the agent, run 'cleanup', and remove our files and users.

An edited config stays, and so do instance files. The files of a distribution's package are left
to its manager. Guests here then get no metadata.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import pwd
import subprocess
import sys
from pathlib import Path

from ovn_metadata.cmd import install
from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.host import units
from ovn_metadata.installation import layout
from ovn_metadata.system import programs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = "leave what the agent made, as when Neutron's agent has taken over again"
    parser.add_argument("--no-cleanup", action="store_true", help=what)
    install.add_shared_arguments(parser)


def run(args: argparse.Namespace) -> int:
    root = install.chosen_root(args)
    changes_this_host = root == Path("/") and not args.dry_run
    is_packaged = layout.below(root, layout.packaged(layout.UNIT)).exists()
    if changes_this_host and units.settings():
        programs.run("systemctl", "disable", *["--now"] * units.is_running(), units.NAME)
    if changes_this_host and not args.no_cleanup:
        _clean_up()
    actions, kept = _remove_files(root, is_packaged=is_packaged, dry_run=args.dry_run), {}
    if changes_this_host:
        kept = {} if is_packaged else _remove_users()
        units.reload()
    last = "" if actions else "nothing to remove"
    if is_packaged:
        last = "The other files and the users belong to the package, and go with its purge."
    install.report(args, actions, [f"kept the user {n}: {why}" for n, why in kept.items()], last)
    return 0


def _clean_up() -> None:
    """Run `cleanup` on the unit's config files, if an agent ever ran on them."""
    flags = [word for pair in units.config_flags(units.settings()) for word in pair]
    try:
        if flags and reading.load(flags).state.private.exists():
            command = [sys.executable, "-m", "ovn_metadata.cmd.main", *flags, "cleanup"]
            subprocess.run(command, stdout=sys.stderr, cwd="/", check=True)
    except (Error, subprocess.CalledProcessError) as error:
        cause = error if isinstance(error, Error) else "'cleanup' failed"
        raise Error(
            f"{cause}; the agent is stopped, and its files stay. Fix that and try again, "
            "or give --no-cleanup to leave its namespaces, ports and haproxies behind"
        ) from None


def _remove_files(root: Path, *, is_packaged: bool, dry_run: bool) -> dict[str, str]:
    """Return "removed" or "kept" by path. A package's own files are its manager's to remove."""
    steps = {}
    for path in [layout.UNIT, layout.SYSUSERS, layout.TMPFILES] if is_packaged else layout.SOURCES:
        if os.path.lexists(there := layout.below(root, path)):
            is_ours = layout.is_ours(root, path)
            steps[str(path)] = "removed" if is_ours else "kept"
            if is_ours and not dry_run:
                there.unlink()
    for top in () if dry_run or is_packaged else (layout.CONFIG.parent, layout.STATE):
        for directory, _, _ in os.walk(layout.below(root, top), topdown=False):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(directory)
        if layout.below(root, top).exists():
            steps[str(top)] = "kept"
    return steps


def _remove_users() -> dict[str, str]:
    """Remove the two users of our own. Return those that must stay, each with the reason."""
    users = [each for each in pwd.getpwall() if each.pw_name in layout.USERS]
    uids, gids = {user.pw_uid for user in users}, {user.pw_gid for user in users}
    tops = filter(Path.exists, [layout.CONFIG.parent, layout.STATE])
    left = [path for top in tops for path in (top, *top.rglob("*"))]
    owned = [path for path in left if path.lstat().st_uid in uids and not path.is_dir()]
    if owned:
        return {user.pw_name: f"it owns {owned[0]}" for user in users}
    # Or whoever gets those numbers next could read the secret and the instance files.
    for path in left:
        found = path.lstat()
        os.lchown(path, 0 if found.st_uid in uids else -1, 0 if found.st_gid in gids else -1)
    kept = {}
    for name in sorted(user.pw_name for user in users):  # the agent is in the proxy's group
        try:
            programs.run("userdel", name)
        except Error as error:
            kept[name] = str(error)
    return kept
