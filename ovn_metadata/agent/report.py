"""The agent's state as JSON, for the control socket and the metrics."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ovn_metadata
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.model import Port, Unservable
from ovn_metadata.sync.progress import Progress
from ovn_metadata.sync.reconciler import Reconciler
from ovn_metadata.system import conditions

if TYPE_CHECKING:
    from ovn_metadata.agent.helper_process import HelperProcess
    from ovn_metadata.agent.log_queue import LogQueue
    from ovn_metadata.agent.proxy_process import ProxyProcess
    from ovn_metadata.datapath.parts import Parts
    from ovn_metadata.ovn.northbound.watch import Watcher
    from ovn_metadata.sync.loop import Loop

FULL_BELOW_BYTES = 64 * 1024
ATTACHMENT_STATES = ("served", "starting", "failing", "leaving")
PORT_STATES = ("served", "starting", "failing", "refused")


@dataclass
class Reporter:
    loop: Loop
    parts: Parts
    proxy: ProxyProcess
    helper: HelperProcess
    log: LogQueue
    northbound: Watcher | None

    def in_use(self) -> list[Reconciler]:
        return [
            reconciler
            for reconciler in self.loop.reconcilers
            if reconciler.name in self.parts.config.datapaths
        ]

    def status(self) -> dict[str, Any]:
        _check_state_directory(self.parts.config.state.private)
        connections = {
            name: {
                "remote": str(database.remote),
                "connected": database.live,
                "problem": database.problem,
            }
            for name, database in self.parts.databases.items()
        }
        northbound = self.northbound.status() if self.northbound else None
        if northbound:
            connections["northbound"] = {
                "remote": str(self.parts.config.northbound),
                "connected": northbound["connected"],
                "problem": "" if northbound["connected"] else "not connected",
            }
        with self.loop.paused():
            attachments = [
                attachment
                for reconciler in self.loop.reconcilers
                for attachment in _attachments(reconciler)
            ]
            in_use = self.in_use()
            return {
                "version": ovn_metadata.__version__,
                "pid": os.getpid(),
                "datapaths": self.parts.config.datapaths,
                "connections": connections,
                "loaded": all(reconciler.view.loaded for reconciler in in_use),
                "northbound": northbound,
                "proxy": {"pid": self.proxy.pid, "restarts": self.proxy.restarts},
                "helper": {"pid": self.helper.pid, "restarts": self.helper.restarts},
                "log": {"dropped": self.log.dropped},
                "conditions": conditions.status(),
                "repairs": {reconciler.name: reconciler.repairs for reconciler in in_use},
                "sites": attachments,
            }

    def inspect(self, datapath: str, attachment: str) -> list[dict[str, Any]]:
        with self.loop.paused():
            found = [
                (reconciler.datapath, progress.wanted)
                for reconciler in self.loop.reconcilers
                if reconciler.name == datapath
                and (progress := reconciler.attachments.get(attachment))
                and progress.wanted
            ]
        return [finding._asdict() for owner, wanted in found for finding in owner.inspect(wanted)]


def _attachments(reconciler: Reconciler) -> list[dict[str, Any]]:
    return [
        attachment(reconciler.name, attachment_id, progress, reconciler.entries(attachment_id))
        for attachment_id, progress in sorted(reconciler.attachments.items())
    ]


def _state(progress: Progress) -> tuple[str, str]:
    if isinstance(progress.attachment, Unservable):
        return "failing", progress.attachment.problem
    if progress.error:
        return "failing", progress.error
    if not progress.attachment:
        return "leaving", ""
    return "served" if progress.ready else "starting", ""


def attachment(
    datapath: str, attachment_id: str, progress: Progress, entries: Mapping[Key, Entry]
) -> dict[str, Any]:
    state, error = _state(progress)
    keys: dict[str, list[Key]] = {}
    for key, entry in entries.items():
        if not entry.refusal:
            keys.setdefault(entry.port.name, []).append(key)
    ports = progress.attachment.ports if progress.attachment else ()
    return {
        "id": attachment_id,
        "datapath": datapath,
        "state": state,
        "error": error,
        "unservable": isinstance(progress.attachment, Unservable),
        "ports": [_port(port, keys.get(port.name, []), state, error) for port in ports],
    }


def _port(port: Port, keys: list[Key], state: str, error: str) -> dict[str, Any]:
    fixed = [ip for ip, _ in port.addresses if not ip.startswith("fe80:")]
    if port.refusal:
        state, error = "unused" if port.is_unused else "refused", port.refusal
    elif port.disputed:
        state, error = "refused", f"another port claims {', '.join(port.disputed)} too"
    elif state == "served" and not keys:
        state = "starting"
    return {
        "name": port.name,
        "instance": port.instance,
        "project": port.project,
        "macs": port.macs,
        "addresses": fixed,
        "disputed": port.disputed,
        "attachment": port.plug_id,
        "keys": keys,
        "state": state,
        "error": error,
    }


def _check_state_directory(path: Path) -> None:
    """Serving does without it; the next start does not."""
    if problem := _disk_problem(path):
        conditions.set("state_directory", f"nothing can be stored in {path}: {problem}")
    else:
        conditions.clear("state_directory")


def _disk_problem(path: Path) -> str:
    try:
        disk = os.statvfs(path)
    except OSError as error:
        return str(error.strerror)
    if disk.f_flag & os.ST_RDONLY:
        return "its file system is read-only"
    has_no_blocks = disk.f_blocks and disk.f_bavail * disk.f_frsize < FULL_BELOW_BYTES
    return (
        "its file system is full" if has_no_blocks or (disk.f_files and not disk.f_favail) else ""
    )
