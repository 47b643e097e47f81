"""Reads the host as the agent would, for when there is none to ask."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ovn_metadata.agent import lanes, report
from ovn_metadata.config import Config, State
from ovn_metadata.errors import Error
from ovn_metadata.model import Site
from ovn_metadata.ovn.chassis import Registration
from ovn_metadata.sources.base import Source
from ovn_metadata.sync.lane import Progress

LOAD_TIMEOUT_S = 10
QUIET_S = 0.3  # a source admits a port only after a further round trip to its database


class _Onlooker(lanes.Parts):
    def at_start(self, start: Callable[[], None]) -> None:
        if not isinstance(getattr(start, "__self__", None), Registration):  # which writes
            super().at_start(start)


class Host:
    """Gives the answers of the agent's control socket. It needs the privileged helper."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._sites: dict[tuple[str, str], Site] = {}
        self._parts = lanes.Parts(config, lambda: None)
        self._datapaths = {
            name: lanes.DATAPATHS[name](self._parts, lambda _: None) for name in config.datapaths
        }
        self._surveyed: set[str] = set()
        for database in self._parts.databases.values():
            database.start()

    def sites(self) -> list[dict[str, Any]]:
        woken = threading.Event()
        with _scratch_state(self._config) as config:
            parts = _Onlooker(config, woken.set)
            sources = {name: lanes.SOURCES[name](parts)[0] for name in config.datapaths}
            parts.start()
            deadline = time.monotonic() + LOAD_TIMEOUT_S
            while time.monotonic() < deadline:
                woken.clear()
                loaded = [self._poll(name, source) for name, source in sources.items()]
                if not woken.wait(QUIET_S) and all(loaded):
                    break
        return [
            report.site(datapath, site_id, Progress(site), {})
            for (datapath, site_id), site in sorted(self._sites.items())
        ]

    def _poll(self, datapath: str, source: Source) -> bool:
        view = source.poll()
        for site_id, site in view.changed.items():
            if site:
                self._sites[datapath, site_id] = site
            else:
                self._sites.pop((datapath, site_id), None)
        return view.loaded

    def inspect(self, datapath: str, site: str) -> list[dict[str, Any]]:
        owner = self._datapaths[datapath]
        if datapath not in self._surveyed:
            for database in self._parts.databases.values():
                database.wait_until_settled(LOAD_TIMEOUT_S)
            owner.survey()
            self._surveyed.add(datapath)
        return [finding._asdict() for finding in owner.inspect(self._sites[datapath, site])]


@contextlib.contextmanager
def _scratch_state(config: Config) -> Iterator[Config]:
    """A source keeps what it has seen in the state directory, so it is given a copy."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = dataclasses.replace(config, state_path=Path(scratch))
        _copy_files(config.state, copy.state)
        yield copy


def _copy_files(state: State, copy: State) -> None:
    copy.create()
    try:
        for path in filter(Path.is_file, state.private.glob("*")):
            shutil.copy(path, copy.private)
    except OSError as error:
        raise Error(f"cannot read {state.private}: {error.strerror}") from None
