"""Writes instance files, one command at a time, for the agent's user to read and no other."""

from __future__ import annotations

import contextlib
import fcntl
import os
import pwd
import re
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from ovn_metadata.config import Config, State
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.system import files

LOCK_TIMEOUT_S = 60
NOBODY = 65534  # the user and the group of many other daemons

_ACL = "system.posix_acl_access"
# The other two endings are those of release 1.
_LEFTOVER = re.compile(rf"\.\.?[0-9a-f]{{16}}({re.escape(files.STAGED_SUFFIX)}|\.\w{{8}}|)")


@contextlib.contextmanager
def locked(config: Config) -> Iterator[None]:
    """Keep other commands out of the instance directory, which is made if it is missing."""
    directory, deadline = config.instance_dir, time.monotonic() + LOCK_TIMEOUT_S
    try:
        make_directory(directory, config.state)
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(encoding.unreadable(str(directory), error)) from None
    try:
        while time.monotonic() < deadline:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            cause = f"locked by another process for {LOCK_TIMEOUT_S} s"
            raise Error(f"{directory}: {cause}; 'lslocks' shows which")
        _remove_leftovers(directory)
        yield
    finally:
        os.close(descriptor)


def _remove_leftovers(directory: Path) -> None:
    """Remove the copies that killed edits left, also beside the targets of symbolic links."""
    folders = {directory, directory / instance_file.PROFILES}
    links = [path for folder in folders for path in folder.glob("*") if path.is_symlink()]
    folders.update(Path(os.path.realpath(link)).parent for link in links)
    for path in (at for each in folders for at in each.glob(".*") if _LEFTOVER.fullmatch(at.name)):
        with contextlib.suppress(OSError):
            path.unlink()


def make_directory(path: Path, state: State) -> None:
    """Create a directory for instance files. Files that are put there get its group."""
    for parent in reversed(path.parents):
        if not parent.exists():
            parent.mkdir(exist_ok=True)
            parent.chmod(0o755)  # whatever the umask: the agent must pass through
    with contextlib.suppress(FileExistsError):
        path.mkdir(0o700)
        like = path.parent.stat()
        _restrict(path, like, _inherited(like) | 0o700, state, readable=0o050)
        path.chmod(path.stat().st_mode | stat.S_ISGID)


def write(path: Path, content: bytes, state: State) -> None:
    """Replace a file, keeping its owner, group and ACL. A new one takes after its directory."""

    def set_access(staged: Path) -> None:
        with contextlib.suppress(OSError):  # not every file system has ACLs and labels
            for name in os.listxattr(path):
                os.setxattr(staged, name, os.getxattr(path, name))
        like = (path if (is_old := path.exists()) else path.parent).stat()
        mode = like.st_mode & 0o770 if is_old else _inherited(like) & 0o660 | 0o600
        _restrict(staged, like, mode, state)

    files.replace(path, content, set_access, durable=True)


def closed_to_agent(directory: Path, state: State) -> list[str]:
    """Return a line for each file or folder whose mode shuts the agent's user out."""
    agent, groups = _agent(state)
    closed = []
    for path in [directory, *sorted(directory.rglob("[!.]*"))] if agent else []:
        with contextlib.suppress(OSError):
            found, needed = path.stat(), 0o5 if path.is_dir() else 0o4
            shift = 6 if found.st_uid == agent else 3 if found.st_gid in groups else 0
            if found.st_mode >> shift & needed != needed and _ACL not in os.listxattr(path):
                closed.append(
                    f"{path}: permission denied to the agent's user; give it "
                    f"the group {groups[0]}, and let that group read it"
                )
    return closed


def _inherited(directory: os.stat_result) -> int:
    """Return a directory's group permissions, if somebody chose that group for its files."""
    is_chosen = directory.st_mode & stat.S_ISGID or not directory.st_mode & stat.S_IROTH
    return directory.st_mode & 0o070 if is_chosen else 0


def _restrict(
    path: Path, like: os.stat_result, mode: int, state: State, readable: int = 0o040
) -> None:
    """Set the mode, and the owners of `like`. If that shuts the agent out, use its group."""
    agent, groups = _agent(state)
    for uid, gid in [(-1, like.st_gid), (like.st_uid, -1)]:
        if NOBODY not in (uid, gid) or agent == NOBODY:
            with contextlib.suppress(OSError):  # only root may give a file away
                os.chown(path, uid, gid)
    got = path.stat()
    if got.st_gid != like.st_gid or got.st_gid == NOBODY != agent:
        mode &= 0o700
    if agent not in (0, got.st_uid) and not (got.st_gid in groups and mode & readable == readable):
        try:
            # The agent's group may be one that it shares with other daemons.
            os.chown(path, *((agent, -1) if groups[0] == NOBODY else (-1, groups[0])))
        except PermissionError:
            raise PermissionError(0, "the agent could not read it; run this as root") from None
        mode = mode & 0o700 | readable * (groups[0] != NOBODY)
    path.chmod(mode)


def _agent(state: State) -> tuple[int, list[int]]:
    """Return the agent's user, who owns its state, and that user's groups, the primary first."""
    for path in [state.private, state.private.parent]:
        with contextlib.suppress(OSError):
            found = path.stat()
            with contextlib.suppress(KeyError):
                user = pwd.getpwuid(found.st_uid)
                return user.pw_uid, [user.pw_gid, *os.getgrouplist(user.pw_name, user.pw_gid)]
            return found.st_uid, [found.st_gid or NOBODY]
    return os.geteuid(), [os.getegid()]
