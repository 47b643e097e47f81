"""How fast a running agent sets up many networks, and tears them down."""

from __future__ import annotations

import argparse
import time

from bench import meters
from bench.meters import Figures
from bench.stages import Stage
from ovn_metadata.sandbox.machine import wait


def churn(stage: Stage, size: argparse.Namespace) -> Figures:
    """Many networks arrive at once, and leave at once."""
    first, *guests = (stage.add_guest() for _ in range(1 + size.networks))
    stage.plug(first)
    stage.settle()
    meters.start(stage, [first])
    figures = {}
    for verb, action, line, count in [
        ("set up", stage.plug, ": set up for", 1 + len(guests)),
        ("torn down", stage.host.unplug, ": removed", len(guests)),
    ]:
        stage.settle()
        action(*guests)  # not timed: ovs-vswitchd's work for the guests' own ports
        began = time.monotonic()
        wait(
            lambda line=line, count=count: stage.agent.log().count(line) >= count,
            f"every network to be {verb}",
            meters.LONGEST_WAIT_S,
        )
        figures[f"networks {verb} a second"] = len(guests) / (time.monotonic() - began)
    return figures
