"""The works that measure what we cost OVN's databases, and what following one costs us."""

from __future__ import annotations

import argparse
import contextlib
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from bench import meters, northbound_rows
from bench.meters import Figures
from bench.stages import SUBNET, OvnStage, Stage
from ovn_metadata.errors import Error
from ovn_metadata.ovn.southbound.chassis import NETWORKS_KEY
from ovn_metadata.sandbox.machine import Daemon, wait
from ovn_metadata.sandbox.ports import Port

CHANGES, STARTS, BOOTS = 15, 5, 3
NETWORKS_HERE = (1, 5, 20)
QUIET_S = 0.3


def _cpu_ms_at_rest(daemon: Daemon) -> float:
    """Wait until it has nothing left to do, and return its CPU time, which ticks would blur."""

    def cpu_ms() -> float:
        threads = Path(f"/proc/{daemon.pid}/task").glob("*/schedstat")
        return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e6

    before = -1.0
    while (now := cpu_ms()) > before + 0.5:
        before = now
        time.sleep(QUIET_S)
    return now


def _cost_ms(daemon: Daemon, change: Callable[[int], object], times: int) -> float:
    readings = [_cpu_ms_at_rest(daemon)]
    for number in range(times):
        change(number)
        readings.append(_cpu_ms_at_rest(daemon))
    return statistics.median(readings[n + 1] - readings[n] for n in range(times))


def northbound(stage: Stage, size: argparse.Namespace) -> Figures:
    """`northbound sync --watch`, with 100 and then 1,000 switches on one router."""
    assert isinstance(stage, OvnStage)
    nb, figures, present = stage.cloud.nb, {}, 0
    stage.cloud.northd.stop()  # it would only compete for the cores
    stage.cloud.nbctl("lr-add", "r")
    watch = stage.host.spawn("watch", stage.agent.tool_argv("northbound", "sync", "--watch"))
    changes = {
        "a new switch": lambda switch: northbound_rows.routed_switch("r", switch),
        "a new port": lambda switch: northbound_rows.guest_port(switch, 11),
        "a localport that must move": lambda switch: northbound_rows.floating_ip("r", switch),
    }
    for count in (size.networks, 10 * size.networks):
        rows = (northbound_rows.routed_switch("r", switch) for switch in range(present, count))
        nb.transact(*(operation for operations in rows for operation in operations))
        wait(
            lambda count=count: len(nb.rows("Logical_Router_Policy")) > count,
            "a policy for each switch",
            meters.LONGEST_WAIT_S,
        )
        for name, change in changes.items():
            figures[f"{name}, {count:,} switches, CPU ms"] = _cost_ms(
                watch,
                lambda n, count=count, change=change: nb.transact(*change(count + n)),
                CHANGES,
            )
        present = count + CHANGES
    return figures


def boot_cost(stage: Stage, size: argparse.Namespace) -> Figures:
    """The southbound server's CPU for the agent's part in a boot on a network that is new here."""
    assert isinstance(stage, OvnStage)
    cloud, figures = stage.cloud, {}
    waiting = [stage.add_guest() for _ in range(max(NETWORKS_HERE) + BOOTS)]
    total = len(waiting)
    stage.add_remote_ports(size.ports)
    # The agent has a copy of the database to itself, so that ovn-controller's share is left out.
    relay = cloud.add_relay("agents")
    stage.agent.start({"ovn.ovn_sb_connection": relay.address})

    def boot(count: int) -> None:
        stage.plug(*(guests := [waiting.pop() for _ in range(count)]))
        for guest in guests:
            guest.wait_served(meters.LONGEST_WAIT_S)
        wait(lambda: len(cloud.published()) == total - len(waiting), "the networks to be published")

    for count in NETWORKS_HERE:
        boot(count - (total - len(waiting)))
        figures[f"with {count} networks here, CPU ms"] = _cost_ms(relay, lambda _: boot(1), BOOTS)
    return figures


def publishing(stage: Stage, size: argparse.Namespace) -> Figures:
    """ovn-northd's CPU for a network that is published, with half the ports of `large`."""
    assert isinstance(stage, OvnStage)
    cloud, figures = stage.cloud, {}
    for _ in range(size.ports // 200):
        network = cloud.add_network(SUBNET)
        cloud.add_ports(*(Port([network.cidr(number)], network) for number in range(10, 110)))
    stage.plug(stage.add_guest())
    stage.settle()

    def is_served() -> bool:
        with contextlib.suppress(Error):  # it is not listening yet
            return [each["state"] for each in stage.agent.status()["attachments"]] == ["served"]
        return False

    # A port's binding costs ovn-northd a recompute of its own. So the network stays, and it is the
    # agent that starts and publishes it, and is then stopped and has its keys taken away.
    for mode in ("false", "private", "true"):
        costs = []
        for _ in range(STARTS):
            before = _cpu_ms_at_rest(cloud.northd)
            stage.agent.start({"metadata.publish_networks": mode})
            stage.agent.wait_for(is_served, "the network to be served")
            time.sleep(QUIET_S)
            costs.append(_cpu_ms_at_rest(cloud.northd) - before)
            stage.agent.stop()
            for table in ("Chassis", "Chassis_Private"):
                cloud.sbctl("remove", table, stage.host.chassis, "external_ids", NETWORKS_KEY)
        figures[f"publish_networks = {mode}, ovn-northd's CPU ms"] = statistics.median(costs)
    return figures
