"""The works. Each gets a fresh stage, and returns its figures."""

from __future__ import annotations

import argparse
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from bench import meters
from bench.churn import churn
from bench.issuer import issuer
from bench.meters import Figures
from bench.nics import nics_50, nics_500
from bench.ovn import boot_cost, northbound, publishing
from bench.stages import OvnStage, Stage, Subject
from bench.store import shared_files, store
from bench.storm import storm
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.sync.reconciler import RESYNC_INTERVAL_S
from tests.sandbox.recorder import Recorder

ARRIVALS = 9
REST_S = 20


def _plugged(stage: Stage, networks: int = 1) -> list[Guest]:
    guests = [stage.add_guest() for _ in range(networks)]
    stage.plug(*guests)
    stage.settle()
    return guests


def _waiting(stage: Stage, beside: Guest | None = None) -> list[Guest]:
    guests = [stage.add_guest(beside) for _ in range(ARRIVALS)]
    stage.settle()
    return guests


def small(stage: Stage, size: argparse.Namespace) -> Figures:
    """One network on a small cloud."""
    [guest] = _plugged(stage)
    figures = meters.start(stage, [guest]) | meters.load(guest)
    if stage.subject.datapath == "namespace" and guest.port.network:
        inside = ["ip", "netns", "exec", guest.port.network.namespace]
        stage.fixed_reply("limit", f"{METADATA_IPV4}:81", inside)
        figures["limit: fixed reply, requests a second"] = meters.load(guest, 81)[
            "requests a second"
        ]
    figures |= meters.arrivals(stage, _waiting(stage), "new network")
    if isinstance(stage, OvnStage):
        figures |= meters.arrivals(stage, _waiting(stage, guest), "limit: served network")
    return figures


def dense(stage: Stage, size: argparse.Namespace) -> Figures:
    """A hypervisor that starts with many networks."""
    figures = meters.start(stage, _plugged(stage, size.networks))
    time.sleep(REST_S)
    share = meters.cpu_s_during(stage, 60) / 60  # an idle haproxy wakes once a minute
    if not stage.subject.peer:
        stage.agent.send_signal(signal.SIGHUP)
        resync_s = figures["a full resync, CPU s"] = meters.cpu_s_during(stage, 10)
        share += resync_s / RESYNC_INTERVAL_S
    figures["at rest with resyncs, % of a core"] = 100 * share
    return figures


def restart(stage: Stage, size: argparse.Namespace) -> Figures:
    """The container of an agent with many networks starts again: no haproxy is left."""
    guests = _plugged(stage, size.networks)
    cold_s = meters.start(stage, guests)["start to all served, s"]
    stage.agent.kill_all()
    stage.settle()
    again_s = meters.start(stage, guests)["start to all served, s"]
    return {"first start, s": cold_s, "next start, s": again_s, "their ratio": again_s / cold_s}


def _remote(stage: Stage, ports: int) -> Figures:
    assert isinstance(stage, OvnStage)
    [guest] = _plugged(stage)
    arriving = _waiting(stage)
    far = stage.add_remote_ports(ports)
    figures = meters.start(stage, [guest]) | meters.load(guest)
    time.sleep(10)
    before = meters.cpu_s(stage)
    stage.cloud.sb.transact(
        {
            "op": "mutate",
            "table": "Port_Binding",
            "where": [["chassis", "==", ["uuid", far]]],
            "mutations": [["external_ids", "insert", ["map", [["changed", "yes"]]]]],
        }
    )
    time.sleep(REST_S)
    figures["every remote port changes, CPU s"] = meters.cpu_s(stage) - before
    return figures | meters.arrivals(stage, arriving, "new network")


def large(stage: Stage, size: argparse.Namespace) -> Figures:
    """One network here, and many ports on other hypervisors."""
    return _remote(stage, size.ports)


def southbound(stage: Stage, size: argparse.Namespace) -> Figures:
    """What the agent costs the southbound of a large cloud."""
    assert isinstance(stage, OvnStage)
    guests, arriving = _plugged(stage), _waiting(stage)
    stage.add_remote_ports(size.ports)
    recorder = Recorder(stage.host.directory / "recorder.sock", stage.cloud.sb.path)
    stage.agent.settings["ovn.ovn_sb_connection"] = recorder.address
    meters.start(stage, guests)
    time.sleep(2)
    written = recorder.sent.count(b'"transact"')
    figures: Figures = {
        "rows received at start": sum(map(recorder.received.count, (b'"initial":', b'"insert":'))),
        "KiB received at start": len(recorder.received) / 1024,
        "transactions at start": written,
    }
    meters.arrivals(stage, arriving, "new network", pause_s=1)
    figures["transactions for a new network"] = (
        recorder.sent.count(b'"transact"') - written
    ) / ARRIVALS
    recorder.close()
    return figures


def huge(stage: Stage, size: argparse.Namespace) -> Figures:
    """Ten times the remote ports of `large`."""
    return _remote(stage, 10 * size.ports)


def _crowded(stage: Stage, networks: int, ports_on_each: int) -> Figures:
    assert isinstance(stage, OvnStage)
    [guest] = _plugged(stage)
    arriving = _waiting(stage, guest)
    assert guest.port.network
    others = [stage.cloud.add_network("10.0.0.0/16") for _ in range(networks - 1)]
    stage.add_silent_ports([guest.port.network, *others], ports_on_each)
    wait(
        lambda: not stage.cloud.sb.rows("Port_Binding", type="", up=False)[ARRIVALS:],
        "every port to be bound",
        meters.LONGEST_WAIT_S,
    )
    stage.settle()
    began = time.monotonic()
    meters.start(stage, [guest])
    wait(lambda: len(stage.cloud.published()) == networks, "every network", meters.LONGEST_WAIT_S)
    figures = {
        "start to all published, s": time.monotonic() - began,
        "our CPU until then, s": meters.cpu_s(stage),
        "memory, MiB": meters.memory_mib(stage),
    }
    time.sleep(5)
    return figures | meters.arrivals(stage, arriving, "one more guest")


def guests_100(stage: Stage, size: argparse.Namespace) -> Figures:
    """100 guests on one network."""
    return _crowded(stage, 1, size.networks)


def guests_1000(stage: Stage, size: argparse.Namespace) -> Figures:
    """1,000 guests on one network."""
    return _crowded(stage, 1, 10 * size.networks)


def networks_100(stage: Stage, size: argparse.Namespace) -> Figures:
    """100 networks, measured as the next work is."""
    return _crowded(stage, size.networks, 1)


def networks_1000(stage: Stage, size: argparse.Namespace) -> Figures:
    """1,000 networks with a guest each."""
    return _crowded(stage, 10 * size.networks, 1)


class Work(NamedTuple):
    measure: Callable[[Stage, argparse.Namespace], Figures]
    subjects: list[Subject]
    with_peer: bool = False


_ON_OVN = [Subject("namespace"), Subject("flow")]
_REDIRECTED = [Subject("macvtap"), Subject("tap")]
_ALL = [Subject(datapath, backend) for datapath in DATAPATHS for backend in ("nova", "local")]

WORKS = {
    work.measure.__name__: work
    for work in [
        Work(small, _ALL, with_peer=True),
        Work(dense, [Subject(datapath) for datapath in DATAPATHS], with_peer=True),
        Work(churn, _ON_OVN),
        Work(storm, _ON_OVN[:1], with_peer=True),
        Work(restart, _ON_OVN[:1]),
        Work(large, _ON_OVN, with_peer=True),
        Work(southbound, _ON_OVN[:1], with_peer=True),
        Work(huge, _ON_OVN[:1]),
        Work(boot_cost, _ON_OVN[:1]),
        Work(guests_100, _ON_OVN),
        Work(guests_1000, _ON_OVN),
        Work(networks_100, _ON_OVN[1:]),
        Work(networks_1000, _ON_OVN[1:]),
        Work(nics_50, _REDIRECTED),
        Work(nics_500, _REDIRECTED),
        Work(store, [Subject("namespace", "local")]),
        Work(shared_files, [Subject("namespace", "local")]),
        Work(northbound, _ON_OVN[:1]),
        Work(publishing, _ON_OVN[:1]),
        Work(issuer, _ON_OVN[:1]),
    ]
}
