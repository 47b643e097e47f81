"""Boots, last good answers and the queue, through all the stages, with a backend that we direct."""

import dataclasses
import itertools
import json
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import webob

from ovn_metadata.config import Outages
from ovn_metadata.guest_table import Barrier, Key, SyncState
from ovn_metadata.http import wire
from ovn_metadata.proxy import holding, memory
from ovn_metadata.proxy.backend import DEADLINE, BackendError, Unreachable
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stages import boots, identify, stale
from ovn_metadata.sandbox.machine import wait
from tests.unit.proxy.conftest import NETWORK, V4, V6

OLD, NEW, CURL = "Cloud-Init/22.4.2", "Cloud-Init/25.1.4", "curl/8"
OTHER = Key(NETWORK, "10.0.0.6")
LIST = b"2018-08-27\n2025-04-04\nlatest"
META, USER, VENDOR, VENDOR2, NET = DOCUMENTS = [
    f"/openstack/2018-08-27/{name}"
    for name in [
        "meta_data.json",
        "user_data",
        "vendor_data.json",
        "vendor_data2.json",
        "network_data.json",
    ]
]
EC2 = "/latest/meta-data/"
LISTINGS = {"/openstack": LIST, EC2: b"local-ipv4\nkeys/", EC2 + "keys/": b"0=my key"}
CRAWL = ["/openstack", "/openstack", *DOCUMENTS, EC2]
CRAWL += [EC2 + name for name in ("keys/", "keys/0/openssh-key", "local-ipv4")]
SILENCE = object()


class Rig:
    """`trouble` holds a status, an exception or SILENCE, by path or under "*"."""

    def __init__(self, proxy):
        self.proxy, self.trouble, self.asked, self.interims = proxy, {}, [], []
        self.busy, self.serial, self.padding = Counter(), itertools.count(), ""
        self.pool = ThreadPoolExecutor(100)
        proxy.app.context.backend = self
        proxy.table({V4: "vm", V6: "vm", OTHER: "other"})
        self.configure()

    def configure(self, timeout_s=60, **changes):
        outages = dataclasses.replace(Outages(120, 3600, 16, True), **changes)
        self.proxy.app.configure(Settings("", "", 0, None, timeout_s, "", None, outages))

    def answer(self, request, caller):
        path = request.environ["REQUEST_URI"]
        self.asked.append(path)
        self.busy[caller.instance] += 1
        try:
            while (trouble := self.trouble.get(path, self.trouble.get("*"))) is SILENCE:
                if time.monotonic() > request.environ[DEADLINE]:
                    raise BackendError(504, "no reply")
                time.sleep(0.005)
        finally:
            self.busy[caller.instance] -= 1
        if isinstance(trouble, Exception):
            raise trouble
        echo = {"caller": caller, "random_seed": next(self.serial), "padding": self.padding}
        return webob.Response(LISTINGS.get(path) or json.dumps(echo).encode(), trouble or 200)

    def get(self, path, client=CURL, key=V4, method="GET", protocol="HTTP/1.1", **headers):
        environ = {
            "REQUEST_URI": path,
            "REQUEST_METHOD": method,
            "SERVER_PROTOCOL": protocol,
            "server.send_continue": lambda: self.interims.append(path),
        }
        headers |= {wire.SCOPE: key.scope, wire.SOURCE: key.address, "User-Agent": client}
        return webob.Request.blank(path, environ, headers=headers).get_response(self.proxy.app)

    def start(self, *arguments, **options):
        return self.pool.submit(self.get, *arguments, **options)

    def status(self, part):
        return self.proxy.app.status()[part]


@pytest.fixture
def rig(proxy, monkeypatch):
    monkeypatch.setattr(boots, "FIRST_PAUSE_S", 0.02)
    monkeypatch.setattr(boots, "LONGEST_PAUSE_S", 0.05)
    monkeypatch.setattr(holding, "CONTINUE_EVERY_S", 0.05)
    for name in ("SLOW_S", "IDLE_S", "OTHER_CLIENTS_FRESH_S", "BORNE_SILENCE_S"):
        monkeypatch.setattr(boots, name, 600)  # so that a busy machine changes no outcome
    monkeypatch.setattr(memory, "_bodies", type(memory._bodies)())
    rig = Rig(proxy)
    yield rig
    proxy.app.context.has_agent = False
    rig.trouble.clear()
    rig.pool.shutdown()


REFUSES = Unreachable(503, "refused")


@pytest.mark.parametrize("failure", [REFUSES, 500, 429, SILENCE])
@pytest.mark.parametrize("failing", [META, USER, NET])
def test_meta_data_waits_until_the_whole_boot_is_in_hand(rig, monkeypatch, failing, failure):
    monkeypatch.setattr(boots, "SLOW_S", 0.1)
    rig.trouble[failing] = failure
    rig.get("/openstack", OLD)
    reply = rig.start(META, OLD)
    wait(lambda: [each["path"] for each in rig.status("boots")["waiting"]] == [failing], "a hold")
    wait(lambda: len(rig.interims) > 1, "interim replies")
    assert not reply.done()
    rig.trouble.clear()
    assert reply.result().status_code == 200
    rig.trouble["*"] = 500
    assert [rig.get(path, OLD).json["caller"][0] for path in (USER, NET)] == ["vm", "vm"]
    assert rig.status("boots") == {"waiting": [], "held": 1, "given_up": 0}


@pytest.mark.parametrize(("status", "expected"), [(404, 200), (403, 503), (500, 503)])
def test_of_failures_only_a_404_counts_as_user_data(rig, status, expected):
    rig.configure(wait_timeout_s=0.4)
    rig.trouble[USER] = status
    rig.get("/openstack", OLD)
    assert [rig.get(META, OLD).status_code for _ in range(3)] == [expected] * 3


@pytest.mark.parametrize(("client", "protocol"), [(CURL, "HTTP/1.1"), (OLD, "HTTP/1.0")])
def test_other_clients_get_no_interim_reply_and_wait_no_longer_than_haproxy(rig, client, protocol):
    rig.configure(timeout_s=1)
    rig.get("/openstack", client)
    rig.trouble["*"] = 500
    assert rig.get("/openstack/content/0000", client, protocol=protocol).status_code in (500, 504)
    assert not rig.interims


def test_an_old_probe_gets_the_hosts_last_list_or_else_latest(rig, monkeypatch):
    rig.trouble["*"] = REFUSES
    assert rig.get("/openstack", OLD).body == b"latest"
    rig.trouble.clear()
    rig.get("/openstack", key=OTHER)
    monkeypatch.setitem(LISTINGS, "/openstack", b"other's secret\nlatest")
    rig.get("/openstack", key=OTHER)
    rig.trouble["*"] = REFUSES
    assert rig.get("/openstack", OLD).body == LIST


@pytest.mark.parametrize("client", [NEW, "Cloud-Init/24.4.1-0ubuntu0~24.04.3"])
def test_a_cloud_init_that_waits_on_a_503_still_gets_it(rig, client):
    rig.get("/openstack")  # so the host has a list, and the guest a last good answer
    rig.trouble["*"] = 500
    assert rig.get("/openstack", client).status_code == 503
    assert rig.status("boots")["waiting"][0]["instance"] == "vm"
    for wait_timeout_s in (0.001, 0):
        rig.proxy.table({V4: "vm"}, plug_id=str(wait_timeout_s))
        rig.trouble.clear()
        rig.configure(wait_timeout_s=wait_timeout_s)
        rig.get("/openstack")
        for failure, expected in [(REFUSES, 503), (REFUSES, 503), (500, 500)]:
            rig.trouble["*"] = failure
            assert rig.get("/openstack", client).status_code == expected
            time.sleep(wait_timeout_s)


def test_a_probe_that_is_repeated_is_told_to_back_off(rig, monkeypatch):
    monkeypatch.setattr(boots, "LONGEST_PAUSE_S", 5)
    rig.trouble["*"] = REFUSES
    assert rig.get("/openstack", NEW).headers["Retry-After"] == "1"
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    pauses = {rig.get("/openstack", NEW).headers["Retry-After"] for _ in range(200)}
    assert pauses == {"3", "4", "5"}


def test_what_is_no_part_of_a_boot_is_asked_once(rig):
    rig.configure(stale_for_s=0, read_ahead=False)
    for path in CRAWL:
        rig.get(path, OLD)
    rig.trouble["*"], rig.asked = REFUSES, []
    others = [(META, OLD), ("/latest/user-data", OLD), (EC2 + "a", CURL), (META, CURL, OTHER)]
    others += [("/openstack/latest/user_data", OLD, V4, "POST")]
    assert [rig.get(*each).status_code for each in others] == [503] * 5
    assert rig.asked == [each[0] for each in others]


def test_with_no_patience_nothing_is_held_or_withheld(rig):
    rig.configure(wait_timeout_s=0, stale_for_s=0)
    rig.trouble[USER] = 500
    assert [rig.get(path, OLD).status_code for path in CRAWL[:4]] == [200, 200, 200, 500]
    rig.trouble["*"] = REFUSES
    assert rig.get("/openstack", OLD).status_code == 503


def test_a_boot_is_read_ahead_once_and_for_itself_alone(rig):
    rig.get("/openstack", NEW)
    wait(lambda: set(rig.asked) == set(CRAWL), "everything to be read")
    first = [rig.get(path, NEW) for path in CRAWL[1:]]
    assert sorted(rig.asked) == sorted(CRAWL[1:])
    assert {reply.status_code for reply in first} == {200}
    again = [rig.get(path, NEW) for path in CRAWL]
    assert sorted(rig.asked) == sorted(CRAWL[1:] * 2) and again[2].body != first[1].body


@pytest.mark.parametrize(("client", "read_ahead"), [(CURL, True), (NEW, False)])
def test_nothing_is_read_ahead_for_another_client_or_when_off(rig, client, read_ahead):
    rig.configure(read_ahead=read_ahead)
    rig.get("/openstack", client)
    rig.get(META, client)
    assert sorted(rig.asked) == ["/openstack", META, NET, USER]


def test_a_probe_over_ipv6_leaves_the_ipv4_address_right(rig):
    rig.get("/openstack", NEW, V6)
    wait(lambda: EC2 + "keys/0/openssh-key" in rig.asked, "the read-ahead")
    assert rig.get(EC2 + "local-ipv4", NEW).json["caller"][2] == V4.address


def test_a_document_that_has_lain_in_hand_is_asked_for_again(rig, monkeypatch):
    monkeypatch.setattr(boots, "OTHER_CLIENTS_FRESH_S", 0)
    rig.get("/openstack")
    rig.get(META)
    rig.padding = "new"
    assert rig.get(NET).json["padding"] == "new"


def test_documents_in_hand_count_towards_the_hosts_memory(rig, monkeypatch):
    rig.configure(read_ahead=False, stale_for_s=0, wait_timeout_s=0.4)
    rig.padding = "x" * 10_000
    monkeypatch.setattr(memory, "BYTES_IN_ALL", 45_000)
    rig.get("/openstack", OLD)
    assert rig.get(META, OLD).status_code == 200
    assert rig.get(META, OLD, OTHER).status_code == 503
    rig.proxy.table({})
    wait(lambda: rig.proxy.app.prune() or not memory._at_limit, "the documents to go")


def test_a_held_request_ends_when_its_port_changes_hands(rig):
    rig.trouble["*"] = 500
    reply = rig.start(META, OLD)
    wait(lambda: rig.interims, "a hold")
    rig.proxy.table({V4: "heir"})
    assert reply.result().status_code == 503


def test_cloud_init_waits_for_a_host_that_does_not_know_it_yet(rig):
    rig.proxy.table({}, SyncState.STARTING)
    assert [rig.get("/openstack", client).status_code for client in (OLD, NEW, CURL)] == [
        200,
        503,
        503,
    ]
    assert wire.HANG_UP in rig.get("/openstack", OLD, V6).headers
    reply, stranger = rig.start(USER, NEW), rig.start(USER, NEW, OTHER)
    wait(lambda: len(rig.interims) > 3, "interim replies")
    rig.proxy.table({V4: "vm"})
    assert (reply.result().json["caller"][0], stranger.result().status_code) == ("vm", 404)


@pytest.mark.parametrize(("owner", "expected"), [("vm", 200), ("heir", 503)])
def test_cloud_init_waits_for_a_stalled_agent_but_not_into_anothers_time(
    rig, monkeypatch, owner, expected
):
    monkeypatch.setattr(identify, "AGENT_TIMEOUT_S", 0.1)
    rig.proxy.before_syncing[Barrier.EVENTS] = lambda: False
    assert rig.get("/openstack", OLD).body == b"latest"
    reply = rig.start(USER, OLD)
    wait(lambda: len(rig.interims) > 1, "interim replies")
    rig.proxy.table({V4: owner})
    rig.interims.clear()
    wait(lambda: rig.interims or reply.done(), "another try")
    rig.proxy.before_syncing[Barrier.EVENTS] = lambda: True
    assert reply.result().status_code == expected


@pytest.mark.parametrize("failure", [REFUSES, 500, 503, SILENCE])
def test_a_last_good_answer_is_the_guests_own_and_only_for_a_failure(rig, monkeypatch, failure):
    assert "Age" not in rig.get(META).headers
    last = rig.get(META).json
    assert last["random_seed"] == 1
    monkeypatch.setattr(stale, "SILENCE_S", 0.1)
    rig.trouble["*"] = failure
    replies = [rig.get(META), rig.get(META)]
    assert all(each.json["caller"] == last["caller"] and each.age >= 0 for each in replies)
    assert len({1, *(each.json["random_seed"] for each in replies)}) == 3
    assert rig.status("stale")["served"] == 2
    rig.trouble["*"] = 500
    assert rig.get(META, key=OTHER).status_code == 500
    assert rig.get(META, **{"Cache-Control": "no-cache"}).status_code == 500


@pytest.mark.parametrize(
    "path", ["/openstack/latest/password", "/openstack//latest/p%61ssword/", VENDOR2 + "?a"]
)
def test_passwords_and_dynamic_vendor_data_are_never_kept(rig, path):
    assert rig.get(path).status_code == 200
    assert rig.status("stale")["answers"] == 0


@pytest.mark.parametrize("event", ["replugged", "changed hands", 403, 404, "aged"])
def test_last_good_answers_are_dropped(rig, event):
    rig.get("/a")
    rig.get("/b")
    if event in (403, 404):
        rig.trouble["/b"] = event
        rig.get("/b")
    elif event == "aged":
        rig.configure(stale_for_s=1e-6)
    else:
        rig.proxy.table({V4: "vm" if event == "replugged" else "heir"}, plug_id="new")
    rig.trouble["*"] = 500
    assert rig.get("/a").status_code == 500
    rig.proxy.app.prune()
    assert rig.status("stale") == {"served": 0, "answers": 0, "bytes": 0}


def test_a_guest_with_no_user_data_boots_again_from_its_last_good_answers(rig):
    rig.configure(read_ahead=False)
    rig.trouble[USER] = 404
    paths = ["/openstack", META, USER, NET]
    assert [rig.get(path, OLD).status_code for path in paths] == [200, 200, 404, 200]
    rig.trouble = {"*": REFUSES}
    assert [rig.get(path, OLD).status_code for path in paths] == [200, 200, 404, 200]
    assert rig.get(USER).status_code == 503


def test_a_guest_that_asks_for_much_pushes_out_only_its_own_answers(rig, monkeypatch):
    rig.get("/a", key=OTHER)
    rig.padding = "x" * 100_000
    for limit in (stale.BYTES_PER_INSTANCE, 300_000):
        for number in range(20):
            rig.get(f"/{number}")
        assert limit - 110_000 < rig.status("stale")["bytes"] < limit + 2000
        monkeypatch.setattr(stale, "BYTES_IN_ALL", 300_000)
    rig.trouble["*"] = 500
    assert [rig.get(*each).status_code for each in [["/0"], ["/19"], ["/a", CURL, OTHER]]] == [
        500,
        200,
        200,
    ]


def test_the_queue_gives_an_instance_half_and_a_newcomer_the_next_place(rig):
    rig.configure(concurrency=4)
    third = Key(NETWORK, "10.0.0.7")
    rig.proxy.table({V4: "vm", OTHER: "other", third: "newcomer"})
    rig.trouble["*"] = SILENCE
    replies = [rig.start("/first")]
    wait(lambda: rig.asked, "the first request")
    replies += [rig.start("/a") for _ in range(9)]
    wait(lambda: rig.status("queue") == {"places": 4, "busy": 2, "waiting": 8}, "half the places")
    replies += [rig.start("/a", key=OTHER) for _ in range(10)]
    wait(lambda: rig.status("queue")["waiting"] == 16, "all the places")
    replies.append(rig.start("/new", key=third))
    wait(lambda: rig.status("queue")["waiting"] == 17, "the newcomer to wait")
    rig.trouble["/first"] = None
    wait(lambda: len(rig.asked) == 5, "the next request")
    assert (rig.asked[4], rig.busy) == ("/new", {"vm": 1, "other": 2, "newcomer": 1})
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


def test_the_wait_in_the_queue_counts_towards_the_time_out(rig):
    rig.configure(concurrency=1)
    rig.trouble["*"], ended = SILENCE, threading.Event()
    rig.start("/a").add_done_callback(lambda _: ended.set())
    wait(lambda: rig.asked, "the place to be taken")
    rig.configure(concurrency=1, timeout_s=0.1)
    assert (rig.get("/b").status_code, rig.asked, ended.is_set()) == (504, ["/a"], False)
    assert rig.status("queue")["waiting"] == 0
