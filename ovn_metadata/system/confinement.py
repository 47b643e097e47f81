"""Starts a program that can do less than its user may, by Landlock and a system call filter.

Both bind a thread and all that it starts, so a thread is made to start the program, and then ends.
The caller needs CAP_SYS_ADMIN; without no-new-privs, the program can still change its user.
"""

from __future__ import annotations

import codecs
import contextlib
import ctypes
import errno
import functools
import os
import resource
import socket
import struct
import subprocess
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # on every architecture but MIPS
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_BIND_TCP, _CONNECT_TCP = 1, 2
_ABSTRACT_SOCKETS_AND_SIGNALS = 3
FULL_LANDLOCK = 6  # Linux 6.12

_ALLOW, _ERRNO, _NO_NEW_PRIVS = 0x7FFF0000, 0x50000, 3
_EQUAL, _GREATER, _MASKED_EQUAL = 4, 6, 7
_CLONE_NEWUSER = 0x10000000
_PR_SET_NAME, _PR_SET_NO_NEW_PRIVS = 15, 38
# What an unprivileged process can call, a server has no use for, and exploits of the kernel have.
_NEEDLESS = """add_key bpf io_uring_setup kcmp keyctl modify_ldt perf_event_open personality
    pidfd_getfd process_vm_readv process_vm_writev ptrace request_key setns unshare userfaultfd"""


def landlock_version() -> int:
    """0 if the kernel has none."""
    return max(0, int(_libc.syscall(_CREATE_RULESET, None, ctypes.c_size_t(0), _ASK_VERSION)))


@functools.cache
def libseccomp() -> Any:
    """None if it is not installed, as in some container images."""
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libseccomp.so.2")
        library.seccomp_init.restype = ctypes.c_void_p
        return library
    return None


def _landlock(*arguments: object) -> int:
    if (result := int(_libc.syscall(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def _restrict(version: int, writable: Sequence[Path], connects: bool) -> None:
    changing = _WRITE_FILE | _REMOVE_AND_MAKE | _REFER * (version >= 2) | _TRUNCATE * (version >= 3)
    handled = struct.pack(
        "QQQ",
        changing,
        (_BIND_TCP if connects else _BIND_TCP | _CONNECT_TCP) * (version >= 4),
        _ABSTRACT_SOCKETS_AND_SIGNALS * (version >= 6),
    )
    with contextlib.ExitStack() as stack:
        rules = _landlock(_CREATE_RULESET, handled, ctypes.c_size_t(len(handled)), 0)
        stack.callback(os.close, rules)
        for path, rights in {
            Path(os.devnull): _WRITE_FILE,
            **dict.fromkeys(writable, changing),
        }.items():
            stack.callback(os.close, opened := os.open(path, os.O_PATH))
            _landlock(_ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
        _landlock(_RESTRICT_SELF, rules, 0)


def _filter_calls(library: Any) -> None:
    context = ctypes.c_void_p(library.seccomp_init(_ALLOW))

    def refuse(name: str, code: int, *test_of_first_argument: int) -> None:
        test = struct.pack("IIQQ", 0, *(*test_of_first_argument, 0, 0, 0)[:3])
        call = library.seccomp_syscall_resolve_name(name.encode())  # an old library lacks some
        library.seccomp_rule_add_array(
            context, _ERRNO | code, call, bool(test_of_first_argument), test
        )

    for name in _NEEDLESS.split():
        refuse(name, errno.EPERM)
    refuse("clone", errno.EPERM, _MASKED_EQUAL, _CLONE_NEWUSER, _CLONE_NEWUSER)
    refuse("clone3", errno.ENOSYS)  # no filter can read its flags; the C library falls back
    for family in range(socket.AF_INET + 1, socket.AF_INET6):
        refuse("socket", errno.EAFNOSUPPORT, _EQUAL, family)
    refuse("socket", errno.EAFNOSUPPORT, _GREATER, socket.AF_INET6)
    library.seccomp_attr_set(context, _NO_NEW_PRIVS, 0)
    code = -library.seccomp_load(context)
    library.seccomp_release(context)
    if code:
        raise OSError(code, f"seccomp: {os.strerror(code)}")


def popen(
    command: Sequence[str], *, writable: Sequence[Path] = (), connects: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """The program can change files only below `writable`, and use TCP only if it `connects`.

    Sockets and files that it is handed stay usable. It starts in the caller's network namespace.
    """

    def start() -> subprocess.Popen[bytes]:
        if version := landlock_version():
            _restrict(version, writable, connects)
        if library := libseccomp():
            _filter_calls(library)
        return subprocess.Popen(command, **options)

    with futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(start).result()


def give_up_root(uid: int, gid: int, process_name: bytes) -> None:
    """In a program of ours that has imported its code: become that user, for good."""
    for codec in ("ascii", "idna", "latin-1", "unicode-escape"):  # each is an import at first use
        codecs.lookup(codec)
    _libc.prctl(_PR_SET_NAME, process_name)  # it may not write in /proc
    raise_descriptor_limit()
    os.setgroups([])
    os.setresgid(gid, gid, gid)
    os.setresuid(uid, uid, uid)  # this drops every capability
    if _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))):
        raise SystemExit("cannot set no-new-privs")


def raise_descriptor_limit() -> None:
    """Allow all that the hard limit does. The usual soft one, 1,024, is too few for a full host."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
