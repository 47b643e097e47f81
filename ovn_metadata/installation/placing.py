"""Writes the files, and has systemd's tools make the users and directories."""

from __future__ import annotations

import contextlib
import grp
import os
import re
import shutil
import stat
import sys
from pathlib import Path

from ovn_metadata.errors import Error, HostError
from ovn_metadata.host import units
from ovn_metadata.installation import layout
from ovn_metadata.system import files, programs

_INHERIT_GROUP = ("-type", "d", "-exec", "chmod", "g+s", "{}", "+")


def systemd_version() -> int:
    try:
        return int(re.findall(r"\d+", programs.run("systemctl", "--version"))[0])
    except HostError:  # a package is being built without it
        return 0


def place(file: layout.File, root: Path, *, replace: bool, dry_run: bool) -> str:
    """Return "created", "replaced", "unchanged", or "kept" for something else that is there."""
    target = layout.below(root, file.path)
    exists = os.path.lexists(target)
    in_force = target if exists else layout.below(root, layout.packaged(file.path))
    with contextlib.suppress(OSError):
        if in_force.is_file() and in_force.read_bytes() == file.content:
            return "unchanged"
    if exists and (not replace or target.is_symlink()):  # such as a masked unit
        return "kept"
    if not dry_run:
        try:
            if exists and not layout.is_ours(root, file.path):
                _make_directory(copies := layout.below(root, layout.REPLACED))
                shutil.copy(target, copies / f"{target.parent.name}-{target.name}")
            _make_directory(target.parent)
            files.replace(target, file.content, file.mode, durable=True)
        except OSError as error:
            raise Error(f"cannot write {target}: {error.strerror}") from None
    return "replaced" if exists else "created"


def _make_directory(path: Path) -> None:
    if not path.exists():
        _make_directory(path.parent)
        path.mkdir()
        # Whatever the umask: the agent's user must get to its config.
        path.chmod(0o755 | path.stat().st_mode & stat.S_ISGID)


def activate() -> None:
    """Do what a package's post-install script would. Nothing is enabled or started."""
    programs.run("systemd-sysusers", layout.SYSUSERS.name)
    if layout.INSTANCES.is_dir():  # it is root's after `uninstall`, and was the proxy's in 1.x
        user = layout.installed(Path("/")).user
        old, new = layout.INSTANCES.stat().st_gid, grp.getgrnam(user).gr_gid
        if old != new:
            programs.run("chown", "-RhP", f"--from=:{old}", f":{new}", str(layout.INSTANCES))
        programs.run("find", str(layout.INSTANCES), *_INHERIT_GROUP)
    programs.run("systemd-tmpfiles", "--create", layout.TMPFILES.name)
    units.reload()


def hazards(bin_dir: str) -> list[str]:
    """Return what is wrong with the place of our code, which sudo is to run as root."""
    code = [Path(bin_dir), Path(sys.executable).resolve(), Path(__file__).resolve().parent]
    modes = {path: path.stat() for each in code for path in (each, *each.parents) if path.exists()}
    writable = [
        path
        for path, found in modes.items()
        if found.st_uid or (found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX)
    ]
    closed = [path for path, found in modes.items() if not found.st_mode & stat.S_IXOTH]
    advice = (
        f"install the package as root, in a place such as {Path(layout.DEFAULT_BIN_DIR).parent}"
    )
    return [
        f"{min(paths)} {fault}; {advice}"
        for paths, fault in [
            (writable, "is not root's alone, so whoever can write there can become root"),
            (closed, "is closed to other users, so the agent cannot start"),
        ]
        if paths
    ]
