"""Starts the proxy, and again whenever it ends.

The agent binds the proxy's sockets and keeps them open, so that while the proxy is replaced a
request waits in the queue and is not refused.
"""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Sequence

from ovn_metadata.agent.heartbeat import Heartbeat
from ovn_metadata.config import Config
from ovn_metadata.errors import Error
from ovn_metadata.host import accounts, hung, processes
from ovn_metadata.proxy import log_relay
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import unix_socket

LOG = logging.getLogger(__name__)

LONGEST_PAUSE_S = 5
STEADY_AFTER_S = 2  # a proxy that ends sooner is started again only after a pause
LAST_WORDS_S = 0.3
LONGEST_START_S = 60  # it may have many instance files to read


def socket_mode(config: Config) -> int:
    """Return the mode of `metadata_proxy_socket`, deduced as Neutron's agent documents it."""
    mode = config.proxy_socket_mode
    if mode == "deduce":
        if not config.proxy_user or accounts.user_id(config.proxy_user) in (0, os.geteuid()):
            mode = "user"
        elif not config.proxy_group or accounts.group_id(config.proxy_group) == os.getegid():
            mode = "group"
        else:
            mode = "all"
    return {"user": 0o644, "group": 0o664, "all": 0o666}[mode]


class ProxyProcess:
    def __init__(self, config: Config, settings: Settings, table: Sequence[int]) -> None:
        """`table` has the guest table's descriptors."""
        self.pid: int | None = None
        self._starts = 0
        self._config, self._settings, self._table = config, settings, table
        self._lock = threading.Lock()
        self._channel: socket.socket | None = None
        self._heartbeat = Heartbeat("proxy")
        self._hung: list[int] = []  # pids, to be killed
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_running, name="proxy", daemon=True)
        state = config.state
        # Only those who were handed the shared directory can reach what lies there.
        self._modes = {
            state.proxy_launch: 0o600,
            state.proxy_control: 0o600,
            state.proxy_socket: 0o666,
            config.proxy_socket: socket_mode(config),
        }
        self._sockets: list[socket.socket] = []
        self._bind()

    @property
    def restarts(self) -> int:
        return max(self._starts - 1, 0)

    def start(self) -> None:
        self._thread.start()

    def reconfigure(self, settings: Settings) -> None:
        with self._lock, contextlib.suppress(OSError):  # a new proxy gets them at its start
            self._settings = settings
            if self._channel:
                self._channel.sendall(settings.encode())

    def supervise(self) -> None:
        """Call once a heartbeat's period. Replace the proxy if it hangs, or has lost a socket."""
        if not self.pid:
            return
        if self._heartbeat.is_lost():
            self._hung.append(self.pid)
            self._hang_up(socket.SHUT_RDWR)
        elif not all(map(os.path.lexists, self._modes)):
            self._hang_up()
        else:
            self._ping()

    def _ping(self) -> None:
        if self._channel and self._lock.acquire(blocking=False):  # else it is not reading anyway
            with contextlib.suppress(OSError):
                self._channel.send(log_relay.PING, socket.MSG_DONTWAIT)
            self._lock.release()

    def stop(self) -> None:
        self._stopping.set()
        self._hang_up()
        self._thread.join(LAST_WORDS_S)

    def _hang_up(self, how: int = socket.SHUT_WR) -> None:
        with contextlib.suppress(OSError):
            if channel := self._channel:
                channel.shutdown(how)

    def _bind(self) -> None:
        self._config.state.create()
        self._config.proxy_socket.parent.mkdir(parents=True, exist_ok=True)
        for earlier in self._sockets:
            earlier.close()
        self._sockets = [
            unix_socket.listen(path, mode, self._config.backlog)
            for path, mode in self._modes.items()
        ]

    def _keep_running(self) -> None:
        pause_s, reported = 0.0, ""
        while not self._stopping.wait(pause_s):
            began = time.monotonic()
            try:
                self._run_one()
                cause = "the proxy has ended"
            except (Error, OSError, ValueError) as error:
                cause = f"the proxy failed: {error}"
            if steady := time.monotonic() > began + STEADY_AFTER_S:
                reported = ""
            if cause != reported and not self._stopping.is_set():
                LOG.warning("%s; starting it again", cause)
            self.pid, reported = None, cause
            pause_s = 0 if steady else min(2 * pause_s + 0.05, LONGEST_PAUSE_S)

    def _run_one(self) -> None:
        while self._hung:
            hung.kill(self._hung[-1])
            self._hung.pop()
        if not all(map(os.path.lexists, self._modes)):
            self._bind()
        launch, *handed_over = self._sockets
        pid = processes.start_proxy(self._config.backend)
        self._starts += 1
        launch.settimeout(1)  # the helper has already connected
        channel, _ = launch.accept()
        retired = threading.Event()
        self._heartbeat.allow(LONGEST_START_S)
        threading.Thread(target=self._listen, args=[channel, pid, retired], daemon=True).start()
        directory = os.open(self._config.state.shared, os.O_PATH)
        try:
            with self._lock:
                socket.send_fds(
                    channel, [b"x"], [directory, *self._table, *(s.fileno() for s in handed_over)]
                )
                channel.sendall(self._settings.encode())
                self._channel, self.pid = channel, pid
        finally:
            os.close(directory)
        self._ping()
        retired.wait()

    def _listen(self, channel: socket.socket, pid: int, retired: threading.Event) -> None:
        """Log for one proxy. Its successor starts while it finishes its last requests."""
        try:
            # A proxy that is killed may leave half a line.
            with contextlib.suppress(OSError, ValueError), channel, channel.makefile("rb") as lines:
                for line in lines:
                    if line == log_relay.RETIRING:
                        retired.set()
                    elif line == log_relay.PING:
                        self._heartbeat.beat()
                    else:
                        log_relay.replay(line, pid)
        finally:
            retired.set()
