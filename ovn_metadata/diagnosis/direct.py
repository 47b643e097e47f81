"""Reads the host as the agent would, for when there is none to ask."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovn_metadata.agent import datapaths, report
from ovn_metadata.config import Config, State
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import Error
from ovn_metadata.model import Attachment
from ovn_metadata.source.base import Source
from ovn_metadata.sync.progress import Progress

LOAD_TIMEOUT_S = 10
QUIET_S = 0.3  # a source admits a port only after a further round trip to its database


class Host:
    """Gives the answers of the agent's control socket. It needs the privileged helper."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._attachments: dict[tuple[str, str], Attachment] = {}
        self._parts = Parts(config, lambda: None)
        self._datapaths = {
            name: datapaths.driver(name, self._parts, lambda _: None) for name in config.datapaths
        }
        self._resynced: set[str] = set()
        for database in self._parts.databases.values():
            database.start()

    def attachments(self) -> list[dict[str, Any]]:
        woken = threading.Event()
        with _scratch_state(self._config) as config:
            onlooker = Parts(config, woken.set, look_only=True)
            sources = {name: datapaths.source(name, onlooker)[0] for name in config.datapaths}
            onlooker.start()
            deadline = time.monotonic() + LOAD_TIMEOUT_S
            while time.monotonic() < deadline:
                woken.clear()
                loaded = [self._poll(name, source) for name, source in sources.items()]
                if not woken.wait(QUIET_S) and all(loaded):
                    break
        return [
            report.attachment(datapath, attachment_id, Progress(attachment), {})
            for (datapath, attachment_id), attachment in sorted(self._attachments.items())
        ]

    def _poll(self, datapath: str, source: Source) -> bool:
        view = source.poll()
        for attachment_id, attachment in view.changed.items():
            if attachment:
                self._attachments[datapath, attachment_id] = attachment
            else:
                self._attachments.pop((datapath, attachment_id), None)
        return view.loaded

    def inspect(self, datapath: str, attachment: str) -> list[dict[str, Any]]:
        owner = self._datapaths[datapath]
        if datapath not in self._resynced:
            for database in self._parts.databases.values():
                database.wait_until_settled(LOAD_TIMEOUT_S)
            owner.resync()
            self._resynced.add(datapath)
        return [
            finding._asdict() for finding in owner.inspect(self._attachments[datapath, attachment])
        ]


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
