import os
import queue
import threading

import pytest

from ovn_metadata.system import watcher

TIMEOUT_S = 20


def test_wakes_during_a_run_cause_one_more_and_never_two_at_once():
    began, go_on = queue.SimpleQueue(), threading.Semaphore(0)

    def job():
        began.put(1)
        go_on.acquire()

    (task := watcher.Task(job)).wake()
    began.get(timeout=TIMEOUT_S)
    for _ in range(5):
        task.wake()
    assert began.empty()
    go_on.release(10)
    began.get(timeout=TIMEOUT_S)
    with pytest.raises(queue.Empty):
        began.get(timeout=0.1)


def test_a_job_runs_again_after_the_pause_that_it_returns():
    pauses, done = [None, 0.01, 0], threading.Event()

    def job():
        if len(pauses) == 1:
            done.set()
        return pauses.pop()

    watcher.Task(job).wake()
    assert done.wait(TIMEOUT_S)


def test_the_earliest_of_several_timers_counts():
    task = watcher.Task((done := threading.Event()).set)
    for after_s in (3000, 0.01, 3000):
        task.wake(after_s)
    assert done.wait(TIMEOUT_S)


def test_a_descriptor_is_followed_until_it_is_drained_and_not_after_closing():
    (reading, writing), got = os.pipe(), queue.SimpleQueue()
    (task := watcher.Task(lambda: got.put(os.read(reading, 1)))).follow(reading)
    os.write(writing, b"ab")
    assert [got.get(timeout=TIMEOUT_S) for _ in range(2)] == [b"a", b"b"]
    task.follow(reading)
    task.unfollow(writing)
    task.close()
    os.write(writing, b"c")
    assert os.read(reading, 1) == b"c"


def test_jobs_that_block_hold_up_no_other():
    everyone = threading.Barrier(20)
    futures = [watcher.Pool().submit(everyone.wait, TIMEOUT_S) for _ in range(20)]
    assert sorted(each.result(TIMEOUT_S) for each in futures) == list(range(20))


def test_the_pool_hands_back_an_error():
    assert isinstance(watcher.Pool().submit(int, "x").exception(TIMEOUT_S), ValueError)


def test_a_task_of_an_earlier_sandbox_leaves_the_next_one_s_pool_alone():
    ran = queue.SimpleQueue()
    (task := watcher.Task(lambda: ran.put(1))).wake()
    ran.get(timeout=TIMEOUT_S)
    watcher._create.cache_clear()
    task.wake()
    ran.get(timeout=TIMEOUT_S)
    assert watcher._create.cache_info().currsize == 0
