"""Between the guest and Nova: what is forwarded, over which connections, and what comes back."""

import gzip
import time

import pytest

from ovn_metadata.sandbox.tls import Authority
from tests.sandbox.nova import Answer


@pytest.fixture
def guest(cloud):
    return cloud.add_guest(cloud.add_network())


def test_methods_queries_and_bodies_reach_nova_unchanged(agent, guest):
    agent.start()
    guest.wait_served()
    path = "/openstack/latest/pass%2Fword?a=b%20c&a="
    for method, body in [("GET", None), ("POST", b"c2VjcmV0\n\xff\x00"), ("PUT", b"")]:
        seen = guest.get(path, method=method, body=body).seen
        assert (seen["method"], seen["path"]) == (method, path)
        assert seen["body"].encode("latin-1") == (body or b"")
    head = guest.get(method="HEAD")
    assert (head.status, head.body) == (200, b"")

    with guest.connect() as client:
        for piece in [
            b"POST /password HTTP/1.1\r\nHost: a\r\nConnec",
            b"tion: close\r\n",
            b"Content-Length: 10\r\n\r\nin ",
            b"pie",
            b"ces!",
        ]:
            client.sendall(piece)
            time.sleep(0.05)  # so that each is a segment of its own
        assert b'"body": "in pieces!"' in client.makefile("rb").read()


def test_novas_statuses_and_bytes_reach_the_guest_unchanged(agent, nova, guest):
    nova.answers = {
        "/gzip": Answer(body=gzip.compress(b"#cloud-config\n"), content_type="text/plain"),
        "/large": Answer(body=bytes(range(256)) * 4096, content_type="application/octet-stream"),
        "/empty": Answer(body=b"", content_type="text/html; charset=UTF-8"),
        "/moved": Answer(302, b"", headers={"Location": "/elsewhere"}),
        **{
            f"/{status}": Answer(status, b"said \xff Nova", "text/plain")
            for status in (400, 403, 404, 405, 409, 410, 429, 500, 502, 503, 504)
        },
    }
    agent.start()
    guest.wait_served()
    for path, answer in nova.answers.items():
        reply = guest.get(path)
        assert (reply.status, reply.headers.get("content-type"), reply.body) == (
            answer.status,
            answer.content_type,
            answer.body,
        ), path
        assert [request["path"] for request in nova.requests].count(path) == 1
    assert "/elsewhere" not in [request["path"] for request in nova.requests]


def test_connections_to_nova_are_pooled_and_replaced_when_it_restarts(agent, nova, guest):
    agent.start()
    guest.wait_served()
    assert len({guest.get().seen["connection"] for _ in range(20)}) <= 2
    nova.start()
    assert guest.get().instance == guest.instance
    nova.stop()
    assert guest.get("/new").status == 503
    stale = guest.get()
    assert stale.seen["instance"] == guest.instance and "age" in stale.headers
    nova.start()
    assert guest.get().instance == guest.instance


def test_a_wrong_secret_is_refused_by_nova_and_never_logged(agent, nova, guest):
    agent.start({"metadata_proxy_shared_secret": "not-what-nova-has", "debug": True})
    guest.wait_status(403)
    nova.secret = "not-what-nova-has"
    assert guest.get().instance == guest.instance
    assert nova.secret not in agent.log()


def test_https_accepts_only_a_certificate_of_the_ca_for_novas_name(host, agent, nova, guest):
    ours, strangers = Authority(host), Authority(host, "another-ca")
    right = ours.issue("127.0.0.1")
    nova.start(right)
    agent.start({"nova_metadata_protocol": "https", "auth_ca_cert": ours.certificate})
    guest.wait_served()
    for wrong in [strangers.issue("127.0.0.1"), ours.issue("nova.example"), None]:
        nova.start(wrong)
        nova.requests.clear()
        assert (guest.get("/new").status, nova.requests) == (503, [])
    nova.start(right)
    assert guest.get().instance == guest.instance


@pytest.mark.parametrize("insecure, status", [(True, 200), (False, 503)])
def test_https_takes_an_unknown_certificate_only_if_insecure(
    host, agent, nova, guest, insecure, status
):
    nova.start(Authority(host).issue("nova.example"))
    agent.start({"nova_metadata_protocol": "https", "nova_metadata_insecure": insecure})
    agent.wait_for(lambda: guest.port.network.id in " ".join(host.namespaces()), "its namespace")
    guest.wait_status(status)
    assert bool(nova.requests) == insecure


def test_https_presents_a_client_certificate_whose_key_only_root_can_read(host, agent, nova, guest):
    authority = Authority(host)
    client = authority.issue("agent.example")
    client.key.chmod(0o600)
    nova.start(authority.issue("127.0.0.1"), client_ca=authority.certificate)
    agent.start(
        {
            "nova_metadata_protocol": "https",
            "auth_ca_cert": authority.certificate,
            "nova_client_cert": client.certificate,
            "nova_client_priv_key": client.key,
        }
    )
    guest.wait_served()
    nova.start(authority.issue("127.0.0.1"), client_ca=Authority(host, "another-ca").certificate)
    assert guest.get("/new").status == 503


def test_the_local_backend_answers_from_an_instance_file_without_nova(agent, nova, guest):
    ids = {"id": guest.instance, "project": guest.project}
    agent.write_instance({**ids, "name": "web1", "user_data": "#cloud-config\n"})
    agent.start({"metadata.backend": "local"})
    assert guest.wait_served().seen["name"] == "web1"
    assert guest.get("/openstack/latest/user_data").body == b"#cloud-config\n"
    for versions in ("/", "/openstack"):
        assert guest.get(versions).body.endswith(b"\nlatest")
    assert not nova.requests
