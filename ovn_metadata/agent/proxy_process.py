"""Starts and supervises the proxy.

The agent binds the proxy's sockets and keeps them open, so that while the proxy is replaced a
request waits in the queue and is not refused.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
from collections.abc import Callable, Collection, Sequence

from ovn_metadata.config import Config
from ovn_metadata.host import accounts, processes
from ovn_metadata.proxy import log_relay
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import unix_socket, watcher
from ovn_metadata.system.supervisor import Supervisor

LOG = logging.getLogger(__name__)

SEND_TIMEOUT_S = 10
FLUSH_TIMEOUT_S = 0.3  # for its last log lines, when the agent stops
MISSES_AT_START = 15  # pings that a proxy may miss while it imports its code on a busy host


def socket_access(config: Config) -> int:
    """Return the mode of `metadata_proxy_socket`. Whoever can connect can ask as any guest."""
    if config.proxy_socket_mode != "deduce":
        return {"user": 0o644, "group": 0o664, "all": 0o666}[config.proxy_socket_mode]
    is_ours = not config.proxy_user or accounts.user_id(config.proxy_user) in (0, os.geteuid())
    return 0o644 if is_ours else 0o660


class _Channel:
    """The socket to one proxy: settings and pings go out, and log lines and pongs come back."""

    def __init__(self, connection: socket.socket, pid: int, retire: Callable[[int], None]) -> None:
        self.socket, self.pid = connection, pid
        self.has_answered = True
        self.conditions: list[str] = []  # their kinds
        self.has_retired = threading.Event()
        self._retire, self._partial = retire, b""
        connection.settimeout(SEND_TIMEOUT_S)
        self._reader = watcher.Task(self._read)
        self._reader.follow(connection.fileno())

    def send(self, line: bytes) -> None:
        """A proxy that takes no line is told to end: it must not go on with old settings."""
        try:
            self.socket.sendall(line)
        except OSError:
            self.shut_down()

    def shut_down(self) -> None:
        """Have the proxy finish its requests, and end."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def _read(self) -> None:
        received = b""
        with contextlib.suppress(OSError):
            received = self.socket.recv(1 << 20)
        *lines, self._partial = (self._partial + received).split(b"\n")
        for line in filter(None, lines):
            if line.startswith(log_relay.PONG):
                self.has_answered, self.conditions = True, line[1:].decode("latin-1").split()
            else:
                with contextlib.suppress(ValueError, TypeError):
                    log_relay.replay(line, self.pid)
        if not received:
            self._reader.close()
            self.socket.close()
        if not received or not all(lines):  # its successor starts while it finishes its requests
            self.has_retired.set()
            self._retire(self.pid)


class ProxyProcess:
    def __init__(self, config: Config, settings: Settings, table: Sequence[int]) -> None:
        """`table` has the guest table's descriptors."""
        self.restarts = 0
        self._config, self._settings, self._table = config, settings, table
        self._lock = threading.Lock()  # for sending
        self._channel: _Channel | None = None
        self._supervisor = Supervisor("proxy", self._ping, self._replace)
        state = config.state
        # Only those who were handed the shared directory can reach what lies there.
        self._modes = {
            state.proxy_launch: 0o600,
            state.proxy_control: 0o600,
            state.proxy_socket: 0o666,
            config.proxy_socket: socket_access(config),
        }
        self._sockets: list[socket.socket] = []
        self._bind()

    @property
    def pid(self) -> int | None:
        return channel.pid if (channel := self._channel) else None

    @property
    def conditions(self) -> list[str]:
        """The kinds of the proxy's conditions, as of the last ping."""
        return channel.conditions if (channel := self._channel) else []

    def start(self) -> None:
        self._supervisor.start()

    def reconfigure(self, settings: Settings) -> None:
        with self._lock:
            self._settings = settings  # a new proxy gets them at its start
            if channel := self._channel:
                channel.send(settings.encode())

    def stop(self) -> None:
        self._supervisor.close()
        if channel := self._channel:
            channel.shut_down()
            channel.has_retired.wait(FLUSH_TIMEOUT_S)

    def _has_sockets(self) -> bool:
        return all(map(os.path.lexists, self._modes))

    def _ping(self, pids: list[int]) -> Collection[int]:
        if not (channel := self._channel):
            return ()
        has_answered, channel.has_answered = channel.has_answered, False
        if not self._has_sockets():
            channel.shut_down()
        with self._lock:
            channel.send(log_relay.PING)
        return () if has_answered else pids

    def _bind(self) -> None:
        config = self._config
        config.state.create()
        config.proxy_socket.parent.mkdir(parents=True, exist_ok=True)
        for earlier in self._sockets:
            earlier.close()
        self._sockets = [
            unix_socket.listen(path, mode, config.backlog) for path, mode in self._modes.items()
        ]
        # For the haproxies that Neutron's agent left running. Only root can name any group.
        group = accounts.guest_facing(config, os.geteuid()).gid
        if self._modes[config.proxy_socket] == 0o660 and group != accounts.NOBODY:
            with contextlib.suppress(PermissionError):
                os.chown(config.proxy_socket, -1, group)

    def _replace(self, old_pid: int, is_hung: bool) -> None:
        if self._channel:
            LOG.warning("the proxy has ended; starting it again")
            self._channel = None
        if not self._has_sockets():
            self._bind()
        launch, *handed_over = self._sockets
        # A start that failed halfway may have left a connection, which is not the next proxy's.
        launch.setblocking(False)
        with contextlib.suppress(BlockingIOError):
            while True:
                launch.accept()[0].close()
        pid = processes.start_proxy(old_pid if is_hung else 0)
        self.restarts += bool(old_pid)
        launch.settimeout(1)  # the helper has already connected
        connection, _ = launch.accept()
        with contextlib.ExitStack() as stack, self._lock:
            stack.callback(os.close, directory := os.open(self._config.state.shared, os.O_PATH))
            descriptors = [directory, *self._table, *(each.fileno() for each in handed_over)]
            socket.send_fds(connection, [b"x"], descriptors)
            self._supervisor.follow(pid, extra_misses=MISSES_AT_START)
            self._channel = channel = _Channel(connection, pid, self._supervisor.retire)
            channel.has_answered = False
            channel.send(self._settings.encode() + log_relay.PING)
