"""The hops on this host, which every datapath has: from the guest's identity to the backend."""

from __future__ import annotations

import time
from collections.abc import Iterator

from ovn_metadata.agent.report import AttachmentStatus, PortStatus
from ovn_metadata.config import Config
from ovn_metadata.diagnosis import agent, backend, overview
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import Error
from ovn_metadata.system import control

_NO_REQUEST = "none has arrived since the proxy started"
_REPAIR = "the agent repairs this within seconds; if it lasts, the agent's log says why"
_STEPS = {
    "flows": "check that ovs-vswitchd and, with OVN, ovn-controller run; then read the agent's log",
    "OVS port": f"check that ovs-vswitchd runs; {_REPAIR}",
    "tap link": "bring the tap up, and start the guest on it",
    "macvtap link": "bring the link and its lower link up",
}


def of_port(query: Query, attachment: AttachmentStatus, port: PortStatus) -> Iterator[Verdict]:
    yield _identity(attachment, port)
    yield from _resources(query.config, attachment)
    yield from _service(query, port)


def of_unseen_port(query: Query) -> Iterator[Verdict]:
    """Explain a port that should be here, and that no agent has."""
    yield from query.obstacles
    if not isinstance(query.agent, Verdict):
        yield fault("agent", "it has not seen this port", "see 'ovn-metadata status'")
    yield from _service(query, None)


def _identity(attachment: AttachmentStatus, port: PortStatus) -> Verdict:
    if port.state == "unused":
        return fault("identity", port.error, "nothing needs fixing; explain the parent port")
    if port.disputed:
        rivals = [
            other.name
            for other in attachment.ports
            if other is not port and set(other.disputed) & set(port.disputed)
        ]
        return fault(
            "identity",
            f"duplicate address: port {', '.join(rivals) or 'unknown'} claims "
            f"{', '.join(port.disputed)} too, so neither is answered there",
            "give one of them another address, or unplug it",
        )
    if port.state == "refused":
        step = "correct the port or its instance file; see 'ovn-metadata instance validate'"
        return fault("identity", f"it is refused: {port.error}", step)
    name = f" ({port.instance_name})" if port.instance_name not in ("", port.instance) else ""
    return ok(
        "identity", f"instance {port.instance}{name}, at {' '.join(port.macs + port.addresses)}"
    )


def _resources(config: Config, attachment: AttachmentStatus) -> Iterator[Verdict]:
    if attachment.error:
        yield fault("set-up", attachment.error, "fix that; the agent then follows by itself")
    which = {"datapath": attachment.datapath, "attachment": attachment.id}
    try:
        findings = control.ask(config.state.agent_control, "inspect", **which)
    except Error as error:
        yield fault("host", f"cannot inspect it: {error}", "read the agent's log")
        return
    for hop, is_fine, detail in findings:
        yield ok(hop, detail) if is_fine else fault(hop, detail, _STEPS.get(hop, _REPAIR))


def _service(query: Query, port: PortStatus | None) -> Iterator[Verdict]:
    """Yield the hops from the proxy on."""
    config, status = query.config, query.agent
    if isinstance(status, Verdict):
        yield status
        yield from backend.probe_nova_directly(config)
        return
    if proxy := agent.ask_proxy(config, status):
        yield ok("proxy", f"pid {proxy['pid']} answers")
    else:
        yield fault("proxy", "it does not answer", "read the agent's log")
    for condition in agent.conditions(status, proxy):
        verdict = fault if condition.kind == "unvouched" else remark
        yield verdict("agent", condition.detail, "read the agent's log")
    if proxy and port and port.instance:
        yield _guest_table(config, port)
        yield from backend.probe(config, port)
        proxy_now = agent.ask_proxy(config, status) or proxy  # the probe may have ended an outage
        if detail := "; ".join(overview.describe_outage(proxy_now, port.name)):
            step = "fix the backend; a boot that is kept waiting then goes on by itself"
            yield fault("outage", detail, step)
        yield _last_request(proxy, port.name)


def _guest_table(config: Config, port: PortStatus) -> Verdict:
    table = [key for key, _ in control.ask(config.state.proxy_control, "guests")]
    if found := sorted(address for scope, address in port.keys if [scope, address] in table):
        return ok("guest table", f"the proxy knows it by {', '.join(found)}")
    step = "it is added once the hops above hold; if they do, read the agent's log"
    return fault("guest table", "the guest is not in it", step)


def has_asked(hops: list[Verdict]) -> bool:
    return any(hop.name == "last request" and hop.detail != _NO_REQUEST for hop in hops)


def _last_request(proxy: agent.Json, port: str) -> Verdict:
    request, failure = proxy["last_requests"].get(port), proxy["last_errors"].get(port)
    if not request:
        step = "if the guest has asked, look at its address, routes and firewall"
        return remark("last request", _NO_REQUEST, step)
    age_s = max(0, time.time() - request["time"])
    detail = f"{request['path']!a} was answered {request['status']}, {age_s:.0f} s ago"
    if failure and failure["time"] == request["time"]:
        return remark("last request", f"{detail}: {failure['error']}")
    return ok("last request", detail)
