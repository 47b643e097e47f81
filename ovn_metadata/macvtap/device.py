"""A macvtap link's character device: how it is opened, and who has it open."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import socket
import stat
import struct
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ovn_metadata.errors import HostError
from ovn_metadata.host.kernel.links import Link

_TUNSETIFF, _TUNGETIFF = 0x400454CA, 0x800454D2
_IFF_TAP, _IFF_MULTI_QUEUE, _IFF_NO_PI, _IFF_VNET_HDR = 0x2, 0x100, 0x1000, 0x4000
_IFREQ = struct.Struct("16sH22x")
_SYS_FSOPEN, _SYS_FSCONFIG, _SYS_FSMOUNT, _SYS_PIDFD_GETFD = 430, 431, 432, 438
_FSCONFIG_CMD_CREATE = 6

_syscall = ctypes.CDLL(None).syscall


def number(link: Link) -> int:
    """Return the device's number, which unlike the N of /dev/tapN is unique on the machine."""
    with _sysfs() as root:
        try:
            text = (root / "class/net" / link.name / f"macvtap/tap{link.ifindex}/dev").read_text()
        except OSError as error:
            raise HostError(f"cannot find the device of {link.name} in sysfs") from error
    major, minor = map(int, text.split(":"))
    return os.makedev(major, minor)


@contextlib.contextmanager
def _sysfs() -> Iterator[Path]:
    """Yield a sysfs that shows our network namespace. After `nsenter --net`, /sys shows another.

    It is mounted nowhere. Who may not mount one gets /sys.
    """
    with contextlib.ExitStack() as cleanup:
        mount = -1
        if (context := _syscall(_SYS_FSOPEN, b"sysfs", 0)) >= 0:
            cleanup.callback(os.close, context)
            _syscall(_SYS_FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
            if (mount := _syscall(_SYS_FSMOUNT, context, 0, 0)) >= 0:
                cleanup.callback(os.close, mount)
        yield Path("/sys" if mount < 0 else f"/proc/self/fd/{mount}")


def open_queues(link: Link, count: int, *, vnet_header: bool = True) -> list[int]:
    """Return one descriptor for each queue."""
    flags = (
        _IFF_TAP
        | _IFF_NO_PI
        | (_IFF_VNET_HDR if vnet_header else 0)
        | (_IFF_MULTI_QUEUE if count > 1 else 0)
    )
    queues = []
    with contextlib.ExitStack() as undo:
        try:
            with _node(link) as path:
                for _ in range(count):
                    queues.append(os.open(path, os.O_RDWR))
                    undo.callback(os.close, queues[-1])
                    fcntl.ioctl(queues[-1], _TUNSETIFF, _IFREQ.pack(b"", flags))
        except OSError as error:
            raise HostError(f"cannot open the device of {link.name}: {error.strerror}") from error
        undo.pop_all()
    return queues


@contextlib.contextmanager
def _node(link: Link) -> Iterator[str]:
    """Yield /dev/tapN, or a node of our own if that is missing or another namespace's."""
    device, usual = number(link), f"/dev/tap{link.ifindex}"
    if _device_at(usual) == device:
        yield usual
        return
    with tempfile.TemporaryDirectory(dir="/dev", prefix=".ovn-metadata-") as directory:
        os.mknod(f"{directory}/tap", stat.S_IFCHR | 0o600, device)
        yield f"{directory}/tap"


def holders(links: Iterable[Link]) -> dict[int, list[int]]:
    """Return, by link index, the processes that have the link's device open."""
    by_device, found = {}, dict[int, set[int]]()
    for link in links:
        found[link.ifindex] = set()
        try:
            by_device[number(link)] = link
        except HostError:
            if (link.ifindex, link.name) in socket.if_nameindex():  # else it has just been removed
                raise
    if by_device:
        for pid, descriptor, device in _open_devices():
            if device in by_device and not _outlived_its_link(pid, descriptor):
                found[by_device[device].ifindex].add(pid)
    return {index: sorted(pids) for index, pids in found.items()}


def sees_all_processes() -> bool:
    """Return whether `holders` can be trusted to miss nobody."""
    return os.geteuid() == 0


def _open_devices() -> Iterator[tuple[int, int, int]]:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        try:
            descriptors = os.listdir(f"/proc/{pid}/fd")
        except OSError:
            continue
        for descriptor in descriptors:
            if device := _device_at(f"/proc/{pid}/fd/{descriptor}"):
                yield int(pid), int(descriptor), device


def _device_at(path: str) -> int:
    try:
        status = os.stat(path)
    except OSError:
        return 0
    return status.st_rdev if stat.S_ISCHR(status.st_mode) else 0


def _outlived_its_link(pid: int, descriptor: int) -> bool:
    """A deleted link's device number is reused at once, even while a guest still has it open."""
    with contextlib.ExitStack() as cleanup:
        try:
            process = os.pidfd_open(pid)
            cleanup.callback(os.close, process)
            copy = _syscall(_SYS_PIDFD_GETFD, process, descriptor, 0)
            if copy >= 0:
                cleanup.callback(os.close, copy)
                fcntl.ioctl(copy, _TUNGETIFF, bytes(_IFREQ.size))
        except OSError as error:
            return error.errno == errno.ENOLINK
    return False
