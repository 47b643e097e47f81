import dataclasses
import json
import os
import time

import pytest

from ovn_metadata.config import State
from ovn_metadata.errors import Error
from ovn_metadata.store import records as module
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.records import Boot, Records

WEB = Instance("own-id", domain="web", domain_id="uuid-1")
SUCCESSOR = Instance("own-id", domain="web", domain_id="uuid-2")
FIRST, SECOND = Boot("t", "10.0.0.2", ["a"]), Boot("t", "10.0.0.2", ["b"])


@pytest.fixture
def records(tmp_path):
    State(tmp_path).create()
    return Records(State(tmp_path).shared)


def test_a_post_stands_until_the_next_plug(records):
    assert [records.post_boot(WEB, "1", boot) for boot in (FIRST, FIRST, SECOND)] == [
        True,
        True,
        False,
    ]
    assert [records.post_password(WEB, "1", text) for text in (b"a", b"a", b"b")] == [
        True,
        True,
        False,
    ]
    assert (records.boot(WEB).host_keys, records.password(WEB, "1")) == (["a"], b"a")
    assert (records.password(WEB, "2"), records.password(WEB)) == (b"", b"a")
    assert records.post_boot(WEB, "2", SECOND) and records.post_password(WEB, "2", b"b")
    assert (records.boot(WEB).host_keys, records.password(WEB)) == (["b"], b"b")


def test_another_domain_under_the_same_id_has_none(records):
    records.post_boot(WEB, "1", FIRST)
    records.post_password(WEB, "1", b"a")
    assert (records.boot(SUCCESSOR), records.password(SUCCESSOR)) == (None, b"")


def test_what_a_deleted_domain_left_is_pruned(records, monkeypatch):
    for instance in [WEB, Instance("away", domain="db", domain_id="uuid-3"), Instance("plain")]:
        records.post_password(instance, "1", b"a")
    records.prune({"uuid-1": "renamed", "uuid-2": "web"})
    assert records.domains().keys() == {"own-id", "away", "plain"}
    records.prune({"uuid-2": "web"})
    assert records.domains().keys() == {"away", "plain"}
    monkeypatch.setattr(module, "KEEP_AFTER_DOMAIN_S", 0)
    records.prune({})
    assert records.domains().keys() == {"plain"}


def test_the_week_outlasts_restarts_and_starts_anew_when_the_domain_was_back(
    records, tmp_path, monkeypatch
):
    def restart(day, domains):
        monkeypatch.setattr(time, "time", lambda: 2e9 + day * 86400)
        Records(State(tmp_path).shared).prune(domains)
        return records.password(WEB, "1")

    records.post_password(WEB, "1", b"a")
    assert restart(0, {}) == restart(6, {"uuid-1": "web"}) == b"a"
    assert [restart(day, {}) for day in (8, 11, 14, 15)] == [b"a", b"a", b"a", b""]


def test_records_of_release_1_open(records):
    password, boot, _ = records.paths(WEB.id)
    password.write_text(json.dumps({"format": 1, "password_base64": "YQ==", "domain": "web"}))
    boot.write_text(
        json.dumps({"format": 1, "time": "t", "address": "10.0.0.2", "host_keys": ["a"]})
    )
    assert (records.password(WEB, "1"), records.boot(WEB)) == (b"a", FIRST)
    records.prune({"uuid-1": "web"})
    assert (records.password(WEB, "1"), records.boot(WEB)) == (b"a", FIRST)
    assert records.password(SUCCESSOR) == b""


def test_a_client_is_kept_through_a_restart_until_the_next_plug(records, tmp_path):
    web = dataclasses.replace(WEB, report_boot=True)
    for client in ["", "Ignition", ""]:
        records.note_request(web, "1", "10.0.0.2", client)
    restarted = Records(State(tmp_path).shared)
    restarted.note_request(web, "1", "10.0.0.2")
    assert (restarted.client(web), restarted.client(SUCCESSOR)) == ("Ignition", "")
    restarted.note_request(web, "2", "10.0.0.2")
    assert restarted.client(web) == ""


def test_a_client_is_noted_again_after_a_reset(records):
    web = dataclasses.replace(WEB, report_boot=True)
    for _ in range(2):
        records.note_request(web, "1", "10.0.0.2", "Ignition")
        assert records.client(web) == "Ignition"
        records.paths(web.id)[-1].unlink()


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_what_is_no_regular_file_is_not_read(records, make):
    make(records.paths(WEB.id)[0])
    with pytest.raises(Error, match=WEB.id):
        records.password(WEB)
    records.prune({})
