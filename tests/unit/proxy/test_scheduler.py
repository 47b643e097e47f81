"""What the backend gets to see of a storm, and in which order, through all the stages."""

import threading
import time

from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Key
from ovn_metadata.proxy import boot, probe
from ovn_metadata.proxy.stages import forward, limits
from ovn_metadata.sandbox.machine import wait
from ovn_metadata.system import conditions
from tests.unit.proxy.rig import (
    CRAWL,
    DOCUMENTS,
    LIST,
    META,
    NETWORK,
    NEW,
    OLD,
    OTHER,
    REFUSES,
    SILENCE,
    V4,
)


def add_guests(rig, count):
    keys = [Key(NETWORK, f"10.0.1.{number}") for number in range(count)]
    rig.proxy.table({V4: "vm"} | {key: f"vm{number}" for number, key in enumerate(keys)})
    return keys


def wait_for_queue(rig, length):
    wait(lambda: rig.status("queue")["waiting"] == length, f"a queue of {length}")


def test_the_queue_gives_an_instance_half_and_a_new_one_the_next_place(rig):
    rig.configure(concurrency=4)
    third = Key(NETWORK, "10.0.0.7")
    rig.proxy.table({V4: "vm", OTHER: "other", third: "third"})
    rig.trouble["*"] = SILENCE
    replies = [rig.start("/first")]
    wait(lambda: rig.asked, "the first request")
    replies += [rig.start("/a") for _ in range(9)]
    wait(lambda: rig.status("queue") == {"places": 4, "busy": 2, "waiting": 8}, "half the places")
    replies += [rig.start("/a", key=OTHER) for _ in range(10)]
    wait(lambda: rig.status("queue")["waiting"] == 16, "all the places")
    replies.append(rig.start("/new", key=third))
    wait(lambda: rig.status("queue")["waiting"] == 17, "the third to wait")
    rig.trouble["/first"] = None
    wait(lambda: len(rig.asked) == 5, "the next request")
    assert (rig.asked[4], rig.busy) == ("/new", {"vm": 1, "other": 2, "third": 1})
    rig.trouble.clear()
    assert {reply.result().status_code for reply in replies} == {200}
    assert rig.status("queue") == {"places": 4, "busy": 0, "waiting": 0}


def test_those_in_the_queue_learn_at_once_that_the_backend_is_unreachable(rig):
    rig.configure(concurrency=1)
    rig.trouble["*"] = SILENCE
    replies = [rig.start("/a") for _ in range(5)]
    wait(lambda: rig.status("queue")["waiting"] == 4, "a queue")
    rig.trouble["*"] = REFUSES
    assert ([reply.result().status_code for reply in replies], rig.asked) == ([503] * 5, ["/a"])


def test_a_place_stays_taken_after_its_guest_has_given_up(rig):
    rig.configure(concurrency=1, timeout_s=0.1)
    rig.trouble["*"] = SILENCE
    assert [rig.get("/a", key=key).status_code for key in (V4, OTHER)] == [504, 504]
    assert rig.proxy.app.probe(probe._NO_INSTANCE)["status"] == 504
    assert (rig.callers, rig.status("queue")) == (["vm"], {"places": 1, "busy": 1, "waiting": 0})


def test_a_queue_that_outlasts_the_wait_costs_no_boot_a_document_or_a_repeat(rig, monkeypatch):
    monkeypatch.setattr(forward, "LONGEST_SILENCE_S", 0)
    rig.configure(concurrency=1, wait_timeout_s=1, timeout_s=1)
    keys, ends_at = add_guests(rig, 8), time.monotonic() + 2
    rig.get("/openstack")
    rig.turns = threading.Semaphore(0)
    crawls = [
        rig.pool.submit(lambda key=key: {rig.get(path, OLD, key).status_code for path in CRAWL[2:]})
        for key in keys
    ]
    while time.monotonic() < ends_at:
        rig.turns.release()
        time.sleep(0.05)
    assert not all(crawl.done() for crawl in crawls)
    rig.turns.release(1000)
    assert [crawl.result() for crawl in crawls] == [{200}] * 8
    assert sorted(rig.asked[1:]) == sorted(CRAWL[2:] * 8)


def test_the_oldest_boot_takes_turns_with_running_guests_and_nothing_is_read_ahead(rig):
    rig.configure(concurrency=1)
    first, second = add_guests(rig, 2)
    rig.get("/openstack")
    rig.turns = threading.Semaphore(0)
    rig.start("/running")
    wait(lambda: "/running" in rig.asked, "the place to be taken")
    assert [rig.get("/openstack", NEW, key).body for key in (first, second)] == [LIST, LIST]
    for length, request in enumerate([(META, NEW, second), (META, NEW, first), ["/a"], ["/b"]], 1):
        rig.start(*request)
        wait_for_queue(rig, length)
    rig.turns.release(4)
    wait(lambda: len(rig.callers) == 6, "four more calls")
    assert rig.callers[2:] in (["vm", "vm0", "vm", "vm0"], ["vm", "vm0", "vm", "vm1"])
    assert set(rig.asked[2:]) <= {"/a", "/b", META, DOCUMENTS[1], DOCUMENTS[4]}


def test_what_is_read_ahead_counts_towards_the_rate_limit_once(rig):
    rig.configure(rate_limit=RateLimit((4,), 600, len(CRAWL), 600, 1000))
    assert [rig.get(path, NEW).status_code for path in [*CRAWL, META]] == [200] * len(CRAWL) + [429]
    rig.configure(rate_limit=RateLimit((4,), 600, 4, 600, 1000))
    rig.get("/openstack", NEW, OTHER)
    wait(lambda: not rig.status("queue")["busy"], "the read-ahead")
    assert rig.callers.count("other") == 4 - limits.SPARE_REQUESTS


def test_a_guest_that_leaves_documents_unread_gets_no_more_read_ahead(rig):
    for _ in range(100):
        rig.get("/openstack", NEW)
        wait(lambda: not rig.status("queue")["busy"], "the read-ahead")
    assert len(rig.asked) <= 100 + boot.MOST_UNREAD


def test_a_wrong_secret_shows_with_no_request_and_ends_with_the_reload(rig, monkeypatch):
    monkeypatch.setattr(probe, "FIRST_CHECK_S", (0, 0))
    assert rig.status("signature") == "unknown"
    rig.trouble["*"] = 403
    rig.configure(secret="old")
    wait(conditions.status, "the condition")
    assert [each["kind"] for each in conditions.status()] == ["signature_refused"]
    rig.trouble = {"/": None, "*": 403}
    assert (rig.get("/").status_code, rig.status("signature")) == (200, "refused")
    rig.trouble = {"*": 404}
    rig.configure(secret="new")
    wait(lambda: rig.status("signature") == "accepted", "the next check")
    assert (conditions.status(), rig.asked) == ([], ["/openstack", "/", "/openstack"])
