"""Keeps one haproxy running in each of a datapath's namespaces. They outlive the agent."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import select
import threading
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from ovn_metadata import model
from ovn_metadata.config import Config
from ovn_metadata.errors import HostError
from ovn_metadata.host import accounts, processes
from ovn_metadata.host.haproxy import haproxy_config, haproxy_process, listeners
from ovn_metadata.host.kernel import netns
from ovn_metadata.model import Finding
from ovn_metadata.system import conditions, files

LOG = logging.getLogger(__name__)

CHECK_INTERVAL_S = 8
WAIT_TIMEOUT_S = 4  # for one that is not idle, to answer in
UNSEEN = (
    "a haproxy that this agent cannot see listens beside its own in {0}; stop the container "
    "whose name ends in {0}, or give the agent the host's process namespace"
)


class _Process(NamedTuple):
    pid: int
    namespace: str
    digest: str


def hold_ports(config: Config) -> None:
    """At the agent's start: have guests wait where a container's end took the haproxy along."""
    uses_networks = "namespace" in config.datapaths  # else they may be another agent's
    listeners.hold_ports(
        [name for name in netns.names() if uses_networks or not model.network_of(name)], False
    )


def silent() -> list[dict[str, Any]]:
    """Ask the helper which are stopped or hang at this moment. If any is, that takes a second."""
    return [
        {"pid": process.pid, "namespace": process.namespace}
        for each in _all
        for process in each.silent(1)
    ]


class Haproxies:
    """Those in the namespaces that `is_mine` accepts.

    `on_exit(namespace)` reports one that has died or hangs, and is to lead to `start` or `stop`.
    """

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
        self._hung: frozenset[_Process] = frozenset()  # `start` kills them
        self._unseen: frozenset[str] = frozenset()  # where one listens that is out of our sight
        self._can_write = True
        self._deaths = select.epoll()
        threading.Thread(target=self._watch, name="haproxies", daemon=True).start()
        _all.append(self)

    def resync(self) -> set[str]:
        """Find the processes of earlier agents. Return the namespaces with a process or a file."""
        found = [_Process(*each) for each in haproxy_process.find_haproxies()]
        for process in found:
            if self._is_mine(process.namespace):
                with contextlib.suppress(ProcessLookupError):  # it has just ended
                    self._follow(process)
        explained = {process.namespace for process in found if not process.digest}
        self._look_for_unseen(set(filter(self._is_mine, netns.names())) - explained)
        records = (self._config.state.shared / "haproxy").glob("*.conf")
        recorded = filter(self._is_mine, (processes.namespace_of_label(p.stem) for p in records))
        with self._lock:
            return {*self._by_namespace, *recorded}

    def start(self, namespace: str, scope: str) -> bool:
        """Start a haproxy, unless the right one runs, and say which. Call `confirm` next.

        `scope` is what its requests have in the guest table. The two steps are apart so that
        many can start at the same time.
        """
        text = haproxy_config.render(self._config, scope, shared=not model.network_of(namespace))
        shared = self._config.state.shared.stat()  # haproxy has it open, and it may be replaced
        inputs = (netns.identity(namespace), self._account, shared.st_dev, shared.st_ino, text)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        for hung in self._hung.intersection(self._running(namespace)):
            if hung.digest == digest:  # the guests in its queue are to get the next one's answer
                listeners.hold_ports([namespace], True)
            self._kill(hung)
        process = next((each for each in self._running(namespace) if each.digest == digest), None)
        if process:
            self._make_current(process)
        else:
            pid = haproxy_process.start_haproxy(namespace, scope, digest)
            process = self._starting[namespace] = _Process(pid, namespace, digest)
        self._record(process, text)
        return namespace in self._starting

    def confirm(self, namespace: str) -> None:
        """Wait until a haproxy that was just started answers, then retire its predecessors."""
        if not (process := self._starting.pop(namespace, None)):
            return
        try:
            haproxy_process.probe_haproxy(namespace)
            self._follow(process)
        except (HostError, OSError):
            haproxy_process.stop_haproxy(process.pid, False)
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
            haproxy_process.tell_haproxy_of_guests(namespace, process.digest, add, drop)
        self._current[namespace] = (process, wanted)

    def stop(self, namespace: str) -> None:
        self._current.pop(namespace, None)
        for process in self._running(namespace):
            self._kill(process)
        listeners.release_port(namespace)
        self._write(dict.fromkeys(self._files(namespace)))

    def is_running(self, namespace: str) -> bool:
        return bool(self._running(namespace))

    def silent(self, wait_timeout_s: int) -> list[_Process]:
        with self._lock:
            ours = [process for process in self._by_pidfd.values() if process.digest]
        pids = haproxy_process.silent_haproxies(ours, wait_timeout_s) if ours else ()
        return [process for process in ours if process.pid in pids]

    def inspect(self, namespace: str) -> Finding:
        if not (running := self._running(namespace)):
            return Finding("haproxy", False, f"none runs in namespace {namespace}")
        try:
            haproxy_process.probe_haproxy(namespace)
        except HostError as error:
            return Finding("haproxy", False, str(error))
        if namespace in self._unseen:
            return Finding("haproxy", False, UNSEEN.format(namespace))
        return Finding("haproxy", True, f"pid {running[-1].pid} answers on port 80")

    def _files(self, namespace: str) -> list[Path]:
        return [
            self._config.state.shared / processes.haproxy_config_file(namespace),
            haproxy_process.pid_file(self._config, namespace),
            haproxy_process.neutron_config_file(self._config, namespace),
        ]

    def _record(self, process: _Process, text: str) -> None:
        """Neutron's agent, should it return, finds the process by its pid file, and replaces it."""
        contents = [text.encode(), b"%d\n" % process.pid, None]
        self._write(dict(zip(self._files(process.namespace), contents, strict=True)))

    def _write(self, contents: dict[Path, bytes | None]) -> None:
        """No haproxy needs these files, so a failure waits for the next resync."""
        try:
            for path, content in contents.items():
                if content == (path.read_bytes() if path.exists() else None):
                    continue
                if content is None:
                    path.unlink()
                else:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    files.replace(path, content)
        except OSError as error:
            if self._can_write:
                LOG.warning("cannot write %s: %s; haproxy does without", path, error.strerror)
            self._can_write = False
        else:
            self._can_write = True

    def _running(self, namespace: str) -> list[_Process]:
        with self._lock:
            return sorted(self._by_namespace.get(namespace, ()))

    def _make_current(self, keeper: _Process) -> None:
        if self._current.get(keeper.namespace, [None])[0] != keeper:
            self._current[keeper.namespace] = (keeper, None)
        for process in self._running(keeper.namespace):
            if process != keeper:
                haproxy_process.stop_haproxy(process.pid, True)

    def _follow(self, process: _Process) -> None:
        with self._lock:
            if process not in self._by_namespace.get(process.namespace, ()):
                pidfd = os.pidfd_open(process.pid)
                self._by_pidfd[pidfd] = process
                self._by_namespace.setdefault(process.namespace, set()).add(process)
                self._deaths.register(pidfd, select.EPOLLIN)

    def _kill(self, process: _Process) -> None:
        haproxy_process.stop_haproxy(process.pid, False)
        self._drop(process)
        conditions.clear("haproxy_hung", str(process.pid))

    def _drop(self, process: _Process) -> None:
        with self._lock:
            remaining = self._by_namespace.pop(process.namespace, set()) - {process}
            if remaining:
                self._by_namespace[process.namespace] = remaining

    def _look_for_unseen(self, namespaces: Collection[str]) -> None:
        found = frozenset(listeners.with_other_listeners(list(namespaces)) if namespaces else ())
        for namespace in found:
            conditions.set("haproxy_unseen", UNSEEN.format(namespace), namespace)
        for namespace in self._unseen - found:
            conditions.clear("haproxy_unseen", namespace)
        self._unseen = found

    def _look_for_hung(self) -> None:
        known, self._hung = self._hung, frozenset(self.silent(WAIT_TIMEOUT_S))
        for pid, _, _ in known - self._hung:
            conditions.clear("haproxy_hung", str(pid))
        for pid, namespace, _ in self._hung - known:
            detail = f"haproxy {pid} in {namespace} is stopped or hangs; replacing it"
            conditions.set("haproxy_hung", detail, str(pid))
            self._on_exit(namespace)

    def _watch(self) -> None:
        due = time.monotonic() + CHECK_INTERVAL_S
        while True:
            for pidfd, _ in self._deaths.poll(max(0, due - time.monotonic())):
                with self._lock:
                    process = self._by_pidfd.pop(pidfd)
                    self._deaths.unregister(pidfd)
                    os.close(pidfd)
                self._drop(process)
                self._on_exit(process.namespace)
            if time.monotonic() >= due:
                due = time.monotonic() + CHECK_INTERVAL_S
                try:
                    self._look_for_hung()
                    self._look_for_unseen(self._unseen)
                except Exception as error:  # such as a helper that is being replaced
                    LOG.debug("cannot check the haproxies: %s", error)


_all: list[Haproxies] = []
