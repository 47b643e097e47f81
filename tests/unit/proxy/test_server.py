"""Raw bytes in, whole replies out."""

import json
import socket
import threading

import pytest
import webob

from ovn_metadata.proxy import server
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


def test_only_the_last_true_header_names_the_source(ask):
    reply = ask(
        b"POST / HTTP/1.1\r\nX-Forwarded-For: guest\r\nx-forwarded-for: haproxy\r\n"
        b"X_Forwarded_For: guest\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"1\r\na\r\n0\r\nX-Forwarded-For: guest\r\n\r\n"
    )
    assert seen(reply) == {"target": "/", "size": 1, "who": "haproxy"}


@pytest.mark.parametrize(
    ("size", "status"), [(server.MAX_BODY_BYTES, b"200"), (server.MAX_BODY_BYTES + 1, b"413")]
)
def test_the_limit_on_a_body(ask, size, status):
    reply = ask(b"POST / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % size + b"x" * size)
    assert reply.split()[1] == status


@pytest.mark.parametrize(
    ("size", "status"),
    [(server.MAX_HEADER_BYTES - 2, b"200"), (server.MAX_HEADER_BYTES - 1, b"431")],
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
    assert reply.split()[1] == status and reply.endswith(b"Connection: close\r\n\r\n")
