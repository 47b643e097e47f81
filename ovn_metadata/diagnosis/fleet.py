"""`status --fleet`: how the agent of every chassis is, from the southbound alone. It only reads."""

from __future__ import annotations

import contextlib
import time

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.agent import Json
from ovn_metadata.diagnosis.southbound import CONNECT_TIMEOUT_S, DUMP_TIMEOUT_S
from ovn_metadata.ovn.southbound import bindings, chassis
from ovn_metadata.ovn.southbound.lookup import Chassis, Lookup

ECHO_TIMEOUT_S = chassis.LONGEST_ECHO_S + 3

_COLUMNS = {
    "SB_Global": ["nb_cfg"],
    "Chassis_Private": [*bindings.COLUMNS["Chassis_Private"], "nb_cfg", "nb_cfg_timestamp"],
}
_ALL = [["name", "!=", ""]]


def gather(config: Config) -> list[Json]:
    """Return every chassis. Agents get a moment to echo an nb_cfg that has just been raised."""
    with contextlib.closing(Lookup(config.southbound, DUMP_TIMEOUT_S, _COLUMNS)) as southbound:
        southbound.database.wait_until_settled(CONNECT_TIMEOUT_S)
        ping = sum(southbound.fetch("SB_Global", [["nb_cfg", "!=", 0]], lambda row: row.nb_cfg))
        deadline = time.monotonic() + ECHO_TIMEOUT_S - _age_s(southbound, ping)
        while True:
            found = southbound.chassis(_ALL)
            running = (each for each in found if each.agent.state != chassis.STOPPED)
            is_awaited = any(_heartbeat(each, ping) == "behind" for each in running)
            if not is_awaited or time.monotonic() > deadline:
                break
            time.sleep(0.5)
        bare = [each.uuid for each in found if each.agent.heartbeat is None]
        holders = southbound.fetch(
            "Port_Binding",
            bindings.by_uuid("chassis", bare),
            lambda row: bindings.holders_of(row)[0] if row.type in bindings.GUEST_TYPES else "",
        )
    found.sort(key=lambda each: (each.hostname, each.name))
    return [_host(each, _heartbeat(each, ping), holders.count(each.uuid)) for each in found]


def _age_s(southbound: Lookup, ping: int) -> float:
    """Return how old `ping` is at least, by when the last ovn-controller took it."""
    taken_ms = southbound.fetch(
        "Chassis_Private",
        [["nb_cfg", "==", ping]],
        lambda row: getattr(row, "nb_cfg_timestamp", 0),
    )
    return max(0, time.time() - max(taken_ms) / 1000) if any(taken_ms) else 0


def _heartbeat(found: Chassis, ping: int) -> str:
    echo = found.agent.heartbeat
    return "none" if echo is None else "behind" if echo < ping else "current"


def _host(found: Chassis, heartbeat: str, guests_without_agent: int) -> Json:
    """Judge a chassis. One with neither an agent nor a guest, such as a gateway, is fine."""
    state = found.agent.state
    problems = [] if state in ("", chassis.FINE) else state.split("; ")
    if heartbeat == "behind" and state != chassis.STOPPED:
        problems.insert(0, "no heartbeat: the agent or its host is down, or cut off")
    if guests_without_agent:
        problems.append(f"no agent has registered, and it holds {guests_without_agent} port(s)")
    version = found.agent.version  # empty for Neutron's agents, ours before 2.0, or none
    row = {"chassis": found.name, "hostname": found.hostname, "version": version}
    return {**row, "heartbeat": heartbeat, "problems": problems}
