"""The entry points that start and stop the guest-facing processes, without any privilege."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from ovn_metadata import model
from ovn_metadata.config import Config
from ovn_metadata.errors import HostError
from ovn_metadata.host import accounts, checks, haproxy_config, helper, netns
from ovn_metadata.host.helper import privileged
from ovn_metadata.system import programs, unix_socket

START_TIMEOUT_S = 20
PROBE_TIMEOUT_S = 3
STOP_TIMEOUT_S = 5
_COMMANDS_PER_LINE = 200  # a line must fit in a buffer of 16 KiB
_IP_TRANSPARENT, _IPV6_TRANSPARENT = 19, 75

_children: dict[int, subprocess.Popen[bytes]] = {}
_complaints: dict[str, int] = {}  # by namespace, the output of a haproxy not yet probed


def _label(namespace: str) -> str:
    return model.network_of(namespace) or namespace


def haproxy_config_file(namespace: str) -> Path:
    """Relative to the shared state directory."""
    return Path("haproxy", f"{_label(namespace)}.conf")


def namespace_of_config_file(path: Path) -> str:
    return model.namespace_of(path.stem) if model.is_uuid(path.stem) else path.stem


def haproxy_pid_file(config: Config, namespace: str) -> Path:
    return config.external_pids / f"{_label(namespace)}.pid.haproxy"


def neutron_config_file(config: Config, namespace: str) -> Path:
    return config.state_path / "ovn-metadata-proxy" / f"{_label(namespace)}.conf"


def _haproxy_arguments(config: Config, namespace: str, digest: str, shared: Path) -> list[str]:
    # In the foreground haproxy ignores -p, and -L is just a name. They are how we know it again.
    return [
        "-db",
        "-f",
        str(shared / haproxy_config_file(namespace)),
        "-L",
        digest,
        "-p",
        str(haproxy_pid_file(config, namespace)),
    ]


def recognise_haproxy(config: Config, pid: int) -> tuple[str, str] | None:
    """Return the namespace and the config's digest, if `pid` is a haproxy that serves for us.

    One that Neutron's agent started with the same state path counts too, with an empty digest.
    """
    try:
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            program, *arguments = file.read().rstrip("\0").split("\0")
    except OSError:
        return None
    if os.path.basename(program) != "haproxy" or "-f" not in arguments[:-1]:
        return None
    config_file = Path(arguments[arguments.index("-f") + 1])
    namespace = namespace_of_config_file(config_file)
    if not checks.is_our_namespace(namespace):
        return None
    if config_file == neutron_config_file(config, namespace):
        return namespace, ""
    digest = "".join(arguments[4:5])
    ours = _haproxy_arguments(config, namespace, digest, config_file.parent.parent)
    return (namespace, digest) if arguments == ours else None


def _adopt(child: subprocess.Popen[bytes]) -> int:
    """Remember a child, so that it can be reaped, and reap those that have ended."""
    for pid, earlier in list(_children.items()):
        if earlier.poll() is not None:
            _children.pop(pid, None)
    _children[child.pid] = child
    return child.pid


@contextlib.contextmanager
def _shared_directory() -> Iterator[int]:
    """The agent chooses what lies at that path, so it must lead to the agent's own directory."""
    config, agent_uid = helper.settings()
    descriptor = os.open(config.state.shared, os.O_PATH | os.O_DIRECTORY)
    try:
        if agent_uid not in (0, os.fstat(descriptor).st_uid):
            raise HostError(f"{config.state.shared} does not belong to the agent's user")
        yield descriptor
    finally:
        os.close(descriptor)


def _listen(family: int, transparent: bool) -> socket.socket:
    listener = socket.socket(family)
    # The haproxy that this one replaces listens until this one is ready.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.setsockopt(socket.IPPROTO_IPV6, _IPV6_TRANSPARENT, transparent)
    else:
        listener.setsockopt(socket.IPPROTO_IP, _IP_TRANSPARENT, transparent)
    listener.bind(("", 80))
    listener.listen(4096)
    return listener


@privileged
def start_haproxy(namespace: str, digest: str) -> int:
    """Start haproxy in a namespace, on listeners that are bound here. Return its pid."""
    config, agent_uid = helper.settings()
    account = accounts.guest_facing(config, agent_uid)
    transparent = not model.network_of(checks.namespace(namespace))
    # A child of the helper regains every capability unless it changes user, as setpriv does.
    command = [
        programs.find("setpriv"),
        f"--reuid={account.uid}",
        f"--regid={account.gid}",
        "--clear-groups",
        "--inh-caps=-all",
        "--no-new-privs",
        programs.find("haproxy"),
    ]
    families = {"LISTENER_IPV4": socket.AF_INET}
    if os.path.exists("/proc/sys/net/ipv6"):
        families["LISTENER_IPV6"] = socket.AF_INET6
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(_shared_directory())
        shared = Path(f"/proc/self/fd/{directory}")  # its user cannot get there by the real path
        command += _haproxy_arguments(config, namespace, checks.digest(digest), shared)
        complaints = stack.enter_context(open(os.memfd_create("haproxy"), "rb"))
        stack.enter_context(netns.inside(namespace))
        listeners = {
            name: stack.enter_context(_listen(family, transparent)).fileno()
            for name, family in families.items()
        }
        environment = {"SHARED_DIRECTORY": shared, **listeners}
        pid = _adopt(
            subprocess.Popen(
                command,
                cwd="/",
                env={name: str(value) for name, value in environment.items()},
                pass_fds=[directory, *listeners.values()],
                stdin=subprocess.DEVNULL,
                stdout=complaints,
                stderr=complaints,
                start_new_session=True,
                umask=0o077,
            )
        )
        _complaints[namespace] = os.dup(complaints.fileno())
    return pid


@privileged
def probe_haproxy(namespace: str) -> None:
    """Wait until a namespace's haproxy answers, or raise HostError with what it said instead."""
    complaints = _complaints.pop(namespace, None)
    try:
        with netns.inside(namespace):
            probe = socket.socket()
        with probe:
            probe.settimeout(START_TIMEOUT_S if complaints else PROBE_TIMEOUT_S)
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


@privileged
def tell_haproxy_of_guests(
    namespace: str, digest: str, add: Sequence[str], drop: Sequence[str] | None
) -> None:
    """Change which addresses have connections of their own. A `drop` of None drops all."""
    acl = haproxy_config.KNOWN_GUESTS
    commands = [f"clear acl {acl}"] if drop is None else []
    commands += [f"del acl {acl} {checks.ip(ip)}" for ip in drop or ()]
    commands += [f"add acl {acl} {checks.ip(ip)}" for ip in add]
    # haproxy pads an abstract address with zeros.
    address = f"\0{haproxy_config.ADMIN_SOCKET}{checks.digest(digest)}".ljust(108, "\0")
    for start in range(0, len(commands), _COMMANDS_PER_LINE):
        with netns.inside(namespace), socket.socket(socket.AF_UNIX) as admin:
            admin.settimeout(PROBE_TIMEOUT_S)
            admin.connect(address)
            admin.sendall(";".join(commands[start : start + _COMMANDS_PER_LINE]).encode() + b"\n")
            while admin.recv(4096):  # it closes when it has done them
                pass


@privileged
def stop_haproxy(pid: int, gently: bool) -> None:
    """End one of our haproxies, and wait for that; or, `gently`, let it finish its requests."""
    with contextlib.suppress(ProcessLookupError):
        # The pidfd comes first, so that the pid cannot change hands after the check.
        with open(os.pidfd_open(checks.number(pid, 2, 2**22))) as process:
            if not recognise_haproxy(helper.settings().config, pid):
                return
            signal.pidfd_send_signal(process.fileno(), signal.SIGUSR1 if gently else signal.SIGKILL)
            waiting = select.poll()
            waiting.register(process, select.POLLIN)
            if not gently and not waiting.poll(STOP_TIMEOUT_S * 1000):
                raise HostError(f"haproxy {pid} did not end in {STOP_TIMEOUT_S} s")
        if child := _children.get(pid):
            child.poll()


@privileged
def start_proxy() -> int:
    """Start the proxy, connected to the agent's launch socket. Return its pid.

    It starts as root only to import its code, which its own user may be unable to read.
    """
    config, agent_uid = helper.settings()
    account = accounts.guest_facing(config, agent_uid)
    with unix_socket.connect(config.state.proxy_launch, START_TIMEOUT_S) as channel:
        channel.setblocking(True)
        return _adopt(
            subprocess.Popen(
                [
                    sys.executable,
                    "-m",
                    "ovn_metadata.proxy",
                    config.backend,
                    str(account.uid),
                    str(account.gid),
                ],
                cwd="/",
                stdin=channel.fileno(),
                start_new_session=True,
                umask=0o022,
            )
        )
