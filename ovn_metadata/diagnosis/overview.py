"""The state of the running agent, as the JSON that `status` prints."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from dataclasses import asdict

from ovn_metadata.agent import report
from ovn_metadata.config import Config
from ovn_metadata.diagnosis import agent, backend
from ovn_metadata.diagnosis.agent import Json
from ovn_metadata.diagnosis.verdicts import Verdict, first_fault
from ovn_metadata.errors import Error
from ovn_metadata.system import control

MOST_NAMED = 5  # causes, files or instances; the tables and the JSON have them all


def gather(config: Config) -> Json:
    found: Json = {"agent": None, "connections": {}, "backend": None}
    found |= {"conditions": [], "networks": [], "guests": []}
    try:
        problems = list(_fill(found, config))
    except Error as error:
        problems = [str(error)]
    return {"ok": not problems, "problems": problems, **found}


def _fill(found: Json, config: Config) -> Iterator[str]:
    """Fill in `found`, and yield each reason why something is not served."""
    if isinstance(status := agent.ask(config), Verdict):
        raise Error(f"{status.detail}; {status.next_step}")
    whole, shown = asdict(status), ("version", "pid", "datapaths", "proxy", "repairs")
    found["agent"] = {key: whole[key] for key in shown}
    found["connections"] = whole["connections"]
    if not status.loaded:
        yield "the agent has not had its first look at the ports yet"
    for name, connection in status.connections.items():
        if not connection.connected:
            yield f"{name} at {connection.remote}: {connection.problem}"
    yield from status.northbound_problems
    yield from status.files.problems[:MOST_NAMED]
    yield from _hung_processes(config)
    proxy = agent.ask_proxy(config, status)
    found["conditions"] = list(map(asdict, agent.conditions(status, proxy)))
    yield from (condition["detail"] for condition in found["conditions"])
    for each, row in zip(status.attachments, whole["attachments"], strict=True):
        found["networks"].append({"guests": len(row.pop("ports")), **row})
        found["guests"] += [_guest(config, each, port, proxy) for port in each.ports]
        if each.error and {port.state for port in each.ports} != {"unused"}:
            yield f"{each.datapath} {each.id}: {each.error}"
    if proxy:
        yield from _fill_backend(found, config, status, proxy)
    else:
        yield "the proxy does not answer; the agent's log says why"
    yield from _unserved(found["guests"])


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
    config: Config, attachment: report.AttachmentStatus, port: report.PortStatus, proxy: Json | None
) -> Json:
    shown = ("instance", "project", "macs", "addresses", "state", "error")
    row = {"port": port.name, "network": attachment.id, "datapath": attachment.datapath}
    guest: Json = {**row, "name": port.instance_name, **{key: getattr(port, key) for key in shown}}
    # The store is asked about each guest, and Nova only once: a question costs it a query.
    can_probe = proxy and port.state == "served" and not config.has_remote_backend
    if can_probe and (broken := first_fault(backend.probe(config, port))):
        guest.update(state="failing", error=broken.detail)
    request = proxy["last_requests"].get(port.name) if proxy else None
    error = proxy["last_errors"].get(port.name) if proxy else None
    return guest | {"last_request": request, "last_error": error}


def _fill_backend(found: Json, config: Config, status: report.Status, proxy: Json) -> Iterator[str]:
    described = asdict(status.files)
    if config.has_remote_backend:
        broken = first_fault(backend.probe(config))
        described = {"problems": [f"{broken.name}: {broken.detail}"] if broken else []}
        yield from described["problems"]
        proxy = agent.ask_proxy(config, status) or proxy  # a good answer has ended any outage
    found["backend"] = {"failing_since": None, **proxy["backend"], **described}
    found["backend"] |= {"requests": proxy["requests"], "waiting": proxy["boots"]["waiting"]}
    yield from describe_outage(proxy)


def _unserved(guests: list[Json]) -> Iterator[str]:
    by_cause: dict[str, list[Json]] = {}
    for guest in guests:
        if guest["state"] not in ("served", "unused"):
            by_cause.setdefault(guest["error"] or "still starting", []).append(guest)
    for cause, affected in list(by_cause.items())[:MOST_NAMED]:
        names = _few(guest["name"] or guest["instance"] or guest["port"] for guest in affected)
        yield (
            f"{len(affected)} of {len(guests)} guests ({names}) not served: {cause}; "
            f"see 'ovn-metadata explain {affected[0]['port']}'"
        )


def describe_outage(proxy: Json, port: str = "") -> Iterator[str]:
    """Say since when the backend fails, and who is kept waiting: at that port, or at any."""
    if since := proxy["backend"].get("failing_since"):
        yield f"the backend has been failing since {_moment(since)}"
    if waiting := [boot for boot in proxy["boots"]["waiting"] if port in ("", boot["port"])]:
        first = min(waiting, key=lambda boot: boot["since"])
        yield (
            f"kept waiting at boot since {_moment(first['since'])}, for {first['path']} "
            f"({first['cause']}): instance {_few(boot['instance'] for boot in waiting)}"
        )


def _few(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - MOST_NAMED
    return ", ".join(distinct[:MOST_NAMED]) + (f" and {more} more" if more > 0 else "")


def _moment(unix_time: float) -> str:
    local = time.strftime("%F %T %Z", time.localtime(unix_time))
    return f"{local}, {max(0, time.time() - unix_time):.0f} s ago"
