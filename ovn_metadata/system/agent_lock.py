"""One agent to a host, and to a state directory. `cleanup` takes the same locks.

The host's lock is an abstract socket, for those belong to a network namespace, as do our links.
It tells whoever connects where the holder's state is.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import struct
import threading
import time
from pathlib import Path

from ovn_metadata.errors import Error

HOST_LOCK = "\0ovn-metadata-agent"
TIMEOUT_S = 2


class Locked(Error):
    pass


def hold_host() -> socket.socket:
    """Take the lock until this process ends. A process forked from it does not hold it."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(HOST_LOCK)
    except OSError:
        lock.close()
        raise Locked(f"an agent{_pid_of_holder()} is running on this host") from None
    lock.listen()
    os.register_at_fork(after_in_child=lock.close)
    return lock


def announce(lock: socket.socket, control_socket: Path) -> None:
    def answer() -> None:
        while True:
            try:
                with lock.accept()[0] as client:
                    client.send(os.fsencode(control_socket.absolute()))
            except OSError:
                time.sleep(0.2)

    threading.Thread(target=answer, name="host-lock", daemon=True).start()


def control_socket() -> Path:
    """Return that of this host's agent, whatever its config."""
    try:
        with _connect() as agent:
            return Path(os.fsdecode(agent.recv(4096)))
    except ConnectionRefusedError:
        raise Error("no agent is running on this host") from None
    except OSError as error:
        raise Error(f"the agent does not answer: {error}") from None


def _connect() -> socket.socket:
    agent = socket.socket(socket.AF_UNIX)
    agent.settimeout(TIMEOUT_S)
    agent.connect(HOST_LOCK)
    return agent


def _pid_of_holder() -> str:
    with contextlib.suppress(OSError), _connect() as agent:
        if pid := struct.unpack("i", agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]:
            return f", pid {pid},"  # else it is in a container
    return ""


def hold(path: Path) -> None:
    """Take a state directory's lock until this process ends."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise Locked(f"an agent is running on {path.parent}") from None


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
