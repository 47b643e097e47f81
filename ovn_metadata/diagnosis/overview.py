"""The state of the running agent, in the shape that `status --format json` promises."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.diagnosis import backend, verdicts
from ovn_metadata.diagnosis.verdicts import NOBODY
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.system import agent_lock, control, unix_socket

MOST_NAMED = 5  # causes or instances in a line; the tables and the JSON have them all
START_IT = "start it, and if it does not stay up run 'ovn-metadata check-config'"

Json = dict[str, Any]


class Unresponsive(Error):
    """The agent runs, but is stuck."""


def ask_agent(config: Config) -> Json | None:
    """Return the agent's own account, or None if it is not running."""
    try:
        return control.status(config.state.agent_control)
    except control.NotRunning:
        return None
    except Error as error:
        if os.access(config.state.agent_control, os.W_OK):
            cause = _why_stuck(config.state.agent_control) or error
            raise Unresponsive(f"the agent does not answer: {cause}") from None
        raise


def _why_stuck(listener: Path) -> str:
    """Return what the kernel holds against the process behind a socket, if anything."""
    with contextlib.suppress(OSError), unix_socket.connect(listener, 1) as agent:
        (pid,) = struct.unpack("i", agent.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))
        process = Path("/proc", str(pid))
        if re.search(r"^State:\s+[Tt]", (process / "status").read_text(), re.MULTILINE):
            return f"it is stopped; run 'kill -CONT {pid}'"
        limit = re.search(r"Max open files +(\d+)", (process / "limits").read_text())
        if limit and len(os.listdir(process / "fd")) >= int(limit[1]):
            return f"it has run out of file descriptors, of which it may have {limit[1]}"
    return ""


def absence(config: Config) -> tuple[str, str]:
    """Return why nothing listens on the control socket, and the next step."""
    try:
        other = agent_lock.control_socket()
    except Error:
        return f"the agent is not running on {config.state_path}", START_IT
    if other == config.state.agent_control:
        return f"the agent runs, but {other} is gone or not there yet", "if that lasts, restart it"
    return (
        f"the agent is not running on {config.state_path}, but on {other.parent.parent}",
        "a host has one agent: give its --config-file, or restart it with this one",
    )


def caller_of(port: Mapping[str, Any]) -> Caller:
    return Caller(port["instance"], port["project"], [*port["addresses"], NOBODY.address][0])


def gather(config: Config) -> Json:
    found: Json = {"agent": None, "connections": {}, "backend": None}
    found |= {"conditions": [], "networks": [], "guests": []}
    try:
        problems = list(_fill(found, config))
    except Error as error:
        problems = [str(error)]
    return {"ok": not problems, "problems": problems, **found}


def _fill(found: Json, config: Config) -> Iterator[str]:
    """Fill in what can be learnt, and yield each reason why something is not served."""
    if not (agent := ask_agent(config)):
        yield "; ".join(absence(config))
        return
    found["agent"] = {
        key: agent[key] for key in ("version", "pid", "datapaths", "proxy", "repairs")
    }
    found["connections"] = agent["connections"]
    if not agent["loaded"]:
        yield "the agent has not had its first look at the ports yet"
    for name, connection in agent["connections"].items():
        if not connection["connected"]:
            yield f"{name} at {connection['remote']}: {connection['problem']}"
    yield from agent["northbound"]["problems"] if agent["northbound"] else ()
    yield from _silent_processes(config, agent)
    proxy = ask_proxy(config, agent)
    found["conditions"] = conditions(agent, proxy)
    yield from (condition["detail"] for condition in found["conditions"])
    attachments = agent["sites"]
    found["networks"] = [_network(attachment) for attachment in attachments]
    found["guests"] = [
        _guest(attachment, port, proxy)
        for attachment in attachments
        for port in attachment["ports"]
    ]
    if proxy:
        found["backend"] = {**proxy["backend"], "requests": proxy["requests"]}
        yield from _try_backend(config, found["backend"], found["guests"])
        # Only now, for a good answer to that probe ends an outage.
        found["backend"] |= (trouble := outage(ask_proxy(config, agent) or proxy))
        yield from describe_outage(**trouble)
    else:
        yield "the proxy does not answer; the agent's log says why"
    for attachment in attachments:
        if attachment["error"] and {port["state"] for port in attachment["ports"]} != {"unused"}:
            yield f"{attachment['datapath']} {attachment['id']}: {attachment['error']}"
    unserved: dict[str, list[str]] = {}  # by cause, the ports
    for guest in found["guests"]:
        if guest["state"] not in ("served", "unused"):
            unserved.setdefault(guest["error"] or "still starting", []).append(guest["port"])
    for cause, ports in list(unserved.items())[:MOST_NAMED]:
        yield (
            f"{len(ports)} of {len(found['guests'])} guests not served: {cause}; "
            f"see 'ovn-metadata explain {ports[0]}'"
        )


def _silent_processes(config: Config, agent: Json) -> Iterator[str]:
    """The agent would take a few seconds to notice these by itself."""
    if "helper" not in agent:
        return  # an earlier release
    try:
        silent = control.ask(config.state.agent_control, "silent", control.STATUS_TIMEOUT_S)
    except Error as error:
        yield f"the helper does not answer, and will be replaced: {error}"
        return
    for each in silent:
        yield f"haproxy {each['pid']} in {each['namespace']} does not answer, and will be replaced"


def conditions(*accounts: Json | None) -> list[Json]:
    """Return what processes say is wrong with them. One of an earlier release says nothing."""
    found = (each for account in accounts if account for each in account.get("conditions", []))
    return list({each["detail"]: each for each in found}.values())  # both may say the same


def outage(proxy: Json) -> Json:
    return {
        "failing_since": proxy["backend"].get("failing_since"),
        "waiting": proxy.get("boots", {}).get("waiting", []),
    }


def describe_outage(failing_since: float | None, waiting: list[Json]) -> Iterator[str]:
    if failing_since:
        yield f"the backend has been failing since {_moment(failing_since)}"
    if waiting:
        first = min(waiting, key=lambda boot: boot["since"])
        names = list(dict.fromkeys(boot["instance"] for boot in waiting))
        more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
        yield (
            f"kept waiting at boot since {_moment(first['since'])}, for {first['path']} "
            f"({first['cause']}): instance {', '.join(names[:MOST_NAMED])}{more}"
        )


def _moment(unix_time: float) -> str:
    local = time.strftime("%F %T %Z", time.localtime(unix_time))
    return f"{local}, {max(0, time.time() - unix_time):.0f} s ago"


def ask_proxy(config: Config, agent: Json) -> Json | None:
    try:
        # The agent holds the socket open, so without a proxy a request would only wait.
        return control.status(config.state.proxy_control) if agent["proxy"]["pid"] else None
    except Error:
        return None


def _network(attachment: Json) -> Json:
    return {key: attachment[key] for key in ("id", "datapath", "state", "error")} | {
        "guests": len(attachment["ports"])
    }


def _guest(attachment: Json, port: Json, proxy: Json | None) -> Json:
    return {
        "port": port["name"],
        "network": attachment["id"],
        "datapath": attachment["datapath"],
        **{
            key: port[key] for key in ("instance", "project", "macs", "addresses", "state", "error")
        },
        "last_request": proxy and proxy["last_requests"].get(port["name"]),
        "last_error": proxy and proxy["last_errors"].get(port["name"]),
    }


def _try_backend(config: Config, described: Json, guests: list[Json]) -> Iterator[str]:
    """Ask Nova once, since a question costs it a database query; ask the store for each guest."""

    def fault_for(caller: Caller) -> verdicts.Verdict | None:
        return verdicts.first_fault(
            backend.judge(config, caller, backend.through_proxy(config, caller))
        )

    if config.has_remote_backend:
        broken = fault_for(NOBODY)
        described["problems"] = [f"{broken.name}: {broken.detail}"] if broken else []
        yield from described["problems"]
        return
    for guest in guests:
        if guest["state"] == "served" and (broken := fault_for(caller_of(guest))):
            guest["state"], guest["error"] = "failing", broken.detail
