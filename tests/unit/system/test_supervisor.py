import queue
import subprocess

import pytest

from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import conditions
from ovn_metadata.system.supervisor import Supervisor

TIMEOUT_S = 20


class Cats:
    """Real processes, which answer pings until a test says otherwise."""

    def __init__(self):
        self.children, self.silent, self.failures, self.pings = [], set(), [], 0
        self.replaced = queue.SimpleQueue()
        self.supervisor = Supervisor("cat", self.ping, self.replace, every_s=0.01)

    def ping(self, pids):
        self.pings += 1
        if None in self.silent:
            raise OSError("cannot tell")
        return self.silent

    def replace(self, pid, is_hung):
        if self.failures:
            raise self.failures[0]
        self.children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
        self.supervisor.follow(self.children[-1].pid)
        self.replaced.put((pid, is_hung))


@pytest.fixture
def cats():
    (cats := Cats()).supervisor.start()
    assert cats.replaced.get(timeout=TIMEOUT_S) == (0, False)
    yield cats
    cats.supervisor.close()
    for child in cats.children:
        child.communicate()


def test_a_process_that_ends_is_replaced(cats):
    cats.children[0].kill()
    assert cats.replaced.get(timeout=TIMEOUT_S) == (cats.children[0].pid, False)


def test_one_that_hangs_is_reported_and_replaced(cats, caplog):
    cats.silent.add(cats.children[0].pid)
    assert cats.replaced.get(timeout=TIMEOUT_S) == (cats.children[0].pid, True)
    assert "the cat does not answer, and will be replaced" in caplog.text
    wait(lambda: "cat_hung" not in conditions.kinds(), "the condition to end")


def test_any_error_in_replacing_is_a_condition_and_is_retried(cats):
    cats.failures.append(KeyError("from the helper"))
    cats.children[0].kill()
    wait(lambda: "cannot be started again" in str(conditions.status()), "the condition")
    cats.failures.clear()
    assert cats.replaced.get(timeout=TIMEOUT_S) == (cats.children[0].pid, False)
    wait(lambda: "cat_hung" not in conditions.kinds(), "the condition to end")


def test_nothing_is_replaced_that_cannot_be_pinged_or_was_forgotten(cats):
    cats.silent.update([None, cats.children[0].pid])
    before = cats.pings
    wait(lambda: cats.pings > before + 10, "more pings than one may miss")
    cats.supervisor.forget(cats.children[0].pid)
    cats.children[0].communicate()
    with pytest.raises(queue.Empty):
        cats.replaced.get(timeout=0.2)
