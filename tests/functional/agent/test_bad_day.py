"""A host in trouble: the agent goes on, or is started again, and says what is wrong."""

import ctypes
import os
import signal
import socket

import pytest

from ovn_metadata.errors import Error
from ovn_metadata.sandbox.machine import TIMEOUT_S, wait
from ovn_metadata.system import control
from tests.functional.checks import serve
from tests.functional.traffic import SteadyRequests
from tests.sandbox.processes import read


@pytest.fixture
def guest(cloud):
    return cloud.add_guest(cloud.add_network())


def troubles(agent):
    return {condition["kind"] for condition in agent.status()["conditions"]}


def test_a_stopped_proxy_and_helper_are_replaced_and_no_request_fails(cloud, agent, guest):
    serve(agent, guest)
    before = agent.status()
    stopped = [read(before[each]["pid"]) for each in ("proxy", "helper")]
    with SteadyRequests(guest, timeout_s=60):
        for process in stopped:
            os.kill(process.pid, signal.SIGSTOP)
        seen = set()  # the proxy may be replaced just as the helper is missed
        wait(lambda: seen.update(troubles(agent)) or len(seen) > 1, "both to be missed")
        assert seen == {"proxy_hung", "helper_hung"}
        wait(lambda: not any(process.is_alive() for process in stopped), "both to be ended")
    cloud.add_guest(cloud.add_network()).wait_served()
    wait(lambda: not troubles(agent), "all to be well")
    assert agent.status()["helper"]["restarts"] == 1
    assert agent.status()["proxy"]["restarts"] == 1


@pytest.mark.parametrize(
    "fault, cause", [("mount -o remount,ro,bind .", "read-only"), ("cat /dev/zero >f || :", "full")]
)
def test_without_a_disk_guests_are_served_and_revoked(cloud, host, agent, guest, fault, cause):
    disk = agent.state_path
    host.run(f"mount -t tmpfs -o size=1m tmpfs {disk}")
    leaving = cloud.add_guest(guest.port.network, 11)
    serve(agent, guest, leaving)
    with SteadyRequests(guest):
        host.run(f"mount --bind {disk} {disk}; cd {disk}; {fault}")
        host.unplug(leaving)
        wait(lambda: leaving.instance not in agent.listed(), "its revocation")
    status = agent.tool("status")
    assert status.returncode == 1 and f"its file system is {cause}" in status.stdout


def test_a_second_agent_is_refused_whatever_its_state_path(host, agent, guest):
    serve(agent, guest)
    second = host.attempt([*agent.command, "--state_path", host.directory / "elsewhere"])
    assert second.returncode == 1 and f"pid {agent.pid}" in second.stderr, second.stderr
    assert guest.get().instance == guest.instance


@pytest.mark.parametrize("option", ["state_path", "log_dir", "metadata_proxy_socket"])
def test_a_directory_that_is_not_mounted_yet_is_no_reason_to_give_up(host, agent, option):
    host.run("mkdir /run/late; mount -t tmpfs -o ro tmpfs /run/late")
    agent.start({option: "/run/late/there"})
    assert agent.process.wait(TIMEOUT_S) == 1
    assert len(agent.log().splitlines()) == 1


def test_the_control_socket_outlasts_a_lack_of_descriptors(agent, guest):
    serve(agent, guest)
    with agent.out_of_descriptors(), pytest.raises(Error):
        for _ in range(2):  # a waiting `accept` has one descriptor in hand
            control.ask(agent.state.agent_control, "status", 0.5)
    assert agent.status()["pid"] == agent.pid
    guest.wait_served()


def test_sighup_is_safe_from_the_start(agent, guest):
    def blocks_it():
        return int(read(agent.pid).status["SigBlk"], 16) & 1 << signal.SIGHUP - 1

    def is_served_though_hung_up_on():
        for process in agent.proxies():
            os.kill(process.pid, signal.SIGHUP)
        agent.send_signal(signal.SIGHUP)
        return guest.probe().instance == guest.instance

    agent.start()
    wait(blocks_it, "Python to reach our code")
    agent.wait_for(is_served_though_hung_up_on, "the guest to be served")
    assert agent.status()["proxy"]["restarts"] == 0


def test_sigterm_ends_it_whichever_thread_gets_the_signal(agent, guest):
    serve(agent, guest)
    other = max(map(int, os.listdir(f"/proc/{agent.pid}/task")[:3]))
    assert other != agent.pid and not ctypes.CDLL(None).tgkill(agent.pid, other, signal.SIGTERM)
    assert agent.process.wait(TIMEOUT_S) == 0


def test_a_reload_that_is_refused_changes_nothing_and_says_so(host, agent, guest):
    serve(agent, guest)
    (host.directory / "logging.conf").write_text("[loggers]")
    for wrong, cause in [
        ({"metadata.backend": "local", "nova_metadata_port": 1}, "takes a restart"),
        ({"log_config_append": host.directory / "logging.conf", "nova_metadata_port": 1}, "logg"),
    ]:
        before = dict(agent.settings)
        agent.configure(wrong)
        done = agent.tool("reload")
        assert done.returncode == 1 and cause in done.stderr
        path = f"/{len(cause)}"
        assert guest.get(path).instance == guest.instance
        agent.wait_for_log(f"path='{path}'")
        assert troubles(agent) == {"reload_refused"}
        agent.settings = before
    assert agent.tool("reload").returncode == 0 and not troubles(agent)


def test_systemd_hears_of_the_guests_as_long_as_the_loop_runs(agent, guest):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind("/run/notify")
        systemd.settimeout(TIMEOUT_S)
        agent.command = ["env", "NOTIFY_SOCKET=/run/notify", *agent.command]
        serve(agent, guest)
        assert systemd.recv(4096) == b"READY=1"
        wait(lambda: systemd.recv(4096) == b"WATCHDOG=1\nSTATUS=1 guest on 1 network", "a status")
