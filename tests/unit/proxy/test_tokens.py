"""Session tokens, and the identity stage up to the agent's client of the issuer."""

import time

import pytest
import webob

from ovn_metadata import guest_table
from ovn_metadata.config import reading
from ovn_metadata.guest_table import Key
from ovn_metadata.http import wire
from ovn_metadata.http.wire import Claim, Refused
from ovn_metadata.identity.client import Client
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stages import tokens
from ovn_metadata.system import control, unix_socket
from tests.unit.proxy.conftest import Proxy
from tests.unit.proxy.rig import NETWORK, V4, V6

NEIGHBOUR = Key(NETWORK, "10.0.0.6")


def put(proxy, lifetime="60", key=V4, **headers):
    return proxy.ask(key, tokens.PATH, "PUT", **{tokens.LIFETIME_HEADER: lifetime}, **headers)


def carrying(token):
    return {"X-aws-ec2-metadata-token": token}


def test_a_token_is_good_for_one_instance_at_any_of_its_addresses(proxy):
    proxy.table({V4: "vm", V6: "vm", NEIGHBOUR: "neighbour"})
    reply = put(proxy)
    assert (reply.headers[tokens.LIFETIME_HEADER], reply.cache_control.no_store) == ("60", True)
    token = carrying(reply.text)
    assert [proxy.ask(key, **token).status_code for key in (V4, V6, NEIGHBOUR)] == [200, 200, 401]
    proxy.table({V4: "successor"})
    assert proxy.ask(V4, **token).status_code == 401
    proxy.table({V4: "vm"}, project="other")
    assert proxy.ask(V4, **token).status_code == 401
    assert reply.text not in "".join(proxy.access_log)


def test_a_token_expires(proxy, monkeypatch):
    proxy.table({V4: "vm"})
    token, clock = carrying(put(proxy, "600").text), time.monotonic
    for later_s, status in [(540, 200), (601, 401)]:
        monkeypatch.setattr(time, "monotonic", lambda later_s=later_s: clock() + later_s)
        assert proxy.ask(V4, **token).status_code == status
    monkeypatch.undo()


def test_an_altered_token_or_another_proxy_s_is_refused(proxy):
    other = Proxy()
    for each in (proxy, other):
        each.table({V4: "vm"})
    token = put(proxy).text
    altered = [
        token[:place] + "01"[token[place] == "0"] + token[place + 1 :]
        for place in range(len(token))
    ]
    for bad in [*altered, put(other).text, "", "é", token[:-1], token * 2]:
        assert proxy.ask(V4, **carrying(bad)).status_code == 401
    assert put(proxy, **carrying("old")).status_code == 200


def test_only_a_direct_put_with_a_lifetime_gets_a_token(proxy):
    proxy.table({V4: "vm"})
    assert {put(proxy, text).status_code for text in ["1", "21600", "060"]} == {200}
    bad = ["", "0", "21601", "-1", "1.5", "1_0", "²", "9" * 5000]
    assert {put(proxy, text).status_code for text in bad} == {400}
    assert proxy.ask(V4, tokens.PATH, "PUT").status_code == 400
    assert proxy.ask(V4, tokens.PATH).status_code == 405
    assert put(proxy, Forwarded="for=192.0.2.1").status_code == 403
    assert put(proxy, key=Key(NETWORK, f"192.0.2.1,{V4.address}")).status_code == 403


@pytest.fixture
def client(proxy, tmp_path, monkeypatch):
    """Turns identity on. The issuer's stand-in answers with the claim, which `asked` lists."""
    (tmp_path / "agent.conf").write_text(
        "[identity]\nissuer_url = https://issuer\ncertificate = c\nprivate_key = k\n"
    )
    config = reading.load([f"--config-file={tmp_path}/agent.conf"])
    reader = guest_table.Reader(proxy.writer.descriptors)
    made = Client(config.identity, lambda key: reader.look_up(key)[0])
    made.asked = []
    made._ask = lambda claim: made.asked.append(claim) or "signed"
    monkeypatch.chdir(tmp_path)
    control.serve(unix_socket.listen(tmp_path / "agent.sock", 0o600), {"token": made.token})
    proxy.app.configure(Settings.of(config))
    proxy.table({V4: "vm"})
    return made


def identity(proxy, query="audience=vault"):
    return proxy.ask(V4, f"/latest/identity?{query}", **carrying(put(proxy).text))


def test_with_identity_off_the_backend_answers(proxy):
    proxy.table({V4: "vm"})
    assert proxy.ask(V4, "/latest/identity?audience=vault").json[0] == "vm"


def test_identity_needs_a_session_token_and_one_audience(proxy, client):
    assert proxy.ask(V4, "/latest/identity?audience=vault").status_code == 401
    for query in ["", "audience=", "audience=a&audience=b", "audience=a%0Ab", "audience=%FF"]:
        assert identity(proxy, query).status_code == 400
    reply = identity(proxy, "audience=https%3A//b%C3%BCro")
    assert (reply.text, reply.cache_control.no_store) == ("signed", True)
    assert wire.LAST_HOP in reply.headers
    assert client.asked == [Claim("vm", "project", "port", "https://büro")]


@pytest.mark.parametrize(("backend", "status"), [(404, 404), (403, 503), (500, 503), (302, 503)])
def test_the_backend_must_accept_the_instance_every_time(proxy, client, backend, status):
    assert identity(proxy).status_code == 200
    assert proxy.ask(V4, "/openstack").status_code == 200  # so it seems to boot, and may be held
    proxy.answer = lambda request, caller: webob.Response(status=backend)
    assert (identity(proxy).status_code, len(client.asked)) == (status, 1)


@pytest.mark.parametrize("status", [403, 429, 503])
def test_the_issuer_s_refusal_is_passed_on_and_no_earlier_token(proxy, client, status, caplog):
    def refuse(claim):
        raise Refused(status, "the cause")

    identity(proxy)
    client._ask = refuse
    reply = identity(proxy)
    assert reply.status_code == status and "the cause" in caplog.text and "cause" not in reply.text


def test_a_token_is_dropped_if_the_port_has_changed_hands_meanwhile(proxy, client):
    client._ask = lambda claim: proxy.table({V4: "successor"}) or "signed"
    assert identity(proxy).status_code == 503


def test_the_agent_asks_only_for_what_is_in_its_own_table(proxy, client):
    for key, instance, project in [(V6, "vm", "project"), (V4, "x", "project"), (V4, "vm", "x")]:
        assert client.token(key, instance, project, "vault")[0] == 503
    proxy.table({V4: "vm"}, refusal="two ports claim this address")
    assert client.token(V4, "vm", "project", "vault")[0] == 503
    assert not client.asked
