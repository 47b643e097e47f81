"""Removes what the agent made: its keys in the chassis rows, its host resources and its state.

The datapaths do the removing, so what is provably ours means the same here as in the agent.
"""

from __future__ import annotations

import contextlib
import functools
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.agent import datapaths
from ovn_metadata.config import Config
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import Error
from ovn_metadata.host import registration
from ovn_metadata.ovn.southbound import chassis
from ovn_metadata.ovs.database import Database
from ovn_metadata.system import agent_lock, unix_socket

CONNECT_TIMEOUT_S = 10
PROXY_EXIT_S = 2  # a proxy listens for a moment after its agent has gone


class Item(NamedTuple):
    kind: str  # a table, a datapath, or "file"
    name: str


def claim(config: Config, *, dry_run: bool) -> None:
    """Refuse while an agent runs, and keep one from starting."""
    if not dry_run:
        try:
            agent_lock.check_host()
            if config.state.private.is_dir():
                agent_lock.hold(config.state.lock)
        except agent_lock.Locked as error:
            raise Error(f"{error}; stop it first") from None
    # Neutron's agent takes no lock of ours, and would lose its namespaces.
    deadline = time.monotonic() + PROXY_EXIT_S
    while _is_listening(config.proxy_socket):
        if time.monotonic() > deadline:
            raise Error(f"an agent is running, and listens on {config.proxy_socket}; stop it first")
        time.sleep(0.05)


def _is_listening(path: Path) -> bool:
    try:
        unix_socket.connect(path, 1).close()
    except (FileNotFoundError, ConnectionRefusedError):
        return False
    return True


class Cleanup:
    """Needs the privileged helper. A step that fails is noted, and the others are still taken."""

    def __init__(self, config: Config, *, dry_run: bool) -> None:
        self.removed: list[Item] = []
        self.kept: list[str] = []
        self.problems: list[str] = []
        self._config, self._dry_run = config, dry_run
        self._parts = Parts(config, lambda: None)

    def run(self) -> None:
        drivers = {
            name: datapaths.driver(name, self._parts, lambda _: None)
            for name in [*self._config.datapaths, *datapaths.retired(self._config, thorough=True)]
        }
        for database in self._parts.databases.values():
            database.start()
        for database in self._parts.databases.values():
            database.wait_until_settled(CONNECT_TIMEOUT_S)
        if self._config.uses("southbound"):
            with self._noting_failure("the chassis rows"):
                self._unregister()
        problems_elsewhere = len(self.problems)
        for name, datapath in drivers.items():
            with self._noting_failure(name):
                for attachment in sorted(datapath.resync()):
                    self._remove(
                        Item(name, attachment), functools.partial(datapath.remove, attachment)
                    )
        if len(self.problems) == problems_elsewhere:  # else the next attempt needs the state
            self._remove_state()
            if (link := agent_lock.host_link()).is_symlink():
                unregister = functools.partial(registration.check_in, is_leaving=True)
                self._remove(Item("file", str(link)), unregister)

    @contextlib.contextmanager
    def _noting_failure(self, what: str) -> Iterator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self.problems.append(f"{what}: {error}")

    def _remove(self, item: Item, action: Callable[[], object]) -> None:
        with self._noting_failure(" ".join(item)):
            if not self._dry_run:
                action()
            self.removed.append(item)

    def _unregister(self) -> None:
        name, table_names = self._parts.vswitch.system_id, ["Chassis", "Chassis_Private"]
        southbound = Database(
            self._config.southbound,
            "OVN_Southbound",
            {table: ["name", "external_ids"] for table in table_names},
            conditions={table: [["name", "==", name]] for table in table_names},
        )
        with contextlib.closing(southbound):
            southbound.start()
            southbound.wait_until_settled(CONNECT_TIMEOUT_S)
            for table in table_names:
                with southbound.read() as tables:
                    row = chassis.own_row(tables, table, name)
                    keys = chassis.own_keys_in(row.external_ids) if row else []
                if keys:
                    self._remove(
                        Item(table, f"external_ids:{','.join(keys)}"),
                        functools.partial(
                            chassis.edit_external_ids,
                            southbound,
                            name,
                            {table: dict.fromkeys(keys)},
                        ),
                    )

    def _remove_state(self) -> None:
        state = self._config.state
        paths = [state.private]
        # A guest posts each of these once, so they are data, like the instance files.
        posted = {state.passwords: "passwords", state.boots: "boot reports"}
        if kept := {path: what for path, what in posted.items() if any(path.glob("*"))}:
            self.kept += [
                f"{path}, which holds {what} that guests posted" for path, what in kept.items()
            ]
            inside = {*state.private.iterdir(), *state.shared.iterdir()}
            paths = sorted(inside - {state.shared, *kept})
        if self._config.proxy_socket.is_socket():
            paths.append(self._config.proxy_socket)
        for path in filter(Path.exists, paths):
            action = functools.partial(shutil.rmtree, path) if path.is_dir() else path.unlink
            self._remove(Item("file", str(path)), action)
