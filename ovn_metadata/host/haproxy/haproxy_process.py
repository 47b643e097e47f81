"""The entry points that find, start, question and stop haproxies."""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import select
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal

from ovn_metadata import model
from ovn_metadata.config import Config
from ovn_metadata.errors import HostError
from ovn_metadata.host import accounts, checks, helper, processes
from ovn_metadata.host.haproxy import haproxy_config, listeners
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import netns
from ovn_metadata.system import programs

PROBE_TIMEOUT_S = 3
STOP_TIMEOUT_S = 5
_COMMANDS_PER_LINE = 200  # a line must fit in a buffer of 16 KiB
_PID_FILE = ".pid.haproxy"

_complaints: dict[str, int] = {}  # by namespace, the output of a haproxy not yet probed


def pid_file(config: Config, namespace: str) -> Path:
    return config.external_pids / f"{processes.label(namespace)}{_PID_FILE}"


def neutron_config_file(config: Config, namespace: str) -> Path:
    return config.state_path / "ovn-metadata-proxy" / f"{processes.label(namespace)}.conf"


def _recognise(pid: int) -> tuple[str, str] | None:
    """Return the namespace and the config's digest, if `pid` is a haproxy that serves for us.

    It names a file after one of our namespaces. Either it runs there, whichever state path or
    container it was started from, or the file is in our state path. Neutron's has no digest.
    """
    config, agent_uid = helper.settings()
    try:
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            program, *arguments = file.read().rstrip("\0").split("\0")
        if os.path.basename(program) != "haproxy":
            return None
        uid, home = os.stat(f"/proc/{pid}").st_uid, os.stat(f"/proc/{pid}/ns/net").st_ino
    except OSError:
        return None
    flags = dict(itertools.pairwise(arguments))
    for flag, usual in [("-p", pid_file), ("-f", neutron_config_file)]:
        named = Path(flags.get(flag, ""))
        namespace = processes.namespace_of_label(named.name.partition(".")[0])
        if netns.is_ours(namespace) and (
            named == usual(config, namespace) or netns.identity(namespace) == home
        ):
            # Anybody can run a program with such arguments, but not as that user.
            is_genuine = uid == accounts.guest_facing(config, agent_uid).uid
            return namespace, flags.get("-L", "") if is_genuine else ""
    return None


@privileged
def find_haproxies(
    hold_ports_in: Sequence[str] = (),
) -> tuple[Sequence[tuple[int, str, str]], Sequence[str]]:
    """Return each one's pid, namespace and digest, since /proc may hide them from the agent.

    Also return the namespaces where the metadata address itself is bound, as ours never do. In
    those of `hold_ports_in` where nothing listens, hold port 80.
    """
    bound = {name: listeners.bound_addresses(name) for name in netns.names()}
    for namespace in hold_ports_in:
        if not bound.get(namespace):
            listeners.hold(namespace)
    pids = map(int, filter(str.isdecimal, os.listdir("/proc")))
    running = [(pid, *found) for pid in pids if (found := _recognise(pid))]
    return running, [name for name in bound if model.METADATA_IPV4 in bound[name]]


@privileged
def start_haproxy(namespace: str, scope: str, digest: str) -> int:
    """Start haproxy in a namespace, on listeners that are bound here. Return its pid.

    Its config is handed over in memory, so that a full disk does not matter.
    """
    config, agent_uid = helper.settings()
    account = accounts.guest_facing(config, agent_uid)
    if not re.fullmatch(r"[a-z0-9-]{1,36}", scope):
        raise HostError(f"{scope!r} is not a scope")
    is_shared = not model.network_of(checks.namespace(namespace))
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(processes.shared_directory())
        text, complaints = (
            stack.enter_context(open(os.memfd_create("haproxy"), "r+b", 0)) for _ in range(2)
        )
        text.write(haproxy_config.render(config, scope, shared=is_shared).encode())
        # A child of the helper regains every capability unless it changes user, as setpriv does.
        command = [
            programs.find("setpriv"),
            f"--reuid={account.uid}",
            f"--regid={account.gid}",
            "--clear-groups",
            "--inh-caps=-all",
            "--no-new-privs",
            programs.find("haproxy"),
            *("-db", "-f", f"/proc/self/fd/{text.fileno()}"),
            # In the foreground it ignores -p, and -L is just a name. They are how we know it again.
            *("-L", checks.digest(digest), "-p", str(pid_file(config, namespace))),
        ]
        stack.enter_context(netns.inside(namespace))
        bound = {
            name: stack.enter_context(listener).fileno()
            for name, listener in listeners.take(namespace).items()
        }
        pid = processes.spawn(
            command,
            env={
                "SHARED_DIRECTORY": f"/proc/self/fd/{directory}",  # its user may not walk there
                **{name: str(descriptor) for name, descriptor in bound.items()},
            },
            pass_fds=[directory, text.fileno(), *bound.values()],
            stdin=subprocess.DEVNULL,
            stdout=complaints,
            stderr=complaints,
            umask=0o077,
        )
        _complaints[namespace] = os.dup(complaints.fileno())
    return pid


@privileged
def ask_haproxy(
    namespace: str, guests: tuple[str, Sequence[str], Sequence[str] | None] | None = None
) -> None:
    """Wait until a namespace's haproxy answers, or raise HostError with what it said instead.

    Or have it change which addresses have connections of their own: `guests` are its digest, the
    addresses to add, and those to drop, or None for all others.
    """
    if guests:
        _tell_of_guests(namespace, *guests)
        return
    complaints = _complaints.pop(namespace, None)
    try:
        with netns.inside(namespace):
            probe = socket.socket()
        with probe:
            probe.settimeout(processes.START_TIMEOUT_S if complaints else PROBE_TIMEOUT_S)
            probe.connect((haproxy_config.PROBE_ADDRESS, 80))
            probe.sendall(b"GET / HTTP/1.0\r\n\r\n")
            if not probe.recv(64).startswith(b"HTTP/"):
                raise ConnectionError("it closed the connection")
    except OSError as error:
        said = os.pread(complaints, 4096, 0).decode(errors="replace") if complaints else ""
        alerts = [
            line.partition(" : ")[2] or line
            for line in said.splitlines()
            if not line.startswith("[NOTICE]")
        ]
        raise HostError(f"haproxy does not answer: {'; '.join(alerts) or error}") from None
    finally:
        if complaints:
            os.close(complaints)


@contextlib.contextmanager
def _admin(namespace: str, digest: str) -> Iterator[socket.socket]:
    """Connect to a haproxy's admin socket, which guests cannot use up as they can port 80."""
    with netns.inside(namespace):
        admin = socket.socket(socket.AF_UNIX)
    with admin:
        admin.settimeout(PROBE_TIMEOUT_S)
        # haproxy pads an abstract address with zeros.
        admin.connect(f"\0{haproxy_config.ADMIN_SOCKET}{checks.digest(digest)}".ljust(108, "\0"))
        yield admin


def _tell_of_guests(
    namespace: str, digest: str, add: Sequence[str], drop: Sequence[str] | None
) -> None:
    acl = haproxy_config.KNOWN_GUESTS
    commands = [f"clear acl {acl}"] if drop is None else []
    commands += [f"del acl {acl} {checks.ip(ip)}" for ip in drop or ()]
    commands += [f"add acl {acl} {checks.ip(ip)}" for ip in add]
    for start in range(0, len(commands), _COMMANDS_PER_LINE):
        with _admin(namespace, digest) as admin:
            admin.sendall(";".join(commands[start : start + _COMMANDS_PER_LINE]).encode() + b"\n")
            while admin.recv(4096):  # it closes when it has done them
                pass


def _waits_for_work(pid: int) -> bool:
    """Return whether a process sleeps in poll or epoll. To wake it costs ten times as much."""
    with open(f"/proc/{pid}/wchan", "rb", 0) as place:
        return b"poll" in place.read(64)


@privileged
def silent_haproxies(haproxies: Sequence[tuple[int, str, str]], timeout_s: int) -> Sequence[int]:
    """Return the pids of those that neither wait for work nor answer within that time."""
    deadline = time.monotonic() + checks.number(timeout_s, 1, 10)
    silent: list[int] = []
    with contextlib.ExitStack() as stack:
        asked = {}
        for pid, namespace, digest in haproxies:
            try:
                if not _waits_for_work(checks.number(pid, 2, 2**22)):
                    asked[pid] = stack.enter_context(_admin(namespace, digest))
                    asked[pid].sendall(b"show version\n")
            except BlockingIOError:  # earlier questions have filled its queue
                silent.append(pid)
            except OSError:  # it has ended, or is about to
                asked.pop(pid, None)
        for pid, admin in asked.items():
            if not _turns_readable(admin.fileno(), deadline - time.monotonic()):
                silent.append(pid)
    return silent


def _turns_readable(descriptor: int, timeout_s: float) -> bool:
    waiting = select.poll()
    waiting.register(descriptor, select.POLLIN)
    return bool(waiting.poll(max(0, timeout_s) * 1000))


@privileged
def stop_haproxies(
    pids: Mapping[str, Sequence[int]], how: Literal["drain", "kill", "replace"]
) -> None:
    """End those of `pids`, by namespace, that are haproxies of ours there.

    To `drain` lets them finish their requests, and does not wait. To `replace` kills them too,
    but holds the port, so that the guests in their queue get the next one's answer.
    """
    signals = [signal.SIGUSR1, signal.SIGCONT] if how == "drain" else [signal.SIGKILL]
    with contextlib.ExitStack() as stack:
        signalled = {}
        for namespace, pid in ((name, pid) for name in pids for pid in pids[name]):
            with contextlib.suppress(ProcessLookupError):
                # The pidfd comes first, so that the pid cannot change hands after the check.
                stack.callback(os.close, pidfd := os.pidfd_open(checks.number(pid, 2, 2**22)))
                if (found := _recognise(pid)) and found[0] == namespace:
                    if how == "replace":
                        listeners.hold(namespace)
                    for number in signals:
                        signal.pidfd_send_signal(pidfd, number)
                    signalled[pid] = pidfd
        for pid, pidfd in signalled.items():
            if how != "drain" and not _turns_readable(pidfd, STOP_TIMEOUT_S):
                raise HostError(f"haproxy {pid} did not end in {STOP_TIMEOUT_S} s")
    for namespace in pids if how == "kill" else ():
        listeners.release(namespace)
    processes.reap()
