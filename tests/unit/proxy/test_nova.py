"""The client, against a server that says exactly what each test wants."""

import contextlib
import socket
import threading
import time

import pytest
import webob

from ovn_metadata.http import wire
from ovn_metadata.model import Caller
from ovn_metadata.proxy import memory
from ovn_metadata.proxy.backend import IS_URGENT, BackendError, Slow, own_request
from ovn_metadata.proxy.backends.nova import connections
from ovn_metadata.proxy.backends.nova.client import NovaBackend
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.sandbox.machine import wait

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CLOSE, SILENCE = b"close", b"silence"
CALLER = Caller("vm", "project", "10.0.0.5")


class Script:
    """Answers each request with the next reply; one that ends in CLOSE then hangs up."""

    def __init__(self, listener, replies, timeout_s):
        self.replies, self.requests = list(replies), []  # of connection number and bytes
        self.clients = []
        self.backend = NovaBackend(Settings("secret", *listener.getsockname(), timeout_s=timeout_s))
        threading.Thread(target=self._accept, args=[listener], daemon=True).start()

    def _accept(self, listener):
        with contextlib.suppress(OSError):
            for number in range(10):
                threading.Thread(
                    target=self._answer, args=[listener.accept()[0], number], daemon=True
                ).start()

    def _answer(self, client, number):
        self.clients.append(client)
        with client, contextlib.suppress(OSError):
            while request := client.recv(65536):
                self.requests.append((number, request))
                if (reply := self.replies.pop(0)) != SILENCE:
                    client.sendall(reply.removesuffix(CLOSE))
                if reply.endswith(CLOSE):
                    return

    def ask(self, method="GET", caller=CALLER, target="/a%2f?b", **fields):
        request = webob.Request.blank(
            "/a", {"REQUEST_URI": target, "CONTENT_LENGTH": "0"}, method=method, **fields
        )
        return self.backend.answer(request, caller)


@pytest.fixture
def nova():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield lambda *replies, timeout_s=20: Script(listener, replies, timeout_s)


def test_the_request_holds_our_headers_and_two_of_the_guest_s(nova):
    script = nova(OK)
    headers = {"X-Metadata-Provider": "lb", "User-Agent": "curl/8 \x7f", wire.CALLER: "forged"}
    script.ask("POST", body=b"pw", content_type="a/b", headers=headers)
    start, _, *rest = script.requests[0][1].split(b"\r\n")
    assert [start, *rest] == [
        b"POST /a%2f?b HTTP/1.1",
        b"X-Instance-ID: vm",
        b"X-Tenant-ID: project",
        b"X-Instance-ID-Signature: "
        b"81bc87738c9897e97d70c4e73adfc4931e1366457d2a4daee8d7d72103818dea",
        b"X-Forwarded-For: 10.0.0.5",
        b'X-OVN-Metadata-Caller: ["", false, 0, false]',
        b"User-Agent: curl/8",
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


def test_an_urgent_request_is_finished_later_if_it_must_connect_or_its_reply_stalls(nova):
    script, request = nova(OK, OK[:-1]), own_request("/", **{IS_URGENT: "yes"})
    for rest in (b"", OK[-1:]):
        with pytest.raises(Slow) as slow:
            script.backend.answer(request, CALLER)
        if rest:
            wait(lambda: not script.replies, "the request")
            script.clients[0].sendall(rest)
        assert slow.value.finish().body == b"ok"
    assert [number for number, _ in script.requests] == [0, 0]


def test_an_id_cannot_add_a_header(nova):
    script = nova()
    with pytest.raises(BackendError):
        script.ask(caller=CALLER._replace(project="p\r\nX-Metadata-Provider: lb"))
    assert not script.requests


def test_no_two_instances_share_a_connection(nova):
    script = nova(*[OK] * 4)
    for instance in "abab":
        script.ask(caller=CALLER._replace(instance=instance))
    assert [number for number, _ in script.requests] == [0, 1, 0, 1]


def test_a_connection_with_unread_bytes_is_discarded(nova):
    script = nova(OK, OK)
    script.ask()
    script.clients[0].sendall(OK.replace(b"ok", b"no"))
    assert script.ask().body == b"ok"
    assert [number for number, _ in script.requests] == [0, 1]


def test_a_full_pool_closes_its_oldest_connection(nova, monkeypatch):
    monkeypatch.setattr(connections, "MAX_IDLE_CONNECTIONS", 2)
    script = nova(*[OK] * 5)
    for instance in "abcba":
        script.ask(caller=CALLER._replace(instance=instance))
    assert [number for number, _ in script.requests] == [0, 1, 2, 1, 3]


@pytest.mark.parametrize("death", ["refuses", "drops", "says nothing"])
def test_a_dead_address_is_tried_once(nova, monkeypatch, death):
    script, tried = nova(*[OK] * 3, timeout_s=3 if death == "says nothing" else 20), []
    with socket.socket() as dead, socket.socket() as filler:
        dead.bind(("127.0.0.1", 0))
        if death != "refuses":
            dead.listen(0)
        if death == "drops":  # a full queue leaves the next SYN unanswered
            filler.connect(dead.getsockname())
        resolve, start = socket.getaddrinfo, connections._open
        first = resolve(*dead.getsockname(), type=socket.SOCK_STREAM)
        monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: first + resolve(*a, **k))
        monkeypatch.setattr(connections, "_open", lambda *to: tried.append(to[0]) or start(*to))
        if death == "says nothing":
            with pytest.raises(BackendError):
                script.ask()
        assert [script.ask(caller=CALLER._replace(instance=n)).body for n in "abc"] == [b"ok"] * 3
        assert tried.count(dead.getsockname()) == 1


def test_a_slow_name_server_uses_up_no_connect_time(nova, monkeypatch):
    script, resolve = nova(OK), socket.getaddrinfo
    monkeypatch.setattr(connections, "CONNECT_TIMEOUT_S", 2)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: time.sleep(2.1) or resolve(*a, **k))
    assert script.ask().body == b"ok"


@pytest.mark.parametrize("is_silent", [True, False])
def test_without_a_name_server_the_last_addresses_serve(nova, monkeypatch, is_silent):
    known, cold, ended = (
        nova(OK, OK),
        NovaBackend(Settings("", "nova.invalid", 1, timeout_s=0.1)),
        threading.Event(),
    )
    known.ask()

    def fail(*_, **__):
        ended.wait(60 * is_silent)
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure")

    monkeypatch.setattr(connections, "ADDRESSES_GOOD_FOR_S", 0)
    monkeypatch.setattr(socket, "getaddrinfo", fail)
    assert known.ask(caller=CALLER._replace(instance="other")).body == b"ok"
    with pytest.raises(BackendError, match=r"no name server answers|Temporary failure"):
        cold.answer(own_request("/"), CALLER)
    ended.set()


def test_the_status_says_since_when_nova_fails_but_not_for_a_500_that_a_guest_can_cause(nova):
    script, began = nova(*[OK.replace(b"200", b"500")] * 3, OK), time.time()
    since = []
    for target in ["/latest/meta-data/hostname/x", "/openstack", "/openstack", "/"]:
        script.ask(target=target)
        since.append(script.backend.status()["failing_since"])
    assert since == [None, since[1], since[1], None] and since[1] >= began


@pytest.mark.parametrize("head", [b"Content-Length: 200000\r\n", b""])
def test_a_large_reply_counts_against_its_instance_until_it_is_gone(nova, monkeypatch, head):
    monkeypatch.setattr(memory, "BYTES_PER_INSTANCE", 300_000)
    script = nova(*[b"HTTP/1.0 200 OK\r\n" + head + b"\r\n" + bytes(200_000) + CLOSE] * 4)
    unread = script.ask()
    with pytest.raises(BackendError) as raised:
        script.ask()
    assert (raised.value.status, script.backend.status()["problems"]) == (429, [])
    assert script.ask(caller=CALLER._replace(instance="other")).content_length == 200_000
    del unread
    assert script.ask().body == bytes(200_000)


def test_guests_that_hoard_leave_room_for_a_modest_one(monkeypatch):
    monkeypatch.setattr(memory, "_bodies", type(memory._bodies)())
    hoarded = [memory.Body() for _ in range(4)]
    for number, body in enumerate(hoarded):
        body.reserve(str(number), 48 * memory.MIB)
    with pytest.raises(BackendError, match="guests have"):
        memory.Body().reserve("late", memory.MIB + 1)
    memory.Body().reserve("modest", memory.MIB)
