"""What the issuer signs and refuses, by its own instance files and with no sockets."""

import json
import types

import jwt
import pytest
import webob

from ovn_metadata.config import reading
from ovn_metadata.errors import InputError
from ovn_metadata.http import wire
from ovn_metadata.identity import audit, issuer, keys
from ovn_metadata.identity.placement import Placement
from ovn_metadata.store.directory.instances import InstanceDirectory

URL = "https://issuer.example/cloud/"
VM = "11111111-1111-4111-8111-111111111111"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    made = keys.KeyDirectory(tmp_path_factory.mktemp("state"))
    made.ensure_first()
    return made


@pytest.fixture
def app(directory, tmp_path):
    (tmp_path / "vm.yaml").write_text(f"id: {VM}\nname: web\nproject: shop\nhosts: [hv1, hv2]\n")
    (tmp_path / "free.yaml").write_text(f"id: {VM.replace('1', '2')}\nproject: shop\n")
    return issuer.Issuer(URL, directory, Placement(InstanceDirectory(tmp_path).load(), None))


def ask(app, host="hv1", body=None, **fields):
    claim = {"instance": VM, "project": "shop", "port": "eth0", "audience": "vault", **fields}
    request = webob.Request.blank(
        "/cloud/token",
        {"server.peer_certificate": host and {"subject": [[("commonName", host)]]}},
        remote_addr="192.0.2.7",
        method="POST",
        body=json.dumps(claim).encode() if body is None else body,
    )
    return request.get_response(app)


def test_a_token_verifies_by_discovery_and_is_logged_but_for_itself(app, caplog):
    caplog.set_level("INFO")
    audience = 'https://vault.example/"é" %s'
    token = ask(app, audience=audience).json["token"]
    found = webob.Request.blank(f"{URL}.well-known/openid-configuration").get_response(app).json
    key_set = webob.Request.blank(found["jwks_uri"]).get_response(app)
    key = jwt.PyJWKSet(key_set.json["keys"])[jwt.get_unverified_header(token)["kid"]]
    claims = jwt.decode(token, key.key, ["RS256"], audience=audience, issuer=found["issuer"])
    assert claims == {
        "iss": URL,
        "sub": f"project:shop:instance:{VM}",
        "aud": audience,
        "iat": claims["iat"],
        "nbf": claims["iat"],
        "exp": claims["iat"] + 300,
        "jti": claims["jti"],
        "project_id": "shop",
        "instance_id": VM,
    }
    assert sorted(found["claims_supported"]) == sorted(claims)
    assert key_set.cache_control.max_age == issuer.CACHE_S
    assert all(text in caplog.text for text in (VM, "'hv1'", repr(audience), claims["jti"]))
    assert not any(part in caplog.text for part in token.split("."))


@pytest.mark.parametrize(
    ("asked", "status"),
    [
        ({"host": "hv2 id:3b6e7b1c"}, 200),
        ({"host": "hv3"}, 403),
        ({"host": None}, 403),
        ({"project": "bank"}, 403),
        ({"project": ""}, 403),
        ({"instance": VM.replace("1", "2")}, 403),
        ({"instance": VM.replace("1", "3")}, 403),
        ({"audience": "a" * wire.MAX_AUDIENCE_CHARS}, 200),
        ({"audience": "a" * (wire.MAX_AUDIENCE_CHARS + 1)}, 400),
        ({"audience": "a\nb"}, 400),
        ({"audience": "\ud800"}, 400),
        ({"audience": ["a", "b"]}, 400),
        ({"body": b"[" * 60000}, 400),
        ({"body": b"\xff"}, 400),
        ({"body": b"{}"}, 400),
        ({"from_a_later_release": 1}, 200),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_only_a_listed_host_gets_a_token_for_what_the_file_says(app, asked, status):
    assert ask(app, **asked).status_code == status


@pytest.mark.parametrize(
    "text", ["", "a:instance:b", "*", "a b", "a/b", "a\n", "\uff1a", "a" * 256]
)
def test_an_id_that_could_blur_the_subject_is_refused(directory, text):
    anywhere = types.SimpleNamespace(confirm=lambda claim, host: (claim.instance, claim.project))
    app = issuer.Issuer(URL, directory, anywhere)
    statuses = [
        ask(app, **fields).status_code for fields in ({}, {"instance": text}, {"project": text})
    ]
    assert statuses == [200, 403, 403]


def test_another_host_cannot_use_up_an_instance_s_allowance(app, monkeypatch):
    monkeypatch.setattr(issuer, "BURST", 2)
    monkeypatch.setattr(issuer, "TOKENS_A_SECOND", 1 / 1024)
    statuses = [ask(app, host).status_code for host in ["hv3"] * 3 + ["hv1"] * 3]
    assert statuses == [403, 403, 403, 200, 200, 429]


def test_an_allowance_is_one_instance_s_and_comes_back():
    allowances = issuer.Allowances()

    def taken(instance, now):
        return sum(allowances.take((instance, "shop"), now) for _ in range(2 * issuer.BURST))

    assert [taken("a", 1), taken("b", 1)] == [issuer.BURST] * 2
    assert [taken("a", 2), taken("a", 1000)] == [issuer.TOKENS_A_SECOND, issuer.BURST]


def get(app, path):
    return webob.Request.blank(path).get_response(app)


def test_every_refusal_is_logged_or_counted_and_a_flood_hides_no_other_host(app, caplog):
    for _ in range(audit.LINES_A_HOST + 7):
        ask(app, "hv3")
    statuses = [ask(app, *each).status_code for each in [["hv1"], ["hv2", b"{}"], [None]]]
    app.audit.summarize()
    lines = [each.message for each in caplog.records if each.levelname == "WARNING"]
    assert statuses == [200, 400, 403] and len(lines) == audit.LINES_A_HOST + 3
    assert lines[0].startswith(f"refused host 'hv3', from 192.0.2.7, with 403: instance {VM!r}")
    assert [each.partition(":")[0] for each in lines[-3:]] == [
        "refused host 'hv2', from 192.0.2.7, with 400",
        "refused host '', from 192.0.2.7, with 403",
        "refused host 'hv3' 7 more times with 403",
    ]
    metrics = get(app, "/metrics").text
    for status, count in {200: 1, 400: 1, 403: audit.LINES_A_HOST + 8, 503: 0}.items():
        assert f'ovn_metadata_issuer_requests_total{{status="{status}"}} {count}.0' in metrics


def test_it_is_not_healthy_without_a_key(app, directory, monkeypatch, tmp_path):
    monkeypatch.setattr(issuer, "HEALTH_GOOD_FOR_S", 0)
    assert get(app, "/healthz").status_code == 200
    monkeypatch.setattr(directory, "path", tmp_path / "lost")
    assert get(app, "/healthz").status_code == ask(app).status_code == 503
    assert "ovn_metadata_issuer_can_sign 0.0" in get(app, "/metrics").text


def test_the_southbound_s_files_are_the_default(tmp_path):
    def load(text):
        (tmp_path / "agent.conf").write_text(text)
        return reading.load([f"--config-file={tmp_path}/agent.conf"]).identity

    southbound = "[ovn]\novn_sb_certificate = c\novn_sb_private_key = k\novn_sb_ca_cert = a\n"
    assert load(southbound) is None
    identity = load(f"{southbound}[identity]\nissuer_url = {URL}\nca_cert = other\n")
    assert (identity.certificate, identity.private_key, identity.ca_cert) == ("c", "k", "other")
    with pytest.raises(InputError, match="certificate: empty"):
        load(f"[identity]\nissuer_url = {URL}\n")
    for url in ["http://a", "a:8443", "https://", "https://a:b", "https://a?b", "https://a b"]:
        with pytest.raises(InputError, match="issuer_url"):
            load(f"{southbound}[identity]\nissuer_url = {url}\n")
