"""A full host: many guests at once, and many coming and going."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from ovn_metadata.sandbox.database import encode
from ovn_metadata.sandbox.machine import SandboxError, wait
from ovn_metadata.sandbox.ports import Port
from tests.functional.checks import listed, serve

PLUGS_AT_ONCE = 100


@pytest.mark.usefixtures("ovn_datapath")
def test_125_guests_that_boot_at_once_all_get_their_own_answers(cloud, host, agent):
    networks = [cloud.add_network() for _ in range(5)]
    ports = [Port([network.cidr(10 + n)], network) for network in networks for n in range(25)]
    cloud.add_ports(*ports)
    guests = [cloud.boot(port, plug=False) for port in ports]
    agent.start()
    host.plug(*guests)

    def boot(guest):
        # A guest asks once it has a link; from then on, no request may fail.
        wait(lambda: can_connect(guest), "a connection", 120)
        replies = [guest.get(f"/{number}", timeout_s=60) for number in range(30)]
        return [(reply.status, reply.instance, reply.seen.get("path")) for reply in replies]

    def can_connect(guest):
        try:
            guest.connect(timeout_s=1).close()
        except OSError:
            return False
        return True

    with ThreadPoolExecutor(len(guests)) as pool:
        for guest, answers in zip(guests, pool.map(boot, guests), strict=True):
            assert answers == [(200, guest.instance, f"/{number}") for number in range(30)]


def plug_without_devices(host, ports):
    """Patch ports in pairs: ovn-controller binds them, and they cost the kernel nothing."""
    operations = []
    for n, port in enumerate(ports):
        interface = {
            "name": f"cycle{n}",
            "type": "patch",
            "options": {"peer": f"cycle{n ^ 1}"},
            "external_ids": {"iface-id": port.name},
        }
        operations += [
            {"op": "insert", "table": "Interface", "uuid-name": f"i{n}", "row": encode(interface)},
            {
                "op": "insert",
                "table": "Port",
                "uuid-name": f"p{n}",
                "row": {"name": f"cycle{n}", "interfaces": ["named-uuid", f"i{n}"]},
            },
        ]
    rows = [["named-uuid", f"p{n}"] for n in range(len(ports))]
    results = host.ovsdb.transact(*operations, change_bridge("insert", rows))
    return [result["uuid"] for result in results[1:-1:2]]


def change_bridge(verb, rows):
    return {
        "op": "mutate",
        "table": "Bridge",
        "where": [["name", "==", "br-int"]],
        "mutations": [["ports", verb, ["set", rows]]],
    }


def usage(agent):
    """The helper is apart: its pool of threads fills, and its garbage waits, at their own pace."""
    everyone = agent.processes()
    ours = [*agent.proxies(), *(each for each in everyone if each.pid == agent.pid)]
    helper = [each for each in everyone if each.parent == agent.pid]
    return {
        "memory in MiB": sum(map(own_memory_mib, ours)),
        "helper's memory in MiB": sum(map(own_memory_mib, helper)),
        "descriptors": sum(len(each.descriptors()) for each in ours + helper),
        "threads": sum(int(each.status["Threads"]) for each in ours),
        "processes": len(everyone),
    }


def own_memory_mib(process):
    return int(process.status["RssAnon"].split()[0]) / 1024


@pytest.mark.usefixtures("ovn_datapath")
def test_memory_descriptors_and_threads_are_flat_over_1000_plugs(cloud, host, agent, guest):
    def cycle():
        """New ports come and go, on a network that stays and on three that are new."""
        networks = [guest.port.network, *(cloud.add_network() for _ in range(3))]
        ports = [
            Port([networks[n % 4].cidr(20 + n)], networks[n % 4], secure=False)
            for n in range(PLUGS_AT_ONCE)
        ]
        cloud.add_ports(*ports)
        rows = plug_without_devices(host, ports)
        wait(lambda: len(listed(agent)) == len(ports) + 1, "all to be listed")
        assert guest.get().instance == guest.instance
        host.ovsdb.transact(change_bridge("delete", rows))
        cloud.nbctl(
            *(word for port in ports for word in ("--", "lsp-del", port.name)),
            *(word for each in networks[1:] for word in ("--", "ls-del", each.switch)),
        )
        wait(lambda: len(listed(agent)) == len(host.namespaces()) == 1, "all to be gone")
        wait(lambda: len(agent.status()["attachments"]) == 1, "the networks to be torn down")

    serve(agent, guest)
    for _ in range(2):
        cycle()
    before = usage(agent)
    for _ in range(1000 // PLUGS_AT_ONCE):
        cycle()
    slack = {
        "memory in MiB": 1.25,
        "helper's memory in MiB": 4,
        "descriptors": 4,
        "threads": 6,  # a pool keeps as many as were ever busy at once; a leak adds 10 or more
        "processes": 0,
    }

    def growth():
        return {
            what: now - before[what]
            for what, now in usage(agent).items()
            if now > before[what] + slack[what]
        }

    samples = []  # one is enough: the next may catch the helper at work again
    with contextlib.suppress(SandboxError):
        wait(lambda: samples.append(growth()) or not samples[-1], "passing use to end", 10)
    assert not samples[-1]
