"""The hops on this host, which every datapath has: from the guest's identity to the backend."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.diagnosis import backend, overview
from ovn_metadata.diagnosis.overview import Json
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error
from ovn_metadata.system import control

Inspect = Callable[..., list[dict[str, Any]]]  # takes `datapath` and `attachment`

_NO_REQUEST = "none has arrived since the proxy started"
_REPAIR = "the agent repairs this within seconds; if it lasts, the agent's log says why"
_STEPS = {
    "flows": "check that ovs-vswitchd and, with OVN, ovn-controller run; then read the agent's log",
    "OVS port": f"check that ovs-vswitchd runs; {_REPAIR}",
}


def identity(attachment: Json, port: Json) -> Verdict:
    if port["state"] == "unused":
        return fault("identity", port["error"], "nothing needs mending; explain the parent port")
    if port["disputed"]:
        rivals = [
            other["name"]
            for other in attachment["ports"]
            if other is not port and set(other["disputed"]) & set(port["disputed"])
        ]
        return fault(
            "identity",
            f"duplicate address: port {', '.join(rivals) or 'unknown'} claims "
            f"{', '.join(port['disputed'])} too, so neither is answered there",
            "give one of them another address, or unplug it",
        )
    if port["state"] == "refused":
        return fault(
            "identity",
            f"it is refused: {port['error']}",
            "give the port a MAC and an instance of its own; see 'ovn-metadata instance validate'",
        )
    addresses = " ".join([*port["macs"], *port["addresses"]])
    return ok("identity", f"instance {port['instance']}, at {addresses}")


def resources(
    attachment: Json, inspect: Inspect, next_steps: Mapping[str, str], *, agent_runs: bool
) -> Iterator[Verdict]:
    if attachment["unservable"]:
        yield fault("set-up", attachment["error"], "mend that; the agent then follows by itself")
        return
    if attachment["error"]:
        yield fault("set-up", attachment["error"], "mend that; the agent keeps trying")
    try:
        findings = inspect(datapath=attachment["datapath"], attachment=attachment["id"])
    except Error as error:
        yield fault("host", f"cannot inspect it: {error}", "read the agent's log")
        return
    for finding in findings:
        hop, detail = finding["hop"], finding["detail"]
        if finding["ok"]:
            yield ok(hop, detail)
        elif agent_runs:
            yield fault(hop, detail, {**_STEPS, **next_steps}.get(hop, _REPAIR))
        else:
            yield fault(
                hop, detail, "the agent, which builds this, is not running or is stuck; start it"
            )


def service(config: Config, agent: Json | None, port: Json | None) -> Iterator[Verdict]:
    """From the proxy on. Without `port`, the agent does not know the guest."""
    proxy = agent and overview.ask_proxy(config, agent)
    if proxy:
        yield ok("proxy", f"pid {proxy['pid']} answers")
    elif agent:
        yield fault("proxy", "it does not answer", "read the agent's log")
    for condition in overview.conditions(agent, proxy):
        verdict = fault if condition["kind"] == "unvouched" else remark
        yield verdict("agent", condition["detail"], "read the agent's log")
    if not port or not port["instance"]:
        return
    if proxy:
        yield _guest_table(config, port)
    caller = overview.caller_of(port)
    ask = backend.through_proxy if proxy else backend.directly
    yield from backend.judge(config, caller, ask(config, caller))
    if agent and proxy:
        yield from _outage(overview.ask_proxy(config, agent) or proxy, port["name"])
        yield _last_request(proxy, port["name"])


def _outage(proxy: Json, port: str) -> Iterator[Verdict]:
    trouble = overview.outage(proxy)
    waiting = [boot for boot in trouble["waiting"] if boot["port"] == port]
    if detail := "; ".join(overview.describe_outage(trouble["failing_since"], waiting)):
        step = "mend the backend; a boot that is kept waiting then goes on by itself"
        yield fault("outage", detail, step)


def _guest_table(config: Config, port: Json) -> Verdict:
    table = [key for key, _ in control.ask(config.state.proxy_control, "guests")]
    if found := sorted(address for scope, address in port["keys"] if [scope, address] in table):
        return ok("guest table", f"the proxy knows it by {', '.join(found)}")
    return fault(
        "guest table",
        "the guest is not in it",
        "it is added once the hops above hold; if they do, read the agent's log",
    )


def has_asked(hops: list[Verdict]) -> bool:
    return any(hop.name == "last request" and hop.detail != _NO_REQUEST for hop in hops)


def _last_request(proxy: Json, port: str) -> Verdict:
    request, error = proxy["last_requests"].get(port), proxy["last_errors"].get(port)
    if not request:
        return remark(
            "last request",
            _NO_REQUEST,
            "if the guest has asked, look at its address, routes and firewall",
        )
    age_s = max(0, time.time() - request["time"])
    detail = f"{request['path']!a} was answered {request['status']}, {age_s:.0f} s ago"
    if error and error["time"] == request["time"]:
        return remark("last request", f"{detail}: {error['error']}")
    return ok("last request", detail)
