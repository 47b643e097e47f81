"""What a guest is told, with a real guest table and no sockets."""

import threading

import pytest
import webob

from ovn_metadata import guest_table, wire
from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Certainty, Entry, Key, Owner
from ovn_metadata.model import Caller, Port
from ovn_metadata.proxy import app, limits
from ovn_metadata.proxy.activity import Activity

NETWORK = "0b0c7c5e-6f0a-4c47-9d1b-1f2a3b4c5d6e"
V4, V6 = Key(NETWORK, "10.0.0.5"), Key(NETWORK, "fe80::5")


class Proxy:
    def __init__(self, path):
        self.writer, self.access_log = guest_table.Writer(path), []
        self.meanwhile = lambda: None
        self.app = app.Application(guest_table.Reader(path), self, Activity(self.access_log.append))

    def answer(self, request, caller):
        self.meanwhile()
        return webob.Response(json=caller)

    def table(self, owners, certainty=Certainty.SETTLED, refusal=""):
        self.writer.put(
            Owner("namespace", NETWORK),
            {
                key: Entry(Port("port", instance, "project"), refusal)
                for key, instance in owners.items()
            },
        )
        self.writer.flush(certainty)

    def ask(self, key, **headers):
        request = webob.Request.blank(
            "/a",
            {"REQUEST_URI": "/a?secret"},
            headers={wire.SCOPE: key.scope, wire.SOURCE: key.address, **headers},
        )
        return request.get_response(self.app)


@pytest.fixture
def proxy(tmp_path, monkeypatch):
    monkeypatch.setattr(app, "PATIENCE_S", dict.fromkeys(Certainty, 0.02))
    return Proxy(tmp_path / "guests.jsonl")


def test_a_known_guest_is_answered_and_logged(proxy):
    proxy.table({V4: "vm"})
    assert Caller(*proxy.ask(V4).json) == Caller("vm", "project", "10.0.0.5")
    assert proxy.access_log[0].startswith(
        f"instance=vm network={NETWORK} source=10.0.0.5 method=GET path='/a' status=200 time="
    )


def test_behind_neutron_s_haproxy_only_the_last_values_count(proxy):
    proxy.table({V4: "vm", Key(NETWORK, "10.0.0.6"): "neighbour"})
    reply = proxy.ask(Key(NETWORK, "10.0.0.6, ::ffff:10.0.0.5"), **{wire.GUEST_ADDRESS: "1.2.3.4"})
    assert reply.json == ["vm", "project", "10.0.0.5"]


def test_behind_a_shared_haproxy_the_backend_learns_the_guest_s_own_address(proxy):
    proxy.table({(key := Key("flow", "100.100.0.2")): "vm"})
    assert proxy.ask(key, **{wire.GUEST_ADDRESS: "10.0.0.5"}).json[2] == "10.0.0.5"


@pytest.mark.parametrize(
    ("certainty", "status", "retry_after"),
    [
        (Certainty.STARTING, 503, "1"),
        (Certainty.EXPECTING, 503, "1"),
        (Certainty.SETTLED, 404, None),
    ],
)
def test_an_unknown_address_is_told_whether_to_ask_again(proxy, certainty, status, retry_after):
    proxy.table({}, certainty)
    reply = proxy.ask(V4)
    assert (reply.status_code, reply.headers.get("Retry-After")) == (status, retry_after)
    assert wire.HANG_UP not in reply.headers and wire.HANG_UP in proxy.ask(V6).headers


def test_a_request_waits_for_its_guest_to_be_added(proxy):
    app.PATIENCE_S[Certainty.STARTING] = 20
    threading.Timer(0.05, proxy.table, [{V4: "vm"}]).start()
    assert proxy.ask(V4).json[0] == "vm"


def test_the_cause_of_a_refusal_is_logged_once_and_not_told(proxy, caplog):
    proxy.table({V4: "vm"}, refusal="two ports claim this address")
    assert [proxy.ask(V4).body for _ in range(3)] == [b"404 Not Found\n"] * 3
    assert caplog.text.count("two ports claim this address") == 1


def test_an_answer_is_dropped_if_the_address_has_changed_hands_meanwhile(proxy):
    proxy.table({V4: "first"})
    proxy.meanwhile = lambda: proxy.table({V4: "second"})
    reply = proxy.ask(V4)
    assert reply.status_code == 503 and b"first" not in reply.body


def test_a_health_probe_gets_404_and_no_log(proxy, caplog):
    assert proxy.ask(Key("", "169.254.169.254")).status_code == 404
    assert not caplog.records and not proxy.access_log


def test_requests_in_flight_are_limited_for_each_instance():
    in_flight = limits.InFlight()
    assert all(in_flight.enter("vm") for _ in range(limits.REQUESTS_IN_FLIGHT))
    assert not in_flight.enter("vm") and in_flight.enter("other")
    in_flight.leave("vm")
    assert in_flight.enter("vm")


def test_both_windows_slide_and_refused_requests_count():
    rates = limits.Rates(RateLimit((4,), 60, 5, 1, 2))
    admitted = [rates.admit(V4, "vm", now) for now in (0, 0.1, 0.2, 2, 4, 6, 60.15, 130)]
    assert admitted == [True, True, False, True, True, False, True, True]
    assert all(rates.admit(V6, "vm", 0) for _ in range(10))
