"""Named network namespaces, as `ip netns` keeps them.

pyroute2 forks to create or enter one, which costs several times the rest of a network's set-up.
Here the calling thread enters instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ovn_metadata import model
from ovn_metadata.errors import HostError

DIRECTORY = Path("/run/netns")

_CLONE_NEWNET = 0x40000000
_MS_BIND, _MS_REC, _MS_SHARED = 0x1000, 0x4000, 0x100000
_MNT_DETACH = 2
_OWN = "/proc/thread-self/ns/net"
_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: object) -> None:
    if getattr(_libc, function)(*arguments):
        code = ctypes.get_errno()
        raise OSError(code, f"{function}: {os.strerror(code)}")


def is_ours(name: str) -> bool:
    """Whether it names one network's namespace, or one that all ports of a datapath share."""
    return bool(model.network_of(name) or re.fullmatch(r"ovn-metadata-[a-z]+", name))


def path(name: str) -> Path:
    if not is_ours(name):
        raise HostError(f"{name!r} is not one of our namespaces")
    return DIRECTORY / name


def names() -> list[str]:
    """Return our namespaces, half-made and half-deleted ones included."""
    try:
        return [name for name in os.listdir(DIRECTORY) if is_ours(name)]
    except FileNotFoundError:
        return []


def identity(name: str) -> int | None:
    """Return a number that differs between live namespaces, or None if there is no such one."""
    try:
        status = os.stat(f"{DIRECTORY}/{name}")
    except FileNotFoundError:
        return None
    return status.st_ino if status.st_dev == os.stat(_OWN).st_dev else None  # else a bare file


@contextlib.contextmanager
def _returning_home() -> Iterator[None]:
    with open(_OWN) as home:
        try:
            yield
        finally:
            _call("setns", home.fileno(), _CLONE_NEWNET)


@contextlib.contextmanager
def inside(name: str) -> Iterator[None]:
    """Put this thread, and the sockets and processes that it makes, in a namespace."""
    with open(path(name)) as target, _returning_home():
        _call("setns", target.fileno(), _CLONE_NEWNET)
        yield


@functools.cache
def _share_directory() -> None:
    """Make mounts and unmounts there reach every mount namespace, as `ip netns add` does."""
    DIRECTORY.mkdir(0o755, exist_ok=True)
    target = bytes(DIRECTORY)
    try:
        _call("mount", b"", target, None, _MS_SHARED | _MS_REC, None)
    except OSError as error:
        if error.errno != errno.EINVAL:  # which says that it is no mount point yet
            raise
        _call("mount", target, target, None, _MS_BIND | _MS_REC, None)
        _call("mount", b"", target, None, _MS_SHARED | _MS_REC, None)


def ensure(name: str) -> bool:
    """Create a namespace unless it exists, and return whether it was created."""
    target = path(name)
    if identity(name):
        return False
    _share_directory()
    target.touch(0o444)
    with _returning_home():
        _call("unshare", _CLONE_NEWNET)
        _call("mount", _OWN.encode(), bytes(target), None, _MS_BIND, None)
    return True


def delete(name: str) -> None:
    target = path(name)
    while identity(name):
        _call("umount2", bytes(target), _MNT_DETACH)
    target.unlink(missing_ok=True)
