"""The proxy's supervision, with a few lines of Python in the place of the helper and the proxy."""

import dataclasses
import functools
import os
import signal
import stat
import subprocess
import sys

import pytest

from ovn_metadata.agent import proxy_process
from ovn_metadata.config import reading
from ovn_metadata.errors import HostError
from ovn_metadata.host import processes
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import unix_socket

# It answers a ping with its secret, as if that were a condition.
PROXY = """
import socket
from ovn_metadata.proxy.settings import Settings
channel = socket.socket(fileno=0)
socket.recv_fds(channel, 1, 16)
for line in channel.makefile("rb"):
    if line == b"?\\n":
        channel.sendall(b"[1]\\nnot json\\n!" + secret.encode() + b"\\n")
    else:
        secret = Settings.decode(line).secret
"""


@pytest.fixture
def config(tmp_path):
    config = reading.load(["--config-file", os.devnull, "--state_path", str(tmp_path)])
    return dataclasses.replace(config, shared_secret="first")


@pytest.fixture
def errors():
    return []


@pytest.fixture
def proxy(config, errors, monkeypatch):
    children = {}

    def start_proxy(hung_pid):
        if errors:
            raise errors.pop()
        if hung_pid:
            children[hung_pid].kill()
        with unix_socket.connect(config.state.proxy_launch, 5) as channel:
            channel.setblocking(True)
            child = subprocess.Popen([sys.executable, "-c", PROXY], stdin=channel)
        children[child.pid] = child
        return child.pid

    monkeypatch.setattr(processes, "start_proxy", start_proxy)
    quick = functools.partial(proxy_process.Supervisor, every_s=0.05, misses=(20, 40))
    monkeypatch.setattr(proxy_process, "Supervisor", quick)
    (proxy := proxy_process.ProxyProcess(config, Settings.of(config), [])).start()
    wait(lambda: proxy.conditions == ["first"], "the first pong")
    yield proxy
    proxy.stop()
    for child in children.values():
        child.wait(20)


def wait_for_successor(proxy, pid, secret="first"):
    wait(lambda: proxy.pid != pid and proxy.conditions == [secret], "another proxy")
    assert proxy.restarts == 1


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_successor_has_the_settings_of_the_last_reload(proxy, config, how):
    proxy.reconfigure(Settings.of(dataclasses.replace(config, shared_secret="second")))
    wait(lambda: proxy.conditions == ["second"], "the new settings")
    os.kill(pid := proxy.pid, how)
    wait_for_successor(proxy, pid, "second")


def test_errors_from_the_helper_are_outlasted(proxy, errors):
    errors += [HostError("no"), RuntimeError("privsep"), BrokenPipeError()]
    os.kill(pid := proxy.pid, signal.SIGKILL)
    wait_for_successor(proxy, pid)


def test_the_connection_of_a_failed_start_is_not_taken_for_the_next_proxys(proxy, config):
    unix_socket.connect(config.state.proxy_launch, 5).close()
    os.kill(pid := proxy.pid, signal.SIGKILL)
    wait_for_successor(proxy, pid)


def test_a_deleted_socket_comes_back(proxy, config):
    pid = proxy.pid
    config.proxy_socket.unlink()
    wait_for_successor(proxy, pid)
    assert config.proxy_socket.is_socket()


@pytest.mark.parametrize("group", ["", "4321"])
def test_by_deduction_no_stranger_may_write_to_the_socket(config, group):
    config = dataclasses.replace(config, proxy_user="4321", proxy_group=group)
    proxy_process.ProxyProcess(config, Settings.of(config), [])
    assert stat.S_IMODE(config.proxy_socket.stat().st_mode) == 0o660
