"""The agent's status, for the control socket and the metrics."""

from __future__ import annotations

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ovn_metadata
from ovn_metadata.guest_table import Key
from ovn_metadata.model import Finding, Port, Unservable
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


@dataclass(frozen=True)
class PortStatus:
    name: str
    instance: str
    instance_name: str  # empty unless an instance file or a domain gives one
    project: str
    macs: list[str]
    addresses: list[str]
    disputed: list[str]
    attachment: str  # its plug id
    keys: list[Key]
    state: str  # one of PORT_STATES, or "unused"
    error: str


@dataclass(frozen=True)
class AttachmentStatus:
    id: str
    datapath: str
    state: str
    error: str
    ports: list[PortStatus]


@dataclass(frozen=True)
class Connection:
    remote: str
    connected: bool
    problem: str
    server: str = ""  # the one of `remote` that is in use


@dataclass(frozen=True)
class Process:
    pid: int | None
    restarts: int


@dataclass(frozen=True)
class Condition:
    kind: str
    detail: str


@dataclass(frozen=True)
class Files:
    directory: str
    instances: int
    problems: list[str]


@dataclass(frozen=True)
class Status:
    version: str
    pid: int
    datapaths: list[str]
    connections: dict[str, Connection]
    loaded: bool  # every source has had its first look
    northbound_problems: list[str]
    proxy: Process
    helper: Process
    log: dict[str, int]
    conditions: list[Condition]
    repairs: dict[str, int]  # by datapath
    files: Files
    attachments: list[AttachmentStatus]


@dataclass
class Reporter:
    """Answers the control socket's questions from the agent's parts."""

    loop: Loop
    parts: Parts
    proxy: ProxyProcess
    helper: HelperProcess
    log: LogQueue
    northbound: Watcher | None

    def in_use(self) -> list[Reconciler]:
        datapaths = self.parts.config.datapaths
        return [each for each in self.loop.reconcilers if each.name in datapaths]

    def status(self) -> dict[str, Any]:
        return asdict(self.snapshot())

    def snapshot(self) -> Status:
        config, instances = self.parts.config, self.parts.instances
        if problem := _disk_problem(path := config.state.private):  # the next start would fail
            conditions.set("state_directory", f"nothing can be stored in {path}: {problem}")
        else:
            conditions.clear("state_directory")
        connections = {
            name: Connection(str(each.remote), each.live, each.problem, each.server)
            for name, each in self.parts.databases.items()
        }
        northbound = self.northbound.status() if self.northbound else {}
        if northbound:
            problem = "" if northbound["connected"] else "not connected"
            connections["northbound"] = Connection(str(config.northbound), not problem, problem)
        instances.catch_up()  # a file that was just saved
        names = {instance.id: instance.name for instance in instances.instances()}
        files = Files(str(instances.path), len(names), instances.problems())
        with self.loop.paused():
            return Status(
                version=ovn_metadata.__version__,
                pid=os.getpid(),
                datapaths=list(config.datapaths),
                connections=connections,
                loaded=all(reconciler.view.loaded for reconciler in self.in_use()),
                northbound_problems=northbound.get("problems", []),
                proxy=Process(self.proxy.pid, self.proxy.restarts),
                helper=Process(self.helper.pid, self.helper.restarts),
                log={"dropped": self.log.dropped},
                conditions=[Condition(**each) for each in conditions.status()],
                repairs={reconciler.name: reconciler.repairs for reconciler in self.in_use()},
                files=files,
                attachments=[
                    _attachment(reconciler, attachment_id, names)
                    for reconciler in self.loop.reconcilers
                    for attachment_id in sorted(reconciler.attachments)
                ],
            )

    def inspect(self, datapath: str, attachment: str) -> list[Finding]:
        """Have the datapath look at an attachment's hops on the host."""
        with self.loop.paused():
            found = [
                (reconciler.datapath, progress.wanted)
                for reconciler in self.loop.reconcilers
                if reconciler.name == datapath
                and (progress := reconciler.attachments.get(attachment))
                and progress.wanted
            ]
        return [finding for owner, wanted in found for finding in owner.inspect(wanted)]


def _state(progress: Progress) -> tuple[str, str]:
    if isinstance(progress.attachment, Unservable):
        return "failing", progress.attachment.problem
    if progress.error:
        return "failing", progress.error
    if not progress.attachment:
        return "leaving", ""
    return "served" if progress.ready else "starting", ""


def _attachment(reconciler: Reconciler, id: str, names: dict[str, str]) -> AttachmentStatus:
    progress = reconciler.attachments[id]
    state, error = _state(progress)
    keys: dict[str, list[Key]] = {}
    for key, entry in reconciler.entries(id).items():
        if not entry.refusal:
            keys.setdefault(entry.port.name, []).append(key)
    ports = [
        _port(port, names.get(port.instance, ""), keys.get(port.name, []), state, error)
        for port in (progress.attachment.ports if progress.attachment else ())
    ]
    return AttachmentStatus(id, reconciler.name, state, error, ports)


def _port(port: Port, instance_name: str, keys: list[Key], state: str, error: str) -> PortStatus:
    if port.refusal:
        state, error = "unused" if port.is_unused else "refused", port.refusal
    elif port.disputed:
        state, error = "refused", f"another port claims {', '.join(port.disputed)} too"
    elif state == "served" and not keys:
        state = "starting"
    return PortStatus(
        name=port.name,
        instance=port.instance,
        instance_name=instance_name,
        project=port.project,
        macs=list(port.macs),
        addresses=[ip for ip, _ in port.addresses if not ip.startswith("fe80:")],
        disputed=list(port.disputed),
        attachment=port.plug_id,
        keys=keys,
        state=state,
        error=error,
    )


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
