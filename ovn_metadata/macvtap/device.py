"""A macvtap link's character device: how it is opened, and who has it open."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import socket
import stat
import struct
import tempfile
from collections.abc import Sequence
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
    """Return the device's number, which unlike the N of /dev/tapN is unique on the machine.

    After `nsenter --net`, /sys shows another namespace. So whoever may mount a sysfs reads one of
    their own, which is attached nowhere.
    """
    with contextlib.ExitStack() as cleanup:
        root = "/sys"
        if (context := _syscall(_SYS_FSOPEN, b"sysfs", 0)) >= 0:
            cleanup.callback(os.close, context)
            _syscall(_SYS_FSCONFIG, context, _FSCONFIG_CMD_CREATE, None, None, 0)
            if (mount := _syscall(_SYS_FSMOUNT, context, 0, 0)) >= 0:
                cleanup.callback(os.close, mount)
                root = f"/proc/self/fd/{mount}"
        try:
            text = Path(root, "class/net", link.name, f"macvtap/tap{link.ifindex}/dev").read_text()
        except OSError as error:
            raise HostError(f"cannot find the device of {link.name} in sysfs") from error
    return os.makedev(*map(int, text.split(":")))


def open_queues(link: Link, count: int, *, vnet_header: bool = True) -> list[int]:
    """Return one descriptor for each queue."""
    flags = _IFF_TAP | _IFF_NO_PI | _IFF_VNET_HDR * vnet_header | _IFF_MULTI_QUEUE * (count > 1)
    device, path, queues = number(link), f"/dev/tap{link.ifindex}", []
    try:
        with contextlib.ExitStack() as cleanup, contextlib.ExitStack() as undo:
            if _device_at(path) != device:  # it is missing, or another namespace's
                directory = tempfile.TemporaryDirectory(dir="/dev", prefix=".ovn-metadata-")
                path = f"{cleanup.enter_context(directory)}/tap"
                os.mknod(path, stat.S_IFCHR | 0o600, device)
            for _ in range(count):
                queues.append(os.open(path, os.O_RDWR))
                undo.callback(os.close, queues[-1])
                fcntl.ioctl(queues[-1], _TUNSETIFF, _IFREQ.pack(b"", flags))
            undo.pop_all()
    except OSError as error:
        raise HostError(f"cannot open the device of {link.name}: {error.strerror}") from error
    return queues


def holders(links: Sequence[Link]) -> dict[Link, list[int]]:
    """Return the processes that have each link's device open."""
    by_device, found = {}, {link: set[int]() for link in links}
    for link in links:
        try:
            by_device[number(link)] = link
        except HostError:
            if (link.ifindex, link.name) in socket.if_nameindex():  # else it has just been removed
                raise
    for path in glob.iglob("/proc/[0-9]*/fd/*") if by_device else ():
        pid, descriptor = map(int, path.split("/")[2::2])
        if (held := by_device.get(_device_at(path))) and not _outlived_its_link(pid, descriptor):
            found[held].add(pid)
    return {link: sorted(pids) for link, pids in found.items()}


def sees_all_processes() -> bool:
    """Return whether `holders` can be trusted to miss nobody."""
    return os.geteuid() == 0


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
