"""Raw bytes in, whole replies out."""

import json
import re
import socket
import threading

import pytest
import webob
from hypothesis import given, settings
from hypothesis import strategies as st

from ovn_metadata.http import framing, server
from ovn_metadata.system import unix_socket


def echo(environ, start_response):
    request = webob.Request(environ)
    if request.path == "/fail":
        raise RuntimeError("a bug")
    response = webob.Response(
        json={
            "target": environ["REQUEST_URI"],
            "size": len(request.body),
            "who": request.headers.get("X-Forwarded-For"),
        }
    )
    if request.path == "/split":
        response.headerlist.append(("X-A", "b\r\nX-C: d"))
    return response(environ, start_response)


@pytest.fixture
def ask(tmp_path):
    path = tmp_path / ("long" * 20) / "proxy.sock"
    path.parent.mkdir()
    with unix_socket.listen(path, 0o600) as listener:
        serving = server.Server(echo, [listener])
        thread = threading.Thread(target=serving.run)
        thread.start()

        def ask(message):
            with unix_socket.connect(path, 20) as client:
                client.sendall(message)
                client.shutdown(socket.SHUT_WR)
                return (
                    client.makefile("rb").readline()
                    if len(message) > 4096
                    else (client.makefile("rb").read())
                )

        yield ask
        serving.stop()
        thread.join()


def seen(reply):
    return json.loads(reply.partition(b"\r\n\r\n")[2])


def test_requests_on_one_connection_share_nothing(ask):
    replies = ask(
        b"POST /a HTTP/1.1\r\nX-Forwarded-For: a\r\nContent-Length: 2\r\n\r\nhi"
        b"GET http://169.254.169.254/b?c=%20 HTTP/1.1\r\n\r\n"
    ).split(b"HTTP/1.1 200 OK")
    assert [seen(reply) for reply in replies[1:]] == [
        {"target": "/a", "size": 2, "who": "a"},
        {"target": "/b?c=%20", "size": 0, "who": None},
    ]


def test_the_source_comes_from_true_headers_alone_and_haproxy_s_is_last(ask):
    reply = ask(
        b"POST / HTTP/1.1\r\nX-Forwarded-For: guest\r\nx-forwarded-for: haproxy\r\n"
        b"X_Forwarded_For: guest\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"1\r\na\r\n0\r\nX-Forwarded-For: guest\r\n\r\n"
    )
    assert seen(reply) == {"target": "/", "size": 1, "who": "guest, haproxy"}


@pytest.mark.parametrize(
    ("size", "status"), [(framing.MAX_BODY_BYTES, b"200"), (framing.MAX_BODY_BYTES + 1, b"413")]
)
def test_the_limit_on_a_body(ask, size, status):
    reply = ask(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size + b"x" * size)
    assert reply.split()[1] == status


@pytest.mark.parametrize(
    ("size", "status"),
    [(framing.MAX_HEADER_BYTES - 2, b"200"), (framing.MAX_HEADER_BYTES - 1, b"431")],
)
def test_the_limit_on_headers(ask, size, status):
    assert ask(b"GET / HTTP/1.1\r\nA: " + b"x" * size + b"\r\n\r\n").split()[1] == status


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (b"nonsense\r\n\r\n", b"400"),
        (b"POST / HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", b"400"),
        (b"GET /fail HTTP/1.1\r\n\r\n", b"500"),
        (b"GET /split HTTP/1.1\r\n\r\n", b"500"),
    ],
)
def test_a_failure_is_answered_and_ends_the_connection(ask, message, status):
    reply = ask(message + b"GET / HTTP/1.1\r\n\r\n")
    assert reply.split()[1] == status and b"Connection: close\r\n" in reply
    assert reply.count(b"HTTP/1.1") == 1


@pytest.fixture
def client():
    """A client with no haproxy in between, as `serve` has them."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = server.Server(echo, [listener])
        thread = threading.Thread(target=serving.run)
        thread.start()
        with socket.create_connection(listener.getsockname(), 20) as client:
            yield client
        serving.stop()
        thread.join()


def until_closed(client, message):
    client.sendall(message)
    return client.makefile("rb").read()


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", replies)]


GET = b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"
LAST = b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nHost: a\r\n"
UPGRADE = POST + b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
BODIES = {
    b"\r\n": 0,
    b"Content-Length: 2\r\n\r\nhi": 2,
    b"Transfer-Encoding: chunked\r\n\r\n2\r\nhi\r\n1\r\n!\r\n0\r\n\r\n": 3,
}


@settings(derandomize=True, database=None, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from([POST, UPGRADE]), st.sampled_from(list(BODIES)))),
    st.integers(1, 200),
)
def test_pipelined_requests_are_the_same_however_cut_and_whatever_upgrade_they_offer(sent, step):
    requests, data = framing.Requests({}, needs_host=True), b"".join(map(b"".join, sent))
    for start in range(0, len(data), step):
        requests.feed(data[start : start + step])
    assert not requests.refusal and not requests.has_begun
    assert [
        (each["REQUEST_METHOD"], len(each["wsgi.input"].read())) for each in requests.complete
    ] == [("POST", BODIES[body]) for _, body in sent]


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        (UPGRADE + b"\r\n" + LAST, [200, 200]),
        (GET + b"\r\n" + GET + b"nonsense\r\n\r\n", [200, 200, 400]),
        (LAST + GET, [200]),
        (b"GET / HTTP/1.0\r\n\r\n" + GET, [200]),
        (b"GET / HTTP/1.1\r\n\r\n", [400]),
        (POST + b"Host: b\r\n\r\n", [400]),
        (b"GET / HTTP/1.1\r\nHost: a b\r\n\r\n", [400]),
        (b"GET / HTTP/1.1\r\nHost: [::1]:8775 \r\nConnection: close\r\n\r\n", [200]),
        (POST + b"A : b\r\n\r\n", [400]),
        (POST + b"A: b\r\n c\r\n\r\n", [400]),
        (POST + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", [400]),
        (POST + b"Transfer-Encoding: gzip\r\n\r\n", [400]),
        (POST + b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n", [501]),
        (b"POST / HTTP/1.0\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n", [400]),
        (b"FROB / HTTP/1.1\r\nHost: a\r\n\r\n", [501]),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", [501]),
        (b"GET / HTTP/2.0\r\n\r\n", [505]),
        (b"GET /" + b"x" * 40000, [414]),
        (POST + b"A: " + b"x" * 500_000, [431]),
        (POST + b"Expect: 100-continue\r\nContent-Length: 70000\r\n\r\n", [413]),
        (POST + b"Content-Length: 9000000\r\n\r\n" + b"x" * 9_000_000, [413]),
        (b"POST / HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\na", [200]),
    ],
    ids=lambda value: str(value)[:70],
)
def test_statuses_are_those_of_rfc_9112(client, message, expected):
    replies = until_closed(client, message)
    assert statuses(replies) == expected
    assert replies.count(b"\r\nDate: ") == len(expected)


def test_a_client_that_expects_it_is_told_to_continue_after_the_earlier_replies(client):
    client.sendall(GET + POST + b"Expect: 100-Continue\r\nContent-Length: 2\r\n\r\n")
    replies = b""
    while not replies.endswith(b"100 Continue\r\n\r\n"):
        replies += client.recv(4096)
    assert statuses(replies + until_closed(client, b"hi" + LAST)) == [200, 100, 200, 200]


def test_http_1_0_is_told_that_its_connection_is_kept(client):
    replies = until_closed(client, b"HEAD / HTTP/1.0\r\nConnection: Keep-Alive\r\n\r\n" + LAST)
    first, second, _ = replies.split(b"\r\n\r\n")
    assert b"Connection: keep-alive" in first and second.startswith(b"HTTP/1.1 200")


def test_the_absolute_form_needs_no_path(client):
    reply = until_closed(client, b"GET http://a?b=/c HTTP/1.0\r\n\r\n")
    assert seen(reply)["target"] == "/?b=/c"


@pytest.mark.parametrize(("sent", "expected"), [(GET, [200]), (GET + POST, [200, 408])])
def test_silence_gets_408_only_within_a_request(monkeypatch, request, sent, expected):
    monkeypatch.setattr(server, "REQUEST_TIMEOUT_S", 0.5)
    assert statuses(until_closed(request.getfixturevalue("client"), sent)) == expected
