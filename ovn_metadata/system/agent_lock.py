"""One agent to a state directory, and to a host.

The agent locks a file in its state directory. Its helper registers that directory as this host's,
by a link that only root can make, so no other user can keep the agent from starting.
"""

from __future__ import annotations

import fcntl
import os
import struct
from pathlib import Path

from ovn_metadata.errors import Error

REGISTRY = Path("/run/ovn-metadata")
LOCK, CONTROL_SOCKET = "lock", "agent-control.sock"  # in the state directory

_FLOCK = struct.Struct("hhqqi")


class Locked(Error):
    pass


def host_link() -> Path:
    """Return the link to the registered state directory. A host is a network namespace."""
    return REGISTRY / str(os.stat("/proc/thread-self/ns/net").st_ino)


def check_host() -> None:
    """Raise Locked if another process holds the registered state directory."""
    if (pid := _holder(host_link() / LOCK)) is not None:
        raise Locked(f"an agent{f', pid {pid},' if pid > 0 else ''} is running on this host")


def control_socket() -> Path:
    """Return the control socket of this host's agent, whatever its config."""
    if not is_held(host_link() / LOCK):
        raise Error("no agent is running on this host")
    return host_link().readlink() / CONTROL_SOCKET


def hold(path: Path) -> None:
    """Take a state directory's lock until this process ends."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise Locked(f"an agent is running on {path.parent}") from None


def is_held(path: Path) -> bool:
    """Whether a lock is held, or may be: it is another user's. Not for its holder to ask."""
    try:
        return _holder(path) is not None
    except PermissionError:
        return True


def _holder(path: Path) -> int | None:
    """Return the holder's pid, or 0 in a container. Closing the file releases our own lock."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    except (FileNotFoundError, NotADirectoryError):
        return None
    try:
        found = fcntl.fcntl(descriptor, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    finally:
        os.close(descriptor)
    kind, *_, pid = _FLOCK.unpack(found)
    return None if kind == fcntl.F_UNLCK else int(pid)
