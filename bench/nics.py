"""Whether the cost of a macvtap or a tap grows with their number."""

from __future__ import annotations

import argparse
import signal
import time

from bench import meters
from bench.meters import Figures
from bench.stages import Stage

ARRIVALS = 20
RESYNCS = 3


def _crowded(stage: Stage, count: int) -> Figures:
    guests = [stage.add_guest() for _ in range(count)]
    added = [stage.add_guest() for _ in range(ARRIVALS)]
    stage.plug(*guests)
    figures = meters.start(stage, guests)
    time.sleep(5)
    figures |= meters.arrivals(stage, added, "one more NIC")
    before = meters.cpu_s(stage)
    for _ in range(RESYNCS):
        stage.agent.send_signal(signal.SIGHUP)
        time.sleep(5)
    each_s = (meters.cpu_s(stage) - before) / RESYNCS / (count + ARRIVALS)
    return figures | {"a full resync, CPU ms for each NIC": 1000 * each_s}


def nics_50(stage: Stage, size: argparse.Namespace) -> Figures:
    """50 NICs, and then one more at a time."""
    return _crowded(stage, size.networks // 2)


def nics_500(stage: Stage, size: argparse.Namespace) -> Figures:
    """500 NICs, and then one more at a time."""
    return _crowded(stage, 5 * size.networks)
