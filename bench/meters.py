"""The single measurements that the works are made of."""

from __future__ import annotations

import os
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from bench.stages import Stage
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.guest import META_DATA, Guest
from ovn_metadata.sandbox.machine import SandboxError
from tests.sandbox.processes import Process

LOAD_S = 8
LONGEST_WAIT_S = 900
Figures = dict[str, float]


def _total(stage: Stage, measure: Callable[[Process], float]) -> float:
    """Sum over the agent's processes. A program that it runs may end before it is measured."""
    total = 0.0
    for process in stage.agent.processes():
        try:
            total += measure(process)
        except OSError:
            if process.is_alive():
                raise
    return total


def memory_mib(stage: Stage) -> float:
    return _total(stage, Process.pss_mib)


def _cpu_s_with_children(process: Process) -> float:
    fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
    return process.cpu_s() + (int(fields[13]) + int(fields[14])) / os.sysconf("SC_CLK_TCK")


def cpu_s(stage: Stage) -> float:
    """Return the CPU time of all the agent's processes, and of the programs that they have run."""
    return _total(stage, _cpu_s_with_children)


def cpu_s_during(stage: Stage, seconds: float) -> float:
    before = cpu_s(stage)
    time.sleep(seconds)
    return cpu_s(stage) - before


def _until_served(guest: Guest) -> None:
    """Ask often. Patience grows, since a crowded switch may need more for one handshake."""
    began, waited_s = time.monotonic(), 0.0
    while guest.probe(connect_timeout_s=max(0.02, waited_s / 10)).instance != guest.instance:
        if (waited_s := time.monotonic() - began) > LONGEST_WAIT_S:
            raise SandboxError(f"{guest.name} was not served in {LONGEST_WAIT_S} s")
        time.sleep(0.01)


def start(stage: Stage, guests: Sequence[Guest]) -> Figures:
    """Start the agent on a host whose guests are plugged in."""
    began = time.monotonic()
    stage.agent.start()
    for guest in guests:
        _until_served(guest)
    return {"start to all served, s": time.monotonic() - began, "memory, MiB": memory_mib(stage)}


def load(guest: Guest, port: int = 80) -> Figures:
    """16 clients, and a connection for each request, as cloud-init makes them."""
    report = guest.run(
        [
            "wrk",
            "-t1",
            "-c16",
            f"-d{LOAD_S}s",
            f"--timeout={LOAD_S}s",
            "--latency",
            "-H",
            "Connection: close",
            f"http://{METADATA_IPV4}:{port}{META_DATA}",
        ]
    )
    total = int(re.findall(r"(\d+) requests in", report)[0])
    failed = sum(map(int, re.findall(r"Non-2xx or 3xx responses: (\d+)", report)))
    value, unit = re.findall(r"99%\s+([\d.]+)(us|ms|s)", report)[0]
    return {
        "requests a second": (total - failed) / LOAD_S,
        "99th percentile, ms": float(value) * {"us": 0.001, "ms": 1, "s": 1000}[unit],
    }


def arrivals(stage: Stage, guests: Sequence[Guest], what: str, pause_s: float = 0.3) -> Figures:
    """Plug guests in one at a time. Return the median time to a reply, and the mean CPU time."""
    times, cpu_before = [], cpu_s(stage)
    for guest in guests:
        began = time.monotonic()
        stage.plug(guest)
        _until_served(guest)
        times.append(time.monotonic() - began)
        time.sleep(pause_s)
    return {
        f"{what}, plug to reply, ms": 1000 * statistics.median(times),
        f"{what}, our CPU, ms": 1000 * (cpu_s(stage) - cpu_before) / len(guests),
    }
