"""The client, against a server that says exactly what each test wants."""

import contextlib
import socket
import threading

import pytest
import webob

from ovn_metadata.model import Caller
from ovn_metadata.proxy.backend import BackendError
from ovn_metadata.proxy.backends.nova.client import NovaBackend
from ovn_metadata.proxy.settings import Settings

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CLOSE, SILENCE = b"close", b"silence"
CALLER = Caller("vm", "project", "10.0.0.5")


class Script:
    """Answers each request with the next reply; one that ends in CLOSE then hangs up."""

    def __init__(self, listener, replies, timeout_s):
        self.replies, self.requests = list(replies), []  # of connection number and bytes
        self.backend = NovaBackend(
            Settings("secret", *listener.getsockname(), None, timeout_s, "", None)
        )
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            for number in range(10):
                threading.Thread(
                    target=self._answer, args=[listener.accept()[0], number], daemon=True
                ).start()

    def _answer(self, client, number):
        with client:
            while request := client.recv(65536):
                self.requests.append((number, request))
                if (reply := self.replies.pop(0)) != SILENCE:
                    client.sendall(reply.removesuffix(CLOSE))
                if reply.endswith(CLOSE):
                    return

    def ask(self, method="GET", caller=CALLER, **fields):
        request = webob.Request.blank(
            "/a", {"REQUEST_URI": "/a%2f?b", "CONTENT_LENGTH": "0"}, method=method, **fields
        )
        return self.backend.answer(request, caller)


@pytest.fixture
def nova():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield lambda *replies, timeout_s=20: Script(listener, replies, timeout_s)


def test_the_request_holds_our_headers_and_the_content_type_alone(nova):
    script = nova(OK)
    script.ask("POST", body=b"pw", content_type="a/b", headers={"X-Metadata-Provider": "lb"})
    start, _, *rest = script.requests[0][1].split(b"\r\n")
    assert [start, *rest] == [
        b"POST /a%2f?b HTTP/1.1",
        b"X-Instance-ID: vm",
        b"X-Tenant-ID: project",
        b"X-Instance-ID-Signature: "
        b"81bc87738c9897e97d70c4e73adfc4931e1366457d2a4daee8d7d72103818dea",
        b"X-Forwarded-For: 10.0.0.5",
        b"Content-Type: a/b",
        b"Content-Length: 2",
        b"",
        b"pw",
    ]


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        b"HTTP/1.1 100 Continue\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
        b"1\r\no\r\n1\r\nk\r\n0\r\nA: b\r\n\r\n",
        b"HTTP/1.0 200 OK\r\nX-Hang-Up: yes\r\n\r\nok" + CLOSE,
    ],
)
def test_every_framing_gives_the_same_reply(nova, reply):
    response = nova(reply).ask()
    assert (response.status, response.headerlist, response.body) == (
        "200 OK",
        [("Content-Length", "2")],
        b"ok",
    )


def test_a_redirect_is_passed_on_and_not_followed(nova):
    script = nova(b"HTTP/1.1 302 Found\r\nLocation: /b\r\nContent-Length: 0\r\n\r\n")
    assert (script.ask().status_code, len(script.requests)) == (302, 1)


def test_a_reply_to_head_has_a_length_and_no_body(nova):
    assert nova(OK.removesuffix(b"ok")).ask("HEAD").headerlist == [("Content-Length", "2")]


def test_a_get_reuses_a_connection_and_survives_its_closing(nova):
    script = nova(OK, CLOSE, OK)
    assert [script.ask().body, script.ask().body] == [b"ok", b"ok"]
    assert [number for number, _ in script.requests] == [0, 0, 1]


def test_a_post_has_a_connection_of_its_own_and_is_never_repeated(nova):
    script = nova(OK, CLOSE)
    script.ask()
    with pytest.raises(BackendError):
        script.ask("POST", body=b"pw")
    assert [number for number, _ in script.requests] == [0, 1]


def test_a_connection_that_carried_a_body_serves_no_other_guest(nova):
    script = nova(OK, OK)
    script.ask(body=b"GET / HTTP/1.1\r\n\r\n")
    script.ask()
    assert [number for number, _ in script.requests] == [0, 1]


@pytest.mark.parametrize(
    ("reply", "status"),
    [(CLOSE, 503), (SILENCE, 504), (b"SSH-2.0\r\n", 502), (OK[:-1] + CLOSE, 502), (OK + OK, 502)],
)
def test_a_failure_has_its_status_and_is_forgotten_after_a_success(nova, reply, status):
    script = nova(reply, OK, timeout_s=1 if reply == SILENCE else 20)
    with pytest.raises(BackendError) as raised:
        script.ask()
    assert (raised.value.status, script.backend.status()["problems"]) == (
        status,
        [str(raised.value)],
    )
    assert (script.ask().body, script.backend.status()["problems"]) == (b"ok", [])


def test_an_id_cannot_add_a_header(nova):
    script = nova()
    with pytest.raises(BackendError):
        script.ask(caller=CALLER._replace(project="p\r\nX-Metadata-Provider: lb"))
    assert not script.requests
