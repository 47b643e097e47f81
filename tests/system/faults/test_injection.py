"""Each process is frozen, killed and starved in turn, while a port changes hands.

FAULT_SEED chooses another order, and other moments.
"""

import contextlib
import itertools
import os
import random
import signal
import subprocess
import threading
import time

import pytest

from ovn_metadata.host.processes import HELPER_NAME as HELPER
from ovn_metadata.proxy.stages.identify import SYNCED_FOR_S
from ovn_metadata.sandbox.machine import wait
from tests.functional import rigs
from tests.sandbox import processes

SEED = int(os.environ.get("FAULT_SEED", 1))
BOOT_S = 1.1 * SYNCED_FOR_S  # no guest boots sooner after the last one has gone
RECOVERY_S = 90

RIGS = {
    name: make
    for name, make in rigs.discover().items()
    if not name.endswith(("-vepa", "-private", "-passthru"))
}


def named(name):
    return lambda agent: [each.pid for each in agent.processes() if each.name == name]


PROCESSES = {
    "agent": lambda agent: [agent.pid],
    "helper": named(HELPER.decode()),
    "proxy": lambda agent: [each.pid for each in agent.proxies()],
    "haproxy": named("haproxy"),
}


@contextlib.contextmanager
def freeze(pid):
    os.kill(pid, signal.SIGSTOP)
    yield
    with contextlib.suppress(ProcessLookupError):  # it has been replaced
        os.kill(pid, signal.SIGCONT)


@contextlib.contextmanager
def kill(pid):
    os.kill(pid, signal.SIGKILL)
    yield


@contextlib.contextmanager
def starve(pid):
    """Of descriptors: it can open no file, and make or accept no connection."""
    owner = os.stat(f"/proc/{pid}")

    def prlimit(*arguments):  # as its own user, since root in a container may lack the right
        return subprocess.run(
            ["prlimit", f"--pid={pid}", *arguments],
            user=owner.st_uid,
            group=owner.st_gid,
            capture_output=True,
            text=True,
        )

    before = prlimit("--nofile", "--output=SOFT", "--noheadings").stdout.strip()
    done = prlimit("--nofile=0:")
    assert not done.returncode or not processes.read(pid), done.stderr
    yield
    prlimit(f"--nofile={before}:")


class Asker(threading.Thread):
    """Asks without pause, and notes each answer for one who did not own the port meanwhile."""

    def __init__(self, guest, timeout_s):
        super().__init__(daemon=True)
        self.guest, self.timeout_s = guest, timeout_s
        self.wrong, self.finished, self.ended = [], 0, threading.Event()
        self.start()

    def run(self):
        while not self.ended.wait(0.05):
            owner = self.guest.instance
            named = self.guest.probe(timeout_s=self.timeout_s).instance
            if named not in (None, owner, self.guest.instance):
                self.wrong.append(f"{owner} was answered as {named}")
            self.finished += 1

    def wait_for_a_whole_request(self):
        target = self.finished + 2
        wait(lambda: self.finished >= target, "a request to end")


@pytest.mark.timeout(900)
@pytest.mark.parametrize("datapath", RIGS)
def test_no_reply_ever_names_a_previous_owner(request, sealed, agent, datapath):
    chance = random.Random(f"{SEED} {datapath}")
    rounds = list(itertools.product(PROCESSES, [freeze, kill, starve]))
    chance.shuffle(rounds)
    rig = RIGS[datapath](request)
    guest, neighbour = rig.serve(10, 11)
    # The patient ones have requests waiting at the moment when a process comes back.
    askers = [Asker(each, timeout_s) for each in (guest, neighbour) for timeout_s in (0.3, 10)]
    try:
        for process, fault in rounds:
            print(fault.__name__, "the", process)
            pids = wait(lambda process=process: PROCESSES[process](agent), f"a {process}")
            with contextlib.ExitStack() as faults:
                time.sleep(chance.uniform(0, 0.5))
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                        faults.enter_context(fault(pid))
                rig.hand_over(guest, BOOT_S)
                askers[0].wait_for_a_whole_request()
            for each in (guest, neighbour):
                wait(lambda each=each: is_served(agent, each), "service to return", RECOVERY_S)
            assert [asker.wrong for asker in askers] == [[]] * len(askers)
    finally:
        for asker in askers:
            asker.ended.set()
        for asker in askers:
            asker.join()
    rig.close()


def is_served(agent, guest):
    if not agent.is_running():  # as the unit does
        assert agent.process.returncode != 2
        agent.start()
    named = guest.probe(timeout_s=1).instance
    assert named in (None, guest.instance)
    return named
