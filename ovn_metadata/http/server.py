"""A WSGI server for small requests, with a thread for each connection.

It is our own because waitress was measured at 2.5 to 4 times the CPU. haproxy keeps its
connections open and has already read the whole request, so a general server's event loop and its
hand-over to a thread pool cost several times what the application does.

Beyond WSGI, an environment has `REQUEST_URI`, the target as it was sent; `server.send_continue`,
which sends an interim reply and is for HTTP/1.1 alone; and with TLS, `server.peer_certificate`.
An application's `on_bad_certificate(address, cause)`, if it has one, hears whom TLS has refused.
"""

from __future__ import annotations

import contextlib
import email.utils
import functools
import http
import logging
import select
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from ovn_metadata.http import timeouts
from ovn_metadata.http.framing import Requests
from ovn_metadata.http.wire import Refused
from ovn_metadata.system import threads

if TYPE_CHECKING:
    import ssl

LOG = logging.getLogger(__name__)

MAX_CONNECTIONS = 8192
REQUEST_TIMEOUT_S = 60  # from the last reply, or the connect, to the end of the next request
LINGER_S = 2
_READ_BYTES = 65536
_CONTINUE = b"HTTP/1.1 100 Continue\r\n\r\n"

Application = Callable[[dict[str, Any], Any], Iterable[bytes]]

_date = functools.lru_cache(1)(functools.partial(email.utils.formatdate, usegmt=True))


class Server:
    """Serves `application` on listening sockets."""

    def __init__(
        self,
        application: Application,
        listeners: Iterable[socket.socket],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._application, self.tls = application, tls
        self._listeners = {listener.fileno(): listener for listener in listeners}
        self._stop_signal, self._stop_sender = socket.socketpair()
        self._changed = threading.Condition()
        self._clients: set[socket.socket] = set()

    def run(self) -> None:
        """Accept connections until `stop` is called."""
        poller = select.poll()
        for listener in self._listeners.values():
            listener.setblocking(False)  # another process may share it, and accept first
            poller.register(listener, select.POLLIN)
        poller.register(self._stop_signal, select.POLLIN)
        while True:
            ready = [descriptor for descriptor, _ in poller.poll()]
            if self._stop_signal.fileno() in ready:
                return
            for descriptor in ready:
                self._accept(self._listeners[descriptor])

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler."""
        self._stop_sender.send(b"x")

    def drain(self, timeout_s: float) -> None:
        """Answer the requests that have arrived, take no more, and wait for that."""
        with self._changed:
            for client in self._clients:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(client, socket.SHUT_RD)  # below TLS, which must go on
            self._changed.wait_for(lambda: not self._clients, timeout_s)

    def _accept(self, listener: socket.socket) -> None:
        try:
            client, peer = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:
            LOG.error("cannot accept a connection: %s", error)
            time.sleep(1)  # out of descriptors; the listener stays readable meanwhile
            return
        try:
            if len(self._clients) >= MAX_CONNECTIONS:
                raise RuntimeError("too many connections")
            if client.family != socket.AF_UNIX:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.tls:  # the first read shakes hands, in the connection's own thread
                client = self.tls.wrap_socket(client, True, do_handshake_on_connect=False)
            timeouts.set_on(client, REQUEST_TIMEOUT_S)
            with self._changed:
                self._clients.add(client)
            threads.start("http", self._converse, client, peer)
        except (OSError, RuntimeError):
            self._close(client)

    def _close(self, client: socket.socket) -> None:
        with self._changed:
            self._clients.discard(client)
            client.close()
            self._changed.notify_all()

    def _converse(self, client: socket.socket, peer: Any) -> None:
        base = {
            "SCRIPT_NAME": "",
            "SERVER_NAME": "metadata",
            "SERVER_PORT": "80",
            "REMOTE_ADDR": peer[0] if isinstance(peer, tuple) else "",
            "wsgi.version": (1, 0),
            "wsgi.url_scheme": "https" if self.tls else "http",
            "server.send_continue": lambda: client.sendall(_CONTINUE),
        }
        # A UNIX socket has haproxy before it, which admits a guest's script that names no host.
        requests = Requests(base, needs_host=client.family != socket.AF_UNIX)
        try:
            try:
                self._serve(client, requests)
            except Refused as refused:
                status = http.HTTPStatus(refused.status)
                headers = [("Content-Length", "0"), ("Connection", "close")]
                client.sendall(_head(f"{status.value} {status.phrase}", headers))
            _linger(client)
        except OSError as error:  # or else the client left, or fell silent
            cause = getattr(error, "verify_message", None)
            if cause and (report := getattr(self._application, "on_bad_certificate", None)):
                report(base["REMOTE_ADDR"], cause)
        finally:
            requests.close()
            self._close(client)

    def _serve(self, client: socket.socket, requests: Requests) -> None:
        deadline = time.monotonic() + REQUEST_TIMEOUT_S
        while True:
            try:
                if not (data := client.recv(_READ_BYTES)):
                    return
                requests.feed(data)
            except timeouts.EXPIRED:
                if not requests.has_begun:
                    raise
            while requests.complete:
                environ = requests.complete.popleft()
                self._answer(client, environ)
                if not environ["server.keep_alive"]:
                    return
                deadline = time.monotonic() + REQUEST_TIMEOUT_S
            if requests.refusal or time.monotonic() > deadline:
                raise Refused(requests.refusal or 408)
            if requests.expects_continue:
                requests.expects_continue = False
                client.sendall(_CONTINUE)

    def _answer(self, client: socket.socket, environ: dict[str, Any]) -> None:
        """Send one reply. The application sets Content-Length, and leaves out a HEAD's body."""
        head = b""

        def start_response(status: str, headers: list[tuple[str, str]], _: Any = None) -> None:
            nonlocal head
            if not environ["server.keep_alive"]:
                headers = [*headers, ("Connection", "close")]
            elif environ["SERVER_PROTOCOL"] == "HTTP/1.0":
                headers = [*headers, ("Connection", "keep-alive")]
            head = _head(status, headers)

        if self.tls:
            environ["server.peer_certificate"] = client.getpeercert()  # type: ignore[attr-defined]
        try:
            body = self._application(environ, start_response)
            parts = list(body)
        except ConnectionAbortedError:  # the application's way to hang up
            raise
        except Exception:
            LOG.exception("failed to answer %r", environ["PATH_INFO"])
            raise Refused(500) from None
        if sum(map(len, parts)) <= _READ_BYTES:
            client.sendall(b"".join([head, *parts]))
        else:  # no copy, which a slow reader would make us keep
            for part in [head, *parts]:
                client.sendall(part)


def _head(status: str, headers: list[tuple[str, str]]) -> bytes:
    text = "".join([f"HTTP/1.1 {status}\r\n", *[f"{name}: {value}\r\n" for name, value in headers]])
    if not text.count("\r") == text.count("\n") == len(headers) + 1:
        raise ValueError("a header of the reply holds a line break")
    if "\ndate:" not in text.lower():
        text += f"Date: {_date(int(time.time()))}\r\n"
    return (text + "\r\n").encode("latin-1")


def _linger(client: socket.socket) -> None:
    """Read on for a moment: a close over unread bytes is a reset, which may destroy our reply."""
    client.shutdown(socket.SHUT_WR)
    client.settimeout(LINGER_S)
    deadline = time.monotonic() + LINGER_S
    while client.recv(_READ_BYTES) and time.monotonic() < deadline:
        pass
