"""The state of the running agent, in the shape that `status --format json` promises."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ovn_metadata.agent import report
from ovn_metadata.config import Config
from ovn_metadata.diagnosis import agent, backend
from ovn_metadata.diagnosis.verdicts import first_fault
from ovn_metadata.errors import Error
from ovn_metadata.system import control

MOST_NAMED = 5  # causes, files or instances; the tables and the JSON have them all


@dataclass
class Network:
    id: str
    datapath: str
    state: str
    guests: int
    error: str


@dataclass
class Guest:
    port: str
    network: str
    datapath: str
    instance: str
    name: str
    project: str
    macs: list[str]
    addresses: list[str]
    state: str
    error: str
    last_request: agent.Request | None
    last_error: agent.Failure | None


@dataclass
class Overview:
    ok: bool = False
    problems: list[str] = field(default_factory=list)
    agent: dict[str, Any] | None = None
    connections: dict[str, report.Connection] = field(default_factory=dict)
    backend: dict[str, Any] | None = None
    conditions: list[report.Condition] = field(default_factory=list)
    networks: list[Network] = field(default_factory=list)
    guests: list[Guest] = field(default_factory=list)


def gather(config: Config) -> Overview:
    found = Overview()
    try:
        found.problems = list(_fill(found, config, agent.ask(config)))
    except Error as error:
        found.problems = [str(error)]
    found.ok = not found.problems
    return found


def _fill(found: Overview, config: Config, status: report.Status) -> Iterator[str]:
    """Fill in `found`, and yield each reason why something is not served."""
    shown = ("version", "pid", "datapaths", "proxy", "repairs")
    found.agent = {key: getattr(status, key) for key in shown}
    found.connections = status.connections
    if not status.loaded:
        yield "the agent has not had its first look at the ports yet"
    for name, connection in status.connections.items():
        if not connection.connected:
            yield f"{name} at {connection.remote}: {connection.problem}"
    yield from status.northbound.problems if status.northbound else ()
    yield from status.files.problems[:MOST_NAMED]
    yield from _hung_processes(config)
    proxy = agent.ask_proxy(config, status)
    found.conditions = agent.conditions(status, proxy)
    yield from (condition.detail for condition in found.conditions)
    for each in status.attachments:
        found.networks.append(
            Network(each.id, each.datapath, each.state, len(each.ports), each.error)
        )
        found.guests += [_guest(config, each, port, proxy) for port in each.ports]
        if each.error and {port.state for port in each.ports} != {"unused"}:
            yield f"{each.datapath} {each.id}: {each.error}"
    if proxy:
        yield from _fill_backend(found, config, status, proxy)
    else:
        yield "the proxy does not answer; the agent's log says why"
    yield from _unserved(found.guests)


def _hung_processes(config: Config) -> Iterator[str]:
    """Ping the helper and each haproxy now; the agent would take a few seconds to notice."""
    try:
        silent = control.ask(config.state.agent_control, "silent", control.STATUS_TIMEOUT_S)
    except Error as error:
        yield f"the helper does not answer, and will be replaced: {error}"
        return
    for each in silent:
        yield f"haproxy {each['pid']} in {each['namespace']} does not answer, and will be replaced"


def _guest(
    config: Config,
    attachment: report.AttachmentStatus,
    port: report.PortStatus,
    proxy: agent.ProxyStatus | None,
) -> Guest:
    state, error = port.state, port.error
    # The store is asked about each guest, and Nova only once: a question costs it a query.
    can_probe = proxy and state == "served" and not config.has_remote_backend
    if can_probe and (broken := first_fault(backend.probe(config, port))):
        state, error = "failing", broken.detail
    return Guest(
        port=port.name,
        network=attachment.id,
        datapath=attachment.datapath,
        instance=port.instance,
        name=port.instance_name,
        project=port.project,
        macs=port.macs,
        addresses=port.addresses,
        state=state,
        error=error,
        last_request=proxy.last_requests.get(port.name) if proxy else None,
        last_error=proxy.last_errors.get(port.name) if proxy else None,
    )


def _fill_backend(
    found: Overview, config: Config, status: report.Status, proxy: agent.ProxyStatus
) -> Iterator[str]:
    described = dataclasses.asdict(status.files)
    if config.has_remote_backend:
        broken = first_fault(backend.probe(config))
        described = {"problems": [f"{broken.name}: {broken.detail}"] if broken else []}
        yield from described["problems"]
        proxy = agent.ask_proxy(config, status) or proxy  # a good answer has ended any outage
    found.backend = {
        **proxy.backend,
        **described,
        "requests": proxy.requests,
        "failing_since": proxy.failing_since,
        "waiting": list(map(dataclasses.asdict, proxy.boots.waiting)),
    }
    yield from describe_outage(proxy.failing_since, proxy.boots.waiting)


def _unserved(guests: list[Guest]) -> Iterator[str]:
    by_cause: dict[str, list[Guest]] = {}
    for guest in guests:
        if guest.state not in ("served", "unused"):
            by_cause.setdefault(guest.error or "still starting", []).append(guest)
    for cause, affected in list(by_cause.items())[:MOST_NAMED]:
        names = _few(guest.name or guest.instance or guest.port for guest in affected)
        yield (
            f"{len(affected)} of {len(guests)} guests ({names}) not served: {cause}; "
            f"see 'ovn-metadata explain {affected[0].port}'"
        )


def _few(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - MOST_NAMED
    return ", ".join(distinct[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def describe_outage(failing_since: float | None, waiting: list[agent.WaitingBoot]) -> Iterator[str]:
    if failing_since:
        yield f"the backend has been failing since {_moment(failing_since)}"
    if waiting:
        first = min(waiting, key=lambda boot: boot.since)
        yield (
            f"kept waiting at boot since {_moment(first.since)}, for {first.path} "
            f"({first.cause}): instance {_few(boot.instance for boot in waiting)}"
        )


def _moment(unix_time: float) -> str:
    local = time.strftime("%F %T %Z", time.localtime(unix_time))
    return f"{local}, {max(0, time.time() - unix_time):.0f} s ago"
