"""The supervision of haproxies. Sleeping processes stand in for them, and a fake for the helper."""

import queue
import subprocess

import pytest

from ovn_metadata.config import reading
from ovn_metadata.errors import HostError
from ovn_metadata.host.haproxy import haproxies, haproxy_process

NETWORK = "0b0c7c5e-6f0a-4c47-9d1b-1f2a3b4c5d6e"
NAMESPACE = f"ovnmeta-{NETWORK}"


class Helper:
    def __init__(self):
        self.children, self.digests = {}, {}
        self.hung, self.stops, self.told, self.answers = set(), [], [], True

    def running(self):
        return {pid for pid, child in self.children.items() if child.poll() is None}

    def find_haproxies(self):
        return [(pid, NAMESPACE, self.digests[pid]) for pid in self.running()], []

    def start_haproxy(self, namespace, scope, digest):
        child = subprocess.Popen(["sleep", "60"])
        self.children[child.pid], self.digests[child.pid] = child, digest
        return child.pid

    def ask_haproxy(self, namespace, guests=None):
        if not self.answers:
            raise HostError("haproxy does not answer")
        if guests:
            self.told.append((set(guests[1]), guests[2]))

    def silent_haproxies(self, processes, timeout_s):
        return self.hung

    def stop_haproxies(self, pids, how):
        for pid in pids[NAMESPACE]:
            self.stops.append((pid, how))
            if how != "drain":
                self.kill(pid)

    def kill(self, pid):
        self.children[pid].kill()
        self.children[pid].wait()


@pytest.fixture
def helper(monkeypatch):
    helper = Helper()
    for name in filter(lambda name: "haprox" in name, vars(Helper)):
        monkeypatch.setattr(haproxy_process, name, getattr(helper, name))
    monkeypatch.setattr(haproxies, "PING_INTERVAL_S", 0.02)
    monkeypatch.setattr(haproxies, "_all", [])
    yield helper
    for each in haproxies._all:
        each._supervisor.close()
    for pid in helper.running():
        helper.kill(pid)


@pytest.fixture
def exits():
    return queue.SimpleQueue()


@pytest.fixture
def new_agent(tmp_path, helper, exits):
    (path := tmp_path / "agent.conf").write_text(f"[DEFAULT]\nstate_path = {tmp_path}\n")
    config = reading.load([f"--config-file={path}"])
    config.state.shared.mkdir(parents=True)

    def make():
        made = haproxies.Haproxies(config, NAMESPACE.__eq__, exits.put)
        made.resync()
        return made

    return make


def ensure(agent):
    is_new = agent.start(NAMESPACE, NETWORK)
    agent.confirm(NAMESPACE)
    return is_new


def test_the_right_one_is_kept_also_by_the_next_agent_and_stop_leaves_nothing(helper, new_agent):
    first = new_agent()
    assert ensure(first) and not ensure(first)
    second = new_agent()
    assert not ensure(second)
    assert len(helper.running()) == 1 and second.resync() == {NAMESPACE}
    second.stop(NAMESPACE)
    assert not helper.running() and not second.resync() and not second.is_running(NAMESPACE)


def test_another_agents_is_drained_only_once_its_successor_answers(helper, new_agent):
    theirs = helper.start_haproxy(NAMESPACE, NETWORK, "")
    agent, helper.answers = new_agent(), False
    with pytest.raises(HostError, match="does not answer"):
        ensure(agent)
    assert helper.running() == {theirs} and (theirs, "drain") not in helper.stops
    helper.answers = True
    assert ensure(agent) and helper.stops[-1] == (theirs, "drain")


@pytest.mark.parametrize("hangs", [False, True])
def test_one_that_ends_or_hangs_is_reported_and_replaced(helper, new_agent, exits, hangs):
    ensure(agent := new_agent())
    [pid] = helper.running()
    (helper.hung.add if hangs else helper.kill)(pid)
    assert exits.get(timeout=10) == NAMESPACE
    assert helper.stops == [(pid, "replace")] * hangs and not agent.is_running(NAMESPACE)
    assert ensure(agent) and len(helper.running()) == 1


def test_it_is_told_only_of_changed_guests_unless_it_may_have_missed_some(helper, new_agent):
    ensure(agent := new_agent())
    for guests in (["a", "b"], ["a", "b"], ["b", "c"]):
        agent.set_guests(NAMESPACE, guests)
    helper.answers = False
    with pytest.raises(HostError):
        agent.set_guests(NAMESPACE, ["d"])
    helper.answers = True
    agent.set_guests(NAMESPACE, ["b", "c"])
    assert helper.told == [({"a", "b"}, None), ({"c"}, ["a"]), ({"b", "c"}, None)]
