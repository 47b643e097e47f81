"""On a bad day `status` exits 1 and names the cause, and a metric that has an alert shows it."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

import ovn_metadata
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import unix_socket
from tests.functional.reports import explain, hop, report, scrape, wait_fine

METRICS = "192.0.2.7:9469"


def assert_names(agent, cause):
    def names_it():
        status, found = report(agent, "status")
        print(found["problems"])
        return status == 1 and any(cause in problem for problem in found["problems"])

    wait(names_it, f"status to say {cause!r}")


def assert_shows(*metric):
    wait(lambda: scrape(METRICS).get(metric), f"the metric {metric}")


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    yield
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


@pytest.fixture
def guest(cloud, agent):
    agent.configure({"metadata.metrics_listen": METRICS})
    return cloud.add_guest(cloud.add_network())


def test_troubles_of_the_agents_surroundings(cloud, host, agent, guest):
    disk, log = agent.state_path, host.directory / "log" / "agent"
    host.run(f"mkdir {log.parent}; mount -t tmpfs -o size=64k tmpfs {log.parent}")
    agent.start({"log_file": log})
    guest.wait_served()
    assert_names(agent, "metrics_listen: cannot listen on 192.0.2.7")
    host.run("ip address add 192.0.2.7/32 dev lo")
    wait_fine(agent)
    assert not [name for name, *_ in scrape(METRICS) if name == "conditions"]

    host.run(f"mount --bind {disk} {disk}; mount -o remount,ro,bind {disk}")
    assert_names(agent, "read-only")
    assert_shows("conditions", "state_directory")
    host.run(f"umount {disk}")

    agent.config_path.write_text("[DEFAULT\n")
    agent.send_signal(signal.SIGHUP)
    assert_shows("conditions", "reload_refused")
    assert_names(agent, "the last reload was refused")
    agent.send_signal(signal.SIGHUP)
    wait_fine(agent)

    agent.configure({"state_path": host.directory / "elsewhere"})
    assert_names(agent, f"but on {disk}")
    agent.configure({"state_path": disk})

    with agent.out_of_descriptors(), contextlib.ExitStack() as idle:
        for _ in range(3):  # these take any descriptor that is free below the limit
            idle.enter_context(unix_socket.connect(agent.state.agent_control, 1))
        assert_names(agent, "run out of file descriptors")

    nameless = cloud.add_guest(cloud.add_network(), instance="")
    assert_names(agent, "not served: it has no neutron:device_id")
    assert_shows("guests", "namespace", "refused")
    late = agent.tool("wait", nameless.port.name, "--timeout=0")
    assert late.returncode == 1 and "does not serve it: it has no neutron:device_id" in late.stderr

    host.run(f"cat /dev/zero >{log}.more || :")
    wait(lambda: guest.get() and scrape(METRICS)["log_lines_dropped_total",], "a full log")
    assert_names(agent, "the log cannot be written")
    assert_shows("conditions", "log_blocked")


def test_a_stopped_process_is_named_at_once(host, agent, guest):
    def problems():
        status, found = report(agent, "status")
        assert status == 1
        return " ".join(found["problems"])

    host.run("ip address add 192.0.2.7/32 dev lo")
    agent.start()
    guest.wait_served()
    wait_fine(agent)
    (haproxy,), running = agent.haproxies(), agent.status()
    with stopped(haproxy.pid):
        # On a slow machine the agent may have replaced it before `status` asks.
        _, found = report(agent, "status")
        assert (
            f"haproxy {haproxy.pid}" in str(found["problems"])
            or found["agent"]["repairs"]["namespace"]
        )
    with stopped(running["helper"]["pid"]):
        assert "the helper does not answer" in problems()
        assert_shows("helper_restarts_total")
    wait_fine(agent)
    with stopped(running["proxy"]["pid"]):
        assert "the proxy does not answer" in problems()


def test_an_outage_and_who_waits_for_its_end(cloud, host, agent, nova, guest):
    host.run("ip address add 192.0.2.7/32 dev lo")
    agent.start()
    booting = cloud.add_guest(guest.port.network, 11)
    guest.wait_served()
    booting.wait_served(path="/other")
    nova.stop()
    assert "age" in guest.get().headers
    assert booting.get("/openstack").status == 200
    with ThreadPoolExecutor(1) as pool:
        held = pool.submit(booting.get)
        assert_shows("boots_waiting")
        status, found = report(agent, "status")
        assert status == 1 and "has been failing since" in str(found["problems"])
        assert found["backend"]["failing_since"]
        assert [boot["instance"] for boot in found["backend"]["waiting"]] == [booting.instance]
        assert booting.instance in hop(explain(agent, booting.ip), "outage")["detail"]
        assert booting.instance not in hop(explain(agent, guest.ip), "outage")["detail"]
        metrics = scrape(METRICS)
        for name in ["backend_failing", "boots_held_total", "stale_answers_total"]:
            assert metrics[name,] == 1, name
        assert metrics["boots_given_up_total",] == metrics["backend_queue",] == 0
        nova.start()
        assert held.result().instance == booting.instance
    wait_fine(agent)
    assert not scrape(METRICS)["backend_failing",]


def test_the_fleet_is_shown_from_the_southbound_alone(cloud, host, agent):
    agent.start()
    wait(lambda: report(agent, "status", "--fleet")[1]["hosts"][0]["version"], "its version")
    wait(lambda: report(agent, "status", "--fleet")[0] == 0, "a fine fleet")
    agent.stop()
    status, found = report(agent, "status", "--fleet")
    [row] = found["hosts"]
    assert (status, row["chassis"], row["version"]) == (1, host.chassis, ovn_metadata.__version__)
    assert row["problems"][0] in agent.tool("status", "--fleet").stdout
