"""The state of the running agent, in the shape that `status --format json` promises."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.diagnosis import backend, verdicts
from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.system import control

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
            raise Unresponsive(f"the agent does not answer: {error}") from None
        raise


def caller_of(port: Mapping[str, Any]) -> Caller:
    return Caller(
        port["instance"], port["project"], [*port["addresses"], backend.NOBODY.address][0]
    )


def gather(config: Config) -> Json:
    found: Json = {"agent": None, "connections": {}, "backend": None, "networks": [], "guests": []}
    try:
        problems = list(_fill(found, config))
    except Error as error:
        problems = [str(error)]
    return {"ok": not problems, "problems": problems, **found}


def _fill(found: Json, config: Config) -> Iterator[str]:
    """Fill in what can be learnt, and yield each reason why something is not served."""
    if not (agent := ask_agent(config)):
        yield f"the agent is not running on {config.state_path}; {START_IT}"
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
    proxy = ask_proxy(config, agent)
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
    else:
        yield "the proxy does not answer; the agent's log says why"
    for attachment in attachments:
        if attachment["error"]:
            yield f"{attachment['datapath']} {attachment['id']}: {attachment['error']}"
    if unserved := [g["port"] for g in found["guests"] if g["state"] not in ("served", "unused")]:
        yield (
            f"{len(unserved)} of {len(found['guests'])} guests not served; "
            f"see 'ovn-metadata explain {unserved[0]}'"
        )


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

    if described["name"] == "nova":
        broken = fault_for(backend.NOBODY)
        described["problems"] = [f"{broken.name}: {broken.detail}"] if broken else []
        yield from described["problems"]
        return
    for guest in guests:
        if guest["state"] == "served" and (broken := fault_for(caller_of(guest))):
            guest["state"], guest["error"] = "failing", broken.detail
