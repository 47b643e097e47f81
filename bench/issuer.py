"""The work that measures the issuer."""

from __future__ import annotations

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from bench import meters
from bench.meters import Figures
from bench.stages import OvnStage, Stage
from ovn_metadata.config import reading
from ovn_metadata.guest_table import Guest
from ovn_metadata.identity.client import MAX_IDLE_CONNECTIONS, Client
from ovn_metadata.sandbox.issuer import Issuer, session
from ovn_metadata.sandbox.machine import SandboxError, wait
from ovn_metadata.sandbox.tls import Authority
from tests.sandbox import processes

INSTANCES, TOKENS_EACH = 50, 80  # each instance stays within its limit


def issuer(stage: Stage, size: argparse.Namespace) -> Figures:
    """Identity tokens, in a cloud with the remote ports of `large`."""
    assert isinstance(stage, OvnStage)
    stage.plug(guest := stage.add_guest())
    stage.add_silent_ports([stage.cloud.add_network("10.0.0.0/16")], INSTANCES)
    pinned = {"options": ("map", [["requested-chassis", stage.host.name]])}
    stage.cloud.nb.transact(
        {
            "op": "update",
            "table": "Logical_Switch_Port",
            "where": [["type", "==", ""]],
            "row": pinned,
        }
    )
    stage.settle()
    guests = {}
    for row in stage.cloud.sb.rows("Port_Binding", type=""):
        port, ids = row["logical_port"], row["external_ids"]
        guests[port] = Guest("", port, ids["neutron:device_id"], ids["neutron:project_id"], "")
    del guests[guest.port.name]
    stage.add_remote_ports(size.ports)
    server = Issuer(stage.host, Authority(stage.host))
    stage.agent.configure(server.admit(stage.host))
    identity = reading.load([f"--config-file={stage.agent.config_path}"]).identity
    assert identity
    client = Client(identity, lambda key: guests[key.address])

    def is_signed(each: Guest) -> bool:
        return client.token(["", each.port], each.instance, each.project, "bench")[0] == 200

    began = time.monotonic()
    server.start()
    wait(lambda: is_signed(next(iter(guests.values()))), "a token", meters.LONGEST_WAIT_S)
    figures = {"start to first token, s": time.monotonic() - began}
    process = processes.read(server.pid)
    assert process
    began, cpu_before = time.monotonic(), process.cpu_s()
    with ThreadPoolExecutor(MAX_IDLE_CONNECTIONS) as pool:
        signed = sum(pool.map(is_signed, [*guests.values()] * TOKENS_EACH))
    figures |= {
        "tokens a second": signed / (time.monotonic() - began),
        "tokens refused": INSTANCES * TOKENS_EACH - signed,
        "the issuer's CPU for one, ms": 1000 * (process.cpu_s() - cpu_before) / signed,
        "the issuer's memory, MiB": process.pss_mib(),
    }
    meters.start(stage, [guest])
    headers, times = session(guest), []
    for _ in range(TOKENS_EACH):
        began = time.monotonic()
        if (status := guest.get("/latest/identity?audience=bench", headers=headers).status) != 200:
            raise SandboxError(f"the guest got {status} for its identity")
        times.append(time.monotonic() - began)
    return figures | {"a guest's request, ms": 1000 * statistics.median(times)}
