"""What boots and running guests get while the backend fails, through all the stages."""

import pytest
import webob

from ovn_metadata.guest_table import Barrier, SyncState
from ovn_metadata.http import wire
from ovn_metadata.proxy import boot, last_good, memory
from ovn_metadata.proxy.stages import forward, identify
from ovn_metadata.sandbox.machine import wait
from tests.unit.proxy.rig import (
    CRAWL,
    CURL,
    EC2,
    LIST,
    LISTINGS,
    META,
    NET,
    NEW,
    OLD,
    OTHER,
    REFUSES,
    SILENCE,
    USER,
    V4,
    V6,
    VENDOR2,
)


@pytest.mark.parametrize("failure", [REFUSES, 500, 429, 403, SILENCE])
@pytest.mark.parametrize("failing", [META, USER, NET])
def test_meta_data_waits_until_the_whole_boot_is_in_hand(rig, monkeypatch, failing, failure):
    monkeypatch.setattr(forward, "SLOW_S", 0.1)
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
def test_a_cloud_init_that_would_repeat_a_503_gets_none_and_waits_as_long(rig, client):
    rig.configure(wait_timeout_s=0.01)
    rig.trouble["*"] = REFUSES
    assert rig.get("/openstack", client).body == b"latest"
    reply = rig.start(META, client)
    wait(lambda: rig.asked.count(META) > 5, "tries beyond the wait")
    assert rig.get(META, OLD, OTHER).status_code == 503 and not reply.done()
    rig.trouble["*"] = 500
    assert reply.result().status_code == 500


def test_with_no_wait_such_a_cloud_init_gets_its_503(rig):
    rig.configure(wait_timeout_s=0)
    rig.get("/openstack")
    rig.trouble["*"] = REFUSES
    assert [rig.get("/openstack", client).status_code for client in (NEW, OLD)] == [503, 200]


@pytest.mark.parametrize("path", [META, "/2021-03-23/user-data"])
def test_a_boot_waits_for_new_data_though_there_is_a_last_good_answer(rig, path):
    rig.get(path)
    rig.trouble["*"], rig.padding = 503, "rebuilt"
    reply = rig.start(path, OLD)
    wait(lambda: rig.asked.count(path) > 3, "further tries")
    assert rig.get(path, "Ignition/2.20.0").status_code == 503
    rig.trouble.clear()
    assert reply.result().json["padding"] == "rebuilt"


def test_a_late_answer_is_the_next_last_good_one(rig, monkeypatch):
    monkeypatch.setattr(forward, "LAST_GOOD_AFTER_S", 0.05)
    rig.get("/a")
    rig.trouble["*"], rig.padding = SILENCE, "changed"
    assert rig.get("/a").json["padding"] == ""
    rig.trouble.clear()
    wait(lambda: not rig.status("queue")["busy"], "the late answer")
    rig.trouble["*"] = 500
    assert rig.get("/a").json["padding"] == "changed"


def test_what_is_no_part_of_a_boot_is_asked_once(rig):
    rig.configure(stale_for_s=0, read_ahead=False)
    for path in CRAWL:
        rig.get(path, OLD)
    rig.trouble["*"], rig.asked = REFUSES, []
    others = [("/latest/user-data", CURL), (EC2 + "a", CURL), (META, CURL, OTHER)]
    others += [("/openstack/latest/user_data", OLD, V4, "POST")]
    assert [rig.get(*each).status_code for each in others] == [503] * 4
    assert rig.asked == [each[0] for each in others]


def test_with_no_wait_nothing_is_held_or_withheld(rig):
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
    monkeypatch.setattr(boot, "OTHER_CLIENTS_IDLE_S", 0)
    rig.get("/openstack")
    rig.get(META)
    rig.padding = "new"
    assert rig.get(NET).json["padding"] == "new"


def test_a_document_in_hand_is_not_served_once_its_file_is_refused(rig):
    rig.trouble[USER] = webob.Response(status=503, headers={wire.WITHDRAWN: "yes"})
    reply = rig.start(META, OLD)
    wait(lambda: rig.status("boots")["waiting"], "a hold")
    rig.trouble = {META: rig.trouble[USER]}
    wait(lambda: rig.asked.count(META) > 2, "further tries")
    rig.padding = "key revoked"
    rig.trouble.clear()
    assert reply.result().json["padding"] == "key revoked"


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
    rig.proxy.table({V4: "successor"})
    assert reply.result().status_code == 503


def test_cloud_init_waits_for_a_host_that_does_not_know_it_yet(rig):
    rig.proxy.table({}, SyncState.STARTING)
    statuses = [rig.get("/openstack", client).status_code for client in (OLD, NEW, CURL)]
    assert statuses == [200, 200, 503]
    assert wire.HANG_UP in rig.get("/openstack", OLD, V6).headers
    reply, stranger = rig.start(USER, NEW), rig.start(USER, NEW, OTHER)
    wait(lambda: len(rig.interims) > 3, "interim replies")
    rig.proxy.table({V4: "vm"})
    assert (reply.result().json["caller"][0], stranger.result().status_code) == ("vm", 404)


@pytest.mark.parametrize(("owner", "expected"), [("vm", 200), ("successor", 503)])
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


@pytest.mark.parametrize("failure", [REFUSES, 500, 503, 403, SILENCE])
def test_a_last_good_answer_is_the_guests_own_and_only_for_a_failure(rig, monkeypatch, failure):
    assert "Age" not in rig.get(META).headers
    last = rig.get(META).json
    assert last["random_seed"] == 1
    monkeypatch.setattr(forward, "LAST_GOOD_AFTER_S", 0.1)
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


@pytest.mark.parametrize("event", ["replugged", "changed hands", "withdrawn", 404, "aged"])
def test_last_good_answers_are_dropped(rig, event):
    rig.get("/a")
    rig.get("/b")
    if event in ("withdrawn", 404):
        withdrawn = webob.Response(status=503, headers={wire.WITHDRAWN: "yes"})
        rig.trouble["/b"] = 404 if event == 404 else withdrawn
        assert rig.get("/b").status_code in (404, 503)
    elif event == "aged":
        rig.configure(stale_for_s=1e-6)
    else:
        rig.proxy.table({V4: "vm" if event == "replugged" else "successor"}, plug_id="new")
    rig.trouble["*"] = 500
    assert rig.get("/a").status_code == 500
    rig.proxy.app.prune()
    assert rig.status("stale") == {"served": 0, "answers": 0, "bytes": 0}


def test_a_guest_with_no_user_data_boots_again_from_its_last_good_answers(rig):
    rig.configure(read_ahead=False, wait_timeout_s=0.3)
    rig.trouble[USER] = 404
    paths = ["/openstack", META, USER, NET]
    assert [rig.get(path, OLD).status_code for path in paths] == [200, 200, 404, 200]
    rig.trouble = {"*": REFUSES}
    assert [rig.get(path, OLD).status_code for path in paths] == [200, 200, 404, 200]
    assert rig.get(USER).status_code == 503
    assert rig.status("boots") == {"waiting": [], "held": 1, "given_up": 1}


def test_a_guest_that_asks_for_much_pushes_out_only_its_own_answers(rig, monkeypatch):
    rig.get("/a", key=OTHER)
    rig.padding = "x" * 100_000
    for limit in (last_good.BYTES_PER_INSTANCE, 300_000):
        for number in range(20):
            rig.get(f"/{number}")
        assert limit - 110_000 < rig.status("stale")["bytes"] < limit + 2000
        monkeypatch.setattr(last_good, "BYTES_IN_ALL", 300_000)
    rig.trouble["*"] = 500
    assert [rig.get(*each).status_code for each in [["/0"], ["/19"], ["/a", CURL, OTHER]]] == [
        500,
        200,
        200,
    ]
