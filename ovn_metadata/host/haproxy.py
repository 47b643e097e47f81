"""Keeps one haproxy running in each of a datapath's namespaces. They outlive the agent."""

from __future__ import annotations

import contextlib
import hashlib
import os
import select
import threading
from collections.abc import Callable, Collection
from typing import NamedTuple

from ovn_metadata import model
from ovn_metadata.config import Config
from ovn_metadata.errors import HostError
from ovn_metadata.host import accounts, haproxy_config, netns, processes
from ovn_metadata.model import Finding
from ovn_metadata.system import files


class _Process(NamedTuple):
    pid: int
    namespace: str
    digest: str


class Haproxies:
    """Those in the namespaces that `is_mine` accepts. `on_exit(namespace)` reports a death."""

    def __init__(
        self, config: Config, is_mine: Callable[[str], object], on_exit: Callable[[str], None]
    ) -> None:
        self._config, self._is_mine, self._on_exit = config, is_mine, on_exit
        self._account = accounts.guest_facing(config, os.geteuid())
        self._lock = threading.Lock()
        self._by_pidfd: dict[int, _Process] = {}
        self._by_namespace: dict[str, set[_Process]] = {}
        self._starting: dict[str, _Process] = {}
        self._current: dict[str, tuple[_Process, frozenset[str] | None]] = {}  # and its guests
        self._deaths = select.epoll()
        threading.Thread(target=self._watch, name="haproxies", daemon=True).start()

    def resync(self) -> set[str]:
        """Find the processes of earlier agents. Return the namespaces with a process or a file."""
        for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
            if found := processes.recognise_haproxy(self._config, pid):
                namespace, digest = found
                with contextlib.suppress(OSError):  # it has just ended
                    # Anybody can run a program with such arguments, but not as that user.
                    genuine = os.stat(f"/proc/{pid}").st_uid == self._account.uid
                    if self._is_mine(namespace):
                        self._follow(_Process(pid, namespace, digest if genuine else ""))
        config_files = (self._config.state.shared / "haproxy").glob("*.conf")
        with_files = filter(self._is_mine, map(processes.namespace_of_config_file, config_files))
        with self._lock:
            return {*self._by_namespace, *with_files}

    def start(self, namespace: str, scope: str) -> bool:
        """Start a haproxy, unless the right one runs, and say which. Call `confirm` next.

        `scope` is what its requests have in the guest table. The two steps are apart so that
        many can start at the same time.
        """
        text = haproxy_config.render(self._config, scope, shared=not model.network_of(namespace))
        inputs = f"{netns.identity(namespace)} {self._account} {self._shared_inode()} {text}"
        digest = hashlib.sha256(inputs.encode()).hexdigest()[:16]
        if current := [each for each in self._running(namespace) if each.digest == digest]:
            self._make_current(current[0])
            return False
        config_file = self._config.state.shared / processes.haproxy_config_file(namespace)
        config_file.parent.mkdir(exist_ok=True)
        config_file.parent.chmod(0o755)
        files.replace(config_file, text.encode())
        process = _Process(processes.start_haproxy(namespace, digest), namespace, digest)
        self._starting[namespace] = process
        return True

    def confirm(self, namespace: str) -> None:
        """Wait until a haproxy that was just started answers, then retire its predecessors."""
        if not (process := self._starting.pop(namespace, None)):
            return
        try:
            processes.probe_haproxy(namespace)
            self._follow(process)
        except (HostError, OSError):
            processes.stop_haproxy(process.pid, False)
            raise
        self._make_current(process)

    def set_guests(self, namespace: str, ips: Collection[str]) -> None:
        """Tell a network's confirmed haproxy which source addresses are its guests'."""
        process, told = self._current[namespace]
        self._current[namespace] = (process, None)  # until it is sure to have been told
        wanted = frozenset(ips)
        if told != wanted:
            drop = None if told is None else list(told - wanted)
            add = list(wanted - (told or frozenset()))
            processes.tell_haproxy_of_guests(namespace, process.digest, add, drop)
        self._current[namespace] = (process, wanted)

    def stop(self, namespace: str) -> None:
        self._current.pop(namespace, None)
        for process in self._running(namespace):
            processes.stop_haproxy(process.pid, False)
            self._drop(process)
        for path in [
            processes.haproxy_pid_file(self._config, namespace),
            processes.neutron_config_file(self._config, namespace),
            self._config.state.shared / processes.haproxy_config_file(namespace),
        ]:
            path.unlink(missing_ok=True)

    def is_running(self, namespace: str) -> bool:
        return bool(self._running(namespace))

    def inspect(self, namespace: str) -> Finding:
        if not (running := self._running(namespace)):
            return Finding("haproxy", False, f"none runs in namespace {namespace}")
        try:
            processes.probe_haproxy(namespace)
        except HostError as error:
            return Finding("haproxy", False, str(error))
        return Finding("haproxy", True, f"pid {running[-1].pid} answers on port 80")

    def _shared_inode(self) -> int:
        """haproxy finds the proxy through an open directory, which may have been replaced."""
        return self._config.state.shared.stat().st_ino

    def _running(self, namespace: str) -> list[_Process]:
        with self._lock:
            return sorted(self._by_namespace.get(namespace, ()))

    def _make_current(self, keeper: _Process) -> None:
        namespace = keeper.namespace
        if self._current.get(namespace, [None])[0] != keeper:
            # Neutron's agent, should it return, finds the process by this file, and replaces it.
            pid_file = processes.haproxy_pid_file(self._config, namespace)
            pid_file.parent.mkdir(parents=True, exist_ok=True)
            if not pid_file.exists() or pid_file.read_bytes() != b"%d\n" % keeper.pid:
                files.replace(pid_file, b"%d\n" % keeper.pid)
            processes.neutron_config_file(self._config, namespace).unlink(missing_ok=True)
            self._current[namespace] = (keeper, None)
        for process in self._running(namespace):
            if process != keeper:
                processes.stop_haproxy(process.pid, True)

    def _follow(self, process: _Process) -> None:
        with self._lock:
            if process not in self._by_namespace.get(process.namespace, ()):
                pidfd = os.pidfd_open(process.pid)
                self._by_pidfd[pidfd] = process
                self._by_namespace.setdefault(process.namespace, set()).add(process)
                self._deaths.register(pidfd, select.EPOLLIN)

    def _drop(self, process: _Process) -> None:
        with self._lock:
            remaining = self._by_namespace.pop(process.namespace, set()) - {process}
            if remaining:
                self._by_namespace[process.namespace] = remaining

    def _watch(self) -> None:
        while True:
            for pidfd, _ in self._deaths.poll():
                with self._lock:
                    process = self._by_pidfd.pop(pidfd)
                    self._deaths.unregister(pidfd)
                    os.close(pidfd)
                self._drop(process)
                self._on_exit(process.namespace)
