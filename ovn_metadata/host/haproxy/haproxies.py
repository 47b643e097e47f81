"""Keeps one haproxy running in each of a datapath's namespaces. They outlive the agent."""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ovn_metadata import model
from ovn_metadata.config import Config
from ovn_metadata.errors import HostError
from ovn_metadata.host import accounts, processes
from ovn_metadata.host.haproxy import haproxy_config, haproxy_process
from ovn_metadata.host.kernel import netns
from ovn_metadata.model import Finding
from ovn_metadata.system import conditions, files
from ovn_metadata.system.log_once import LogOnce
from ovn_metadata.system.supervisor import Supervisor

LOG = logging.getLogger(__name__)

PING_INTERVAL_S = 8
PING_TIMEOUT_S = 4  # for one that is not idle
UNSEEN = (
    "a haproxy that this agent cannot see listens beside its own in {0}; stop the container "
    "whose name ends in {0}, or give the agent the host's process namespace"
)


class _Process(NamedTuple):
    pid: int
    namespace: str
    digest: str  # of what it was started with; empty if another agent started it


def hold_ports(config: Config) -> None:
    """At the agent's start: have guests wait where a container's end took the haproxy along."""
    uses_networks = "namespace" in config.datapaths  # else they may be another agent's
    if ours := [name for name in netns.names() if uses_networks or not model.network_of(name)]:
        haproxy_process.find_haproxies(hold_ports_in=ours)


def silent() -> list[dict[str, Any]]:
    """Ask the helper which are stopped or hang at this moment. If any is, that takes a second."""
    found = (process for each in _all for process in each.silent(1))
    return [{"pid": process.pid, "namespace": process.namespace} for process in found]


class Haproxies:
    """The haproxies in the namespaces that `is_mine` accepts.

    `on_exit(namespace)` reports one that has ended or was killed for hanging, and is to lead to
    `start` or `stop`. Calls for different namespaces may run at the same time.
    """

    def __init__(
        self, config: Config, is_mine: Callable[[str], object], on_exit: Callable[[str], None]
    ) -> None:
        self._config, self._is_mine, self._on_exit = config, is_mine, on_exit
        self._account = accounts.guest_facing(config, os.geteuid())
        # Each of these four is by namespace.
        self._found: dict[str, list[_Process]] = {}  # all that may run there
        self._starting: dict[str, _Process] = {}
        self._current: dict[str, _Process] = {}  # the supervised one
        self._guests: dict[str, frozenset[str]] = {}  # what that one is known to have been told
        self._unseen: set[str] = set()  # where one listens that is out of our sight
        self._once = LogOnce(LOG)
        self._supervisor = Supervisor("haproxy", self._ping, self._lose, PING_INTERVAL_S, (1, 1))
        _all.append(self)

    def resync(self) -> set[str]:
        """Find the processes of earlier agents. Return the namespaces with a process or a file."""
        found: dict[str, list[_Process]] = {}
        for process in self._find():
            found.setdefault(process.namespace, []).append(process)
        self._found = found
        records = (self._config.state.shared / "haproxy").glob("*.conf")
        recorded = filter(self._is_mine, (processes.namespace_of_label(p.stem) for p in records))
        return {*list(found), *recorded}

    def _find(self) -> list[_Process]:
        """Return those that run, and report those that listen but cannot be seen."""
        found, contested = haproxy_process.find_haproxies()
        running = [each for each in map(_Process._make, found) if self._is_mine(each.namespace)]
        unseen = set(filter(self._is_mine, contested))
        unseen -= {process.namespace for process in running if not process.digest}
        for namespace in unseen:
            conditions.set("haproxy_unseen", UNSEEN.format(namespace), namespace)
        for namespace in self._unseen - unseen:
            conditions.clear("haproxy_unseen", namespace)
        self._unseen = unseen
        return running

    def start(self, namespace: str, scope: str) -> bool:
        """Start a haproxy unless the right one runs, and return whether we did. `confirm` is next.

        `scope` is what its requests have in the guest table. The two steps are apart so that
        many can start at the same time.
        """
        text = haproxy_config.render(self._config, scope, shared=not model.network_of(namespace))
        shared = self._config.state.shared.stat()  # haproxy has it open, and it may be replaced
        inputs = (netns.identity(namespace), self._account, shared.st_dev, shared.st_ino, text)
        digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
        known = [self._current.get(namespace), *self._found.get(namespace, ())]
        process = next((each for each in known if each and each.digest == digest), None)
        if not (process and self._adopt(process)):
            pid = haproxy_process.start_haproxy(namespace, scope, digest)
            process = self._starting[namespace] = _Process(pid, namespace, digest)
            self._found.setdefault(namespace, []).append(process)
        # Neutron's agent, should it return, finds the process by its pid file, and replaces it.
        self._write(
            dict(zip(self._files(namespace), [text, f"{process.pid}\n", None], strict=True))
        )
        return namespace in self._starting

    def confirm(self, namespace: str) -> None:
        """Wait until a haproxy that was just started answers, then retire its predecessors."""
        if not (process := self._starting.pop(namespace, None)):
            return
        try:
            haproxy_process.ask_haproxy(namespace)
            if not self._adopt(process):
                raise HostError(f"haproxy {process.pid} ended as soon as it had started")
        except (HostError, OSError):
            self._forget(process)
            haproxy_process.stop_haproxies({namespace: [process.pid]}, "kill")
            raise

    def _adopt(self, keeper: _Process) -> bool:
        """Supervise this one, and let the others finish their requests. False if it has ended."""
        namespace = keeper.namespace
        try:
            self._supervisor.follow(keeper.pid, f"haproxy {keeper.pid} in {namespace}")
        except ProcessLookupError:
            self._forget(keeper)
            return False
        if (before := self._current.get(namespace)) != keeper:
            self._current[namespace] = keeper
            self._guests.pop(namespace, None)
            if before:
                self._supervisor.forget(before.pid)
        if others := [each.pid for each in self._found.get(namespace, ()) if each != keeper]:
            haproxy_process.stop_haproxies({namespace: others}, "drain")
        return True

    def _forget(self, process: _Process) -> None:
        self._supervisor.forget(process.pid)
        with contextlib.suppress(ValueError):
            self._found.get(process.namespace, []).remove(process)
        if self._current.get(process.namespace) == process:
            self._current.pop(process.namespace, None)

    def set_guests(self, namespace: str, ips: Collection[str]) -> None:
        """Tell a network's confirmed haproxy which source addresses are its guests'."""
        if not (process := self._current.get(namespace)):
            raise HostError(f"the haproxy in {namespace} has ended")
        told, wanted = self._guests.pop(namespace, None), frozenset(ips)
        if told != wanted:
            add, drop = wanted - (told or set()), None if told is None else list(told - wanted)
            haproxy_process.ask_haproxy(namespace, (process.digest, list(add), drop))
        self._guests[namespace] = wanted

    def stop(self, *namespaces: str) -> None:
        """Kill every haproxy in these namespaces, and remove their files."""
        pids = {name: [each.pid for each in self._found.get(name, ())] for name in namespaces}
        for process in filter(None, [self._current.pop(name, None) for name in namespaces]):
            self._supervisor.forget(process.pid)
        haproxy_process.stop_haproxies(pids, "kill")
        for namespace in namespaces:
            self._found.pop(namespace, None)
            self._guests.pop(namespace, None)
            self._write(dict.fromkeys(self._files(namespace)))

    def is_running(self, namespace: str) -> bool:
        return namespace in self._current

    def silent(self, timeout_s: int) -> list[_Process]:
        """Return the supervised ones that do not answer in that time."""
        ours = list(self._current.values())
        pids = haproxy_process.silent_haproxies(ours, timeout_s) if ours else ()
        return [process for process in ours if process.pid in pids]

    def inspect(self, namespace: str) -> Finding:
        if not (process := self._current.get(namespace)):
            return Finding("haproxy", False, f"none runs in namespace {namespace}")
        try:
            haproxy_process.ask_haproxy(namespace)
        except HostError as error:
            return Finding("haproxy", False, str(error))
        if namespace in self._unseen:
            return Finding("haproxy", False, UNSEEN.format(namespace))
        return Finding("haproxy", True, f"pid {process.pid} answers on port 80")

    def _ping(self, _: list[int]) -> list[int]:
        if self._unseen:
            self._find()
        return [process.pid for process in self.silent(PING_TIMEOUT_S)]

    def _lose(self, pid: int, is_hung: bool) -> None:
        for process in [each for each in list(self._current.values()) if each.pid == pid]:
            if is_hung:
                haproxy_process.stop_haproxies({process.namespace: [pid]}, "replace")
            self._forget(process)
            self._on_exit(process.namespace)

    def _files(self, namespace: str) -> list[Path]:
        return [
            self._config.state.shared / processes.haproxy_config_file(namespace),
            haproxy_process.pid_file(self._config, namespace),
            haproxy_process.neutron_config_file(self._config, namespace),
        ]

    def _write(self, contents: Mapping[Path, str | None]) -> None:
        """Write or remove files. No haproxy needs them, so a failure waits for the next resync."""
        try:
            for path, text in contents.items():
                if text is None:
                    if path.exists():
                        path.unlink()
                elif not path.exists() or path.read_bytes() != text.encode():
                    path.parent.mkdir(parents=True, exist_ok=True)
                    files.replace(path, text.encode())
        except OSError as error:
            problem = f"cannot write in {path.parent}: {error.strerror}; haproxy does without"
            self._once.warn("write", problem)
        else:
            self._once.forget("write")


_all: list[Haproxies] = []
