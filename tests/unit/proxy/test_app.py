"""What a guest is told, with a real guest table and no sockets."""

import threading

import pytest

from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Barrier, Key, SyncState
from ovn_metadata.http import wire
from ovn_metadata.proxy.backend import BackendError
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stages import identify, limits
from ovn_metadata.system import log_once
from tests.unit.proxy.rig import NETWORK, V4, V6


def test_a_known_guest_is_answered_and_logged(proxy):
    proxy.table({V4: "vm"})
    assert proxy.ask(V4).json[:3] == ["vm", "project", "10.0.0.5"]
    assert proxy.access_log[0].startswith(
        f"instance=vm network={NETWORK} source=10.0.0.5 method=GET path='/a' status=200 time="
    )


def test_behind_neutron_s_haproxy_only_the_last_values_count(proxy):
    proxy.table({V4: "vm", Key(NETWORK, "10.0.0.6"): "neighbour"})
    reply = proxy.ask(Key(NETWORK, "10.0.0.6, ::ffff:10.0.0.5"), **{wire.GUEST_ADDRESS: "1.2.3.4"})
    assert reply.json[:3] == ["vm", "project", "10.0.0.5"]


def test_behind_a_shared_haproxy_the_backend_learns_the_guest_s_own_address(proxy):
    proxy.table({(key := Key("flow", "100.100.0.2")): "vm"})
    assert proxy.ask(key, **{wire.GUEST_ADDRESS: "10.0.0.5"}).json[2] == "10.0.0.5"


@pytest.mark.parametrize(
    ("sync_state", "status", "retry_after"),
    [
        (SyncState.STARTING, 503, "1"),
        (SyncState.EXPECTING, 503, "1"),
        (SyncState.SETTLED, 404, None),
    ],
)
def test_an_unknown_address_is_told_whether_to_ask_again(proxy, sync_state, status, retry_after):
    proxy.table({}, sync_state)
    reply = proxy.ask(V4)
    assert (reply.status_code, reply.headers.get("Retry-After")) == (status, retry_after)
    assert wire.HANG_UP not in reply.headers and wire.HANG_UP in proxy.ask(V6).headers


def test_a_request_waits_for_its_guest_to_be_added(proxy):
    identify.WAIT_TIMEOUT_S[SyncState.STARTING] = 20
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


def test_a_refusal_that_may_pass_is_not_final(proxy):
    proxy.table({V4: "vm"}, refusal="its file is not read yet", is_pending=True)
    assert proxy.ask(V4).status_code == 503


@pytest.mark.parametrize("barrier", Barrier)
def test_nothing_is_answered_unless_the_table_is_synced(proxy, monkeypatch, barrier):
    monkeypatch.setattr(identify, "AGENT_TIMEOUT_S", 0.1)
    proxy.table({V4: "secret-vm"}, needs_ofport_check=True)
    proxy.before_syncing[barrier] = lambda: False
    reply = proxy.ask(V4)
    assert reply.status_code == 503 and b"secret-vm" not in reply.body


def test_an_answer_is_dropped_if_the_agent_stalls_while_the_backend_is_asked(proxy, monkeypatch):
    def stall():
        monkeypatch.setattr(identify, "AGENT_TIMEOUT_S", 0.1)
        monkeypatch.setattr(identify, "SYNCED_FOR_S", 0)
        proxy.before_syncing[Barrier.EVENTS] = lambda: False

    proxy.table({V4: "vm"})
    proxy.meanwhile = stall
    assert proxy.ask(V4).status_code == 503


def test_a_post_is_never_made_for_the_next_owner_of_its_address(proxy):
    proxy.table({V4: "first"})
    proxy.before_syncing[Barrier.EVENTS] = lambda: not proxy.table({V4: "second"})
    proxy.meanwhile = lambda: pytest.fail("the backend was asked")
    assert proxy.ask(V4, method="POST").status_code == 503


def test_a_guest_known_by_its_ofport_is_checked_for_each_request(proxy):
    proxy.table({V4: "first"}, needs_ofport_check=True)
    assert proxy.ask(V4).json[0] == "first"
    proxy.before_syncing[Barrier.OFPORTS] = lambda: not proxy.table({})
    assert proxy.ask(V4).status_code == 503


def test_a_proxy_whose_agent_has_gone_hangs_up_so_that_haproxy_asks_the_next(proxy):
    proxy.table({V4: "vm"})
    proxy.before_syncing[Barrier.EVENTS] = lambda: False
    proxy.app.context.has_agent = False
    with pytest.raises(ConnectionAbortedError):
        proxy.ask(V4)


def test_a_backend_that_has_lost_the_agent_hangs_up_that_request_alone(proxy):
    def fail():
        proxy.meanwhile = lambda: None
        raise ConnectionAbortedError

    proxy.table({V4: "vm"})
    proxy.meanwhile = fail
    with pytest.raises(ConnectionAbortedError):
        proxy.ask(V4)
    assert proxy.app.context.has_agent and proxy.ask(V4).status_code == 200


def test_a_flood_of_unknown_addresses_does_not_hide_a_backend_outage(proxy, caplog):
    def fail():
        raise BackendError(503, "Nova is down")

    identify.WAIT_TIMEOUT_S[SyncState.SETTLED] = 0
    proxy.table({V4: "vm"})
    for number in range(2 * log_once.MOST_OF_A_KIND):
        proxy.ask(Key(NETWORK, f"10.1.0.{number}"))
    proxy.meanwhile = fail
    proxy.ask(V4)
    assert len(caplog.records) == log_once.MOST_OF_A_KIND + 1 and "Nova is down" in caplog.text


def test_a_health_probe_gets_404_and_no_log(proxy, caplog):
    assert proxy.ask(Key("", "169.254.169.254")).status_code == 404
    assert not caplog.records and not proxy.access_log


def test_requests_in_flight_are_limited_for_each_instance(proxy, monkeypatch):
    def ask_meanwhile():
        proxy.meanwhile = lambda: None
        statuses.extend(proxy.ask(key).status_code for key in (V6, other))

    monkeypatch.setattr(limits, "REQUESTS_IN_FLIGHT", 1)
    statuses, other = [], Key(NETWORK, "10.0.0.6")
    proxy.table({V4: "vm", V6: "vm", other: "other"})
    proxy.meanwhile = ask_meanwhile
    assert [proxy.ask(V4).status_code, proxy.ask(V6).status_code] == [200, 200]
    assert statuses == [429, 200]


def test_both_windows_slide_and_refused_requests_count():
    allowance = limits.Allowance(RateLimit((4,), 60, 5, 1, 2))
    admitted = [allowance.admit(now) for now in (0, 0.1, 0.2, 2, 4, 6, 60.15, 130)]
    assert admitted == [True, True, False, True, True, False, True, True]


def test_a_rate_limit_holds_for_its_ip_versions_alone(proxy):
    proxy.table({V4: "vm", V6: "vm"})
    settings = Settings(rate_limit=RateLimit((4,), 600, 1, 600, 1))
    assert Settings.decode(settings.encode()) == settings
    proxy.app.configure(settings)
    assert [proxy.ask(key).status_code for key in (V4, V4, V6, V6)] == [200, 429, 200, 200]


def test_a_refusal_is_not_final_before_the_table_is_synced(proxy):
    proxy.table({V4: ""}, refusal="no instance file names it")
    assert proxy.ask(V4).status_code == 404
    proxy.before_syncing[Barrier.EVENTS] = lambda: proxy.table({V4: "one"}) or True
    assert proxy.ask(V4).status_code == 200
