"""Asks the running agent and its proxy, and returns their answers as typed values."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import re
import socket
import struct
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import ovn_metadata
from ovn_metadata.agent import report
from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Verdict
from ovn_metadata.errors import Error
from ovn_metadata.model import Finding
from ovn_metadata.system import agent_lock, control, unix_socket

T = TypeVar("T")


class Absent(Error):
    """No agent answers on this config's control socket."""

    def __init__(self, detail: str, next_step: str) -> None:
        super().__init__(f"{detail}; {next_step}")
        self.verdict = Verdict("agent", "fault", detail, next_step)


@dataclass(frozen=True)
class Request:
    time: float
    path: str
    status: int


@dataclass(frozen=True)
class Failure:
    time: float
    error: str


@dataclass(frozen=True)
class WaitingBoot:
    instance: str
    port: str
    since: float
    path: str
    cause: str


@dataclass(frozen=True)
class Boots:
    waiting: list[WaitingBoot] = field(default_factory=list)


@dataclass(frozen=True)
class ProxyStatus:
    pid: int
    backend: dict[str, Any]  # differs by backend, and is printed as it is
    requests: dict[str, int]
    last_requests: dict[str, Request]  # by port
    last_errors: dict[str, Failure]
    conditions: list[report.Condition]
    boots: Boots = Boots()

    @property
    def failing_since(self) -> float | None:
        return self.backend.get("failing_since")


_field_types = functools.cache(typing.get_type_hints)


def _decode(kind: type[T], value: Any) -> T:
    """Return JSON as the dataclass `kind`. Keys that it lacks are skipped."""

    def convert(kind: Any, value: Any) -> Any:
        origin, inner = typing.get_origin(kind), typing.get_args(kind)
        if dataclasses.is_dataclass(kind):
            fields = _field_types(kind).items()  # type: ignore[arg-type]
            given = {name: convert(each, value[name]) for name, each in fields if name in value}
            return kind(**given)  # type: ignore[operator]
        if origin is types.UnionType and value is not None:
            return convert(inner[0], value)
        if origin is list:
            return [convert(inner[0], each) for each in value]
        if origin is dict:
            return {key: convert(inner[1], each) for key, each in value.items()}
        return value

    return typing.cast(T, convert(kind, value))


def ask(config: Config) -> report.Status:
    """Return the agent's status, or raise Absent."""
    path = config.state.agent_control
    try:
        answer = control.status(path)
    except control.NotRunning:
        raise _why_absent(config) from None
    except Error as error:
        if not os.access(path, os.W_OK):
            raise
        cause = _why_stuck(path) or error
        raise Absent(f"the agent does not answer: {cause}", "if that lasts, restart it") from None
    if answer["version"] != ovn_metadata.__version__:
        detail = f"the agent is version {answer['version']}, and this is {ovn_metadata.__version__}"
        raise Absent(detail, "restart it, to finish the upgrade")
    return _decode(report.Status, answer)


def _why_stuck(listener: Path) -> str:
    """Return what the kernel knows against the process behind a socket, if anything."""
    with contextlib.suppress(OSError), unix_socket.connect(listener, 1) as agent:
        (pid,) = struct.unpack("i", agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
        process = Path("/proc", str(pid))
        if re.search(r"^State:\s+[Tt]", (process / "status").read_text(), re.MULTILINE):
            return f"it is stopped; run 'kill -CONT {pid}'"
        limit = re.search(r"Max open files +(\d+)", (process / "limits").read_text())
        if limit and len(os.listdir(process / "fd")) >= int(limit[1]):
            return f"it has run out of file descriptors, of which it may have {limit[1]}"
    return ""


def _why_absent(config: Config) -> Absent:
    try:
        other = agent_lock.control_socket()
    except Error:
        return Absent(
            f"the agent is not running on {config.state_path}",
            "start it, and if it does not stay up run 'ovn-metadata check-config'",
        )
    if other == config.state.agent_control:
        detail = f"the agent runs, but {other} is gone or not there yet"
        return Absent(detail, "if that lasts, restart it")
    return Absent(
        f"the agent is not running on {config.state_path}, but on {other.parent.parent}",
        "a host has one agent: give its --config-file, or restart it with this one",
    )


def inspect(config: Config, attachment: report.AttachmentStatus) -> list[Finding]:
    """Have the agent look at an attachment's hops on the host."""
    which = {"datapath": attachment.datapath, "attachment": attachment.id}
    return [Finding(**each) for each in control.ask(config.state.agent_control, "inspect", **which)]


def ask_proxy(config: Config, agent: report.Status) -> ProxyStatus | None:
    # The agent holds the socket open, so without a proxy a request would only wait.
    if agent.proxy.pid:
        with contextlib.suppress(Error):
            return _decode(ProxyStatus, control.status(config.state.proxy_control))
    return None


def conditions(agent: report.Status, proxy: ProxyStatus | None) -> list[report.Condition]:
    """Return what the two say is wrong with them. Both may say the same."""
    return list(dict.fromkeys(agent.conditions + (proxy.conditions if proxy else [])))
