"""Asks the running agent and its proxy, or says why they do not answer."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import socket
import struct
import typing
from pathlib import Path
from typing import Any

import ovn_metadata
from ovn_metadata.agent import report
from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.errors import Error
from ovn_metadata.system import agent_lock, control, unix_socket

_RESTART = "if that lasts, restart it"

Json = dict[str, Any]

_field_types = functools.cache(typing.get_type_hints)


def _decode(kind: Any, value: Any) -> Any:
    """Return JSON as the type `kind`. Keys that a dataclass lacks are skipped."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is list:
        return [_decode(inner[0], each) for each in value]
    if origin is dict:
        return {key: _decode(inner[1], each) for key, each in value.items()}
    if hasattr(kind, "__dataclass_fields__"):
        return kind(**{key: _decode(each, value[key]) for key, each in _field_types(kind).items()})
    return value


def ask(config: Config) -> report.Status | Verdict:
    """Return the agent's status, or why there is none."""
    path = config.state.agent_control
    try:
        answer = control.status(path)
    except control.NotRunning:
        return fault("agent", *_why_absent(config))
    except Error as error:
        if not os.access(path, os.W_OK):
            raise
        return fault("agent", f"the agent does not answer: {_why_stuck(path) or error}", _RESTART)
    if answer["version"] != ovn_metadata.__version__:
        detail = f"the agent is version {answer['version']}, and this is {ovn_metadata.__version__}"
        return fault("agent", detail, "restart it, to finish the upgrade")
    return typing.cast(report.Status, _decode(report.Status, answer))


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


def _why_absent(config: Config) -> tuple[str, str]:
    """Return why nothing listens on the control socket, and the next step."""
    detail = f"the agent is not running on {config.state_path}"
    try:
        other = agent_lock.control_socket()
    except Error:
        return detail, "start it, and if it does not stay up run 'ovn-metadata check-config'"
    if other == config.state.agent_control:
        return f"the agent runs, but {other} is gone or not there yet", _RESTART
    step = "a host has one agent: give its --config-file, or restart it with this one"
    return f"{detail}, but on {other.parent.parent}", step


def ask_proxy(config: Config, agent: report.Status) -> Json | None:
    # The agent holds the socket open, so without a proxy a request would only wait.
    if agent.proxy.pid:
        with contextlib.suppress(Error):
            return control.status(config.state.proxy_control)
    return None


def conditions(agent: report.Status, proxy: Json | None) -> list[report.Condition]:
    """Return what the two say is wrong with them. Both may say the same."""
    further = _decode(list[report.Condition], proxy["conditions"] if proxy else [])
    return list(dict.fromkeys(agent.conditions + further))
