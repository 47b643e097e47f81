"""One agent to a state directory. `cleanup` takes the same lock."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from ovn_metadata.errors import Error


class Locked(Error):
    pass


def hold(path: Path) -> None:
    """Take the lock until this process ends. A process forked from it does not hold it."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        holder = os.read(descriptor, 20).decode(errors="replace").strip()
        os.close(descriptor)
        raise Locked(f"an agent, pid {holder}, is running on {path.parent}") from None
    os.ftruncate(descriptor, 0)
    os.write(descriptor, b"%d\n" % os.getpid())


def is_held(path: Path) -> bool:
    """Not for the holder to ask: closing the file would release its lock."""
    try:
        with path.open("r+b") as lock:
            os.lockf(lock.fileno(), os.F_TEST, 0)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False
