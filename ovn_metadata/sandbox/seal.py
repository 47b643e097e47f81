"""Private net, mount and pid namespaces with no uplink. The rest of the sandbox needs them.

`python -m ovn_metadata.sandbox.seal COMMAND...` runs any command inside.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from ovn_metadata.errors import Error, InputError

DIRECTORY = Path("/run/sandbox")
SYSTEM_PATH = ("/usr/local/sbin", "/usr/sbin", "/sbin")  # which `su` leaves out of PATH

_MARK = Path("/run/sealed.json")
_MOUNT, _UTS, _IPC, _PID, _NET = 0x20000, 0x4000000, 0x8000000, 0x20000000, 0x40000000
_MS_BIND, _MS_MOVE, _MS_REC, _MS_PRIVATE, _MS_SHARED = 0x1000, 0x2000, 0x4000, 1 << 18, 1 << 20
_PR_SET_PDEATHSIG = 1
_SI_KERNEL = 0x80
_RELAYED = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_DEVICES = (
    "null zero full random urandom tty ptmx net/tun vhost-net kvm fuse loop-control loop[0-9]*"
)

_libc = ctypes.CDLL(None, use_errno=True)


def obstacle() -> str:
    """Return why this process cannot seal itself, or nothing if it can."""
    if os.geteuid():
        return "the sandbox needs root, to create its private namespaces; run this with sudo"
    child = os.fork()
    if not child:
        os._exit(bool(_libc.unshare(_NET | _MOUNT | _PID)))
    if os.waitpid(child, 0)[1]:
        return (
            "the sandbox cannot create its private namespaces: that takes CAP_SYS_ADMIN, "
            "which a container has only if it is privileged"
        )
    return ""


def is_sealed() -> bool:
    try:
        mark = json.loads(_MARK.read_text())
    except FileNotFoundError:
        return False
    now = _namespaces()
    return now["pid"] == mark["inside"]["pid"] and all(
        now[kind] != outside for kind, outside in mark["outside"].items()
    )


def require() -> None:
    if not is_sealed():
        raise Error(
            "refusing to run the sandbox in the machine's own namespaces; call seal.enter() first"
        )


def enter() -> None:
    """Return in a child process inside new namespaces. Call it before starting any thread.

    The calling process stays outside, relays signals, and exits with the child's status. When
    either of them ends, however it does, the kernel ends all that is inside.
    """
    if reason := obstacle():
        raise InputError(reason)
    outside = _namespaces()
    sys.stdout.flush()
    sys.stderr.flush()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*_RELAYED, signal.SIGCHLD})
    unshare(_PID)
    if init := os.fork():
        _attend(init)
    _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    unshare(_NET | _MOUNT | _UTS | _IPC)
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    _mount("proc", "/proc", "proc")
    os.umask(0o022)  # haproxy and the proxy must get through our directories
    os.environ["PATH"] = os.pathsep.join(
        [os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath), *SYSTEM_PATH]
    )
    # Such as OVN_NB_DB, which would aim the sandbox's tools at a real deployment's socket.
    for name in [name for name in os.environ if name.startswith(("OVS_", "OVN_", "OS_"))]:
        del os.environ[name]
    _furnish(json.dumps({"outside": outside, "inside": _namespaces()}))
    if child := os.fork():
        _attend(child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def renew() -> None:
    """Give this thread, and those that it starts, an empty network and an empty /run."""
    require()
    mark = _MARK.read_text()
    unshare(_NET | _MOUNT)
    _mount("none", "/", flags=_MS_REC | _MS_PRIVATE)
    _furnish(mark)


def unshare(flags: int) -> None:
    _check(_libc.unshare(flags), "create namespaces")


@contextlib.contextmanager
def network_namespace(path: str | Path) -> Iterator[None]:
    """Make the sockets that this thread creates belong to the namespace at `path`."""
    require()
    with returning("net"), open(path) as namespace:
        _check(_libc.setns(namespace.fileno(), _NET), f"enter {path}")
        yield


@contextlib.contextmanager
def returning(kind: str) -> Iterator[None]:
    """Bring this thread back to its present namespace of that kind after a `with` block."""
    with open(f"/proc/thread-self/ns/{kind}") as home:
        try:
            yield
        finally:
            _check(_libc.setns(home.fileno(), 0), f"return to the {kind} namespace")


def _attend(child: int) -> NoReturn:
    """Relay signals to `child` and reap orphans; then exit as it did."""
    while True:
        received = signal.sigwaitinfo({*_RELAYED, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD:
            # A terminal signals the whole process group itself, except when it hangs up.
            if received.si_code != _SI_KERNEL or received.si_signo == signal.SIGHUP:
                os.kill(child, received.si_signo)
            continue
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                status = os.waitstatus_to_exitcode(ended[1])
                os._exit(status if status >= 0 else 128 - status)


def _furnish(mark: str) -> None:
    """Hide the machine's /run, /sys and /dev behind ones of our own."""
    _mount("tmpfs", "/run", "tmpfs", options="mode=755")
    _mount("sysfs", "/sys", "sysfs")
    for name in ["netns", "openvswitch", "ovn", "lock", "tmp", DIRECTORY.name]:
        Path("/run", name).mkdir()
        Path("/run", name).chmod(0o1777 if name in ("lock", "tmp") else 0o755)
    _mount("/run/netns", "/run/netns", flags=_MS_BIND)
    _mount("none", "/run/netns", flags=_MS_SHARED)
    _replace_dev()
    _MARK.write_text(mark)
    if uplinks := [
        name for _, name in socket.if_nameindex() if Path("/sys/class/net", name, "device").exists()
    ]:
        raise Error(f"refusing to run: the sandbox has an uplink, {uplinks[0]}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _replace_dev() -> None:
    new = Path("/run/dev")
    new.mkdir()
    _mount("tmpfs", str(new), "tmpfs", options="mode=755")
    for name, mode in [("net", 0o755), ("pts", 0o755), ("shm", 0o1777)]:
        (new / name).mkdir()
        (new / name).chmod(mode)
    for device in (path for pattern in _DEVICES.split() for path in Path("/dev").glob(pattern)):
        found, copy = device.stat(), new / device.relative_to("/dev")
        os.mknod(copy, found.st_mode, found.st_rdev)
        copy.chmod(stat.S_IMODE(found.st_mode))
    for name, target in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")]:
        (new / name).symlink_to(f"/proc/self/fd{target}")
    _mount("/dev/pts", str(new / "pts"), flags=_MS_BIND)
    _mount(str(new), "/dev", flags=_MS_MOVE)
    new.rmdir()


def _namespaces() -> dict[str, str]:
    return {kind: os.readlink(f"/proc/thread-self/ns/{kind}") for kind in ("net", "mnt", "pid")}


def _mount(source: str, target: str, kind: str = "", flags: int = 0, options: str = "") -> None:
    words = source.encode(), target.encode(), kind.encode()
    _check(_libc.mount(*words, ctypes.c_ulong(flags), options.encode()), f"mount {target}")


def _check(result: int, action: str) -> None:
    if result:
        raise Error(f"the sandbox cannot {action}: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("usage: python -m ovn_metadata.sandbox.seal COMMAND...")
    try:
        enter()
    except Error as error:
        sys.exit(str(error))
    os.execvp(sys.argv[1], sys.argv[1:])
