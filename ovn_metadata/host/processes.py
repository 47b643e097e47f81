"""The helper's children, which face the guests and so keep no privilege."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from ovn_metadata import model
from ovn_metadata.errors import HostError
from ovn_metadata.host import accounts, helper
from ovn_metadata.host.helper import privileged
from ovn_metadata.system import confinement, unix_socket

START_TIMEOUT_S = 20
HELPER_NAME, PROXY_NAME = b"ovn-meta-helper", b"ovn-meta-proxy"  # as `ps` shows them

_children: set[subprocess.Popen[bytes]] = set()


def label(namespace: str) -> str:
    """What a namespace's files are named after."""
    return model.network_of(namespace) or namespace


def namespace_of_label(text: str) -> str:
    return model.namespace_of(text) if model.is_uuid(text) else text


def haproxy_config_file(namespace: str) -> Path:
    """The record of what a haproxy was started with, relative to the shared state directory."""
    return Path("haproxy", f"{label(namespace)}.conf")


def spawn(command: Sequence[str], **options: Any) -> int:
    """Start a confined child that may outlive the helper, and return its pid."""
    reap()
    child = confinement.popen(command, cwd="/", start_new_session=True, **options)
    _children.add(child)
    return child.pid


def reap() -> None:
    _children.difference_update([each for each in list(_children) if each.poll() is not None])


def kill(pid: int) -> None:
    """End a process, if it calls itself a proxy or a helper of ours. 0 is none."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        process = os.pidfd_open(pid)  # first, so that the name read is no successor's
        stack.callback(os.close, process)
        if Path(f"/proc/{pid}/comm").read_bytes().rstrip(b"\n") in (HELPER_NAME, PROXY_NAME):
            signal.pidfd_send_signal(process, signal.SIGKILL)


@contextlib.contextmanager
def shared_directory() -> Iterator[int]:
    """The agent chooses what lies at that path, so it must lead to the agent's own directory."""
    config, agent_uid = helper.settings()
    descriptor = os.open(config.state.shared, os.O_PATH | os.O_DIRECTORY)
    try:
        if agent_uid not in (0, os.fstat(descriptor).st_uid):
            raise HostError(f"{config.state.shared} does not belong to the agent's user")
        yield descriptor
    finally:
        os.close(descriptor)


@privileged
def start_proxy(hung_pid: int) -> int:
    """Kill a proxy that hangs, and start one on the agent's launch socket. Return its pid.

    It starts as root only to import its code, which its own user may be unable to read.
    """
    kill(hung_pid)
    config, agent_uid = helper.settings()
    account = accounts.guest_facing(config, agent_uid)
    with (
        shared_directory() as shared,
        unix_socket.connect(config.state.proxy_launch, START_TIMEOUT_S) as channel,
    ):
        _, owner = struct.unpack("iI", channel.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 8))
        if owner != agent_uid:  # the agent chooses what lies at that path
            raise HostError(f"{config.state.proxy_launch} is not the agent's socket")
        channel.setblocking(True)
        command = [sys.executable, "-m", "ovn_metadata.proxy", config.backend]
        command += [str(account.uid), str(account.gid)]
        return spawn(
            command,
            stdin=channel.fileno(),
            umask=0o022,
            writable=[Path(f"/proc/self/fd/{shared}")],
            connects=config.has_remote_backend,
        )
