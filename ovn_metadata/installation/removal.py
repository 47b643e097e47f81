"""Takes back what `install` and the service put on a host, and keeps what the operator wrote."""

from __future__ import annotations

import contextlib
import os
import pwd
import subprocess
import sys
from pathlib import Path

from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.host import units
from ovn_metadata.installation import layout
from ovn_metadata.system import programs


def is_packaged(root: Path) -> bool:
    return layout.below(root, layout.packaged(layout.UNIT)).exists()


def stop_service() -> None:
    if units.settings():
        now = ["--now"] if units.is_running() else []
        programs.run("systemctl", "disable", *now, units.NAME)


def clean_up() -> None:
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


def remove_files(root: Path, *, dry_run: bool) -> dict[str, str]:
    """Return "removed" or "kept" by path. A package's own files are its manager's to remove."""
    paths = [file.path for file in layout.files(layout.Target())]
    if is_packaged(root):
        paths = [layout.UNIT, layout.SYSUSERS, layout.TMPFILES]
    steps = {}
    for path in paths:
        if os.path.lexists(there := layout.below(root, path)):
            is_ours = layout.is_ours(root, path)
            steps[str(path)] = "removed" if is_ours else "kept"
            if is_ours and not dry_run:
                there.unlink()
    for top in () if dry_run or is_packaged(root) else (layout.CONFIG.parent, layout.STATE):
        for directory, _, _ in os.walk(layout.below(root, top), topdown=False):
            with contextlib.suppress(OSError):  # it is not empty
                os.rmdir(directory)
        if layout.below(root, top).exists():
            steps[str(top)] = "kept"
    return steps


def remove_users() -> dict[str, str]:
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
