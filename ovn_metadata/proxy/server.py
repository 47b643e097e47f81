"""A WSGI server for small requests: a thread per connection, parsed by llhttp.

haproxy keeps its connections open and has already read the whole request, so a general server's
event loop and its hand-over to a thread pool would cost several times what the application does.
"""

from __future__ import annotations

import contextlib
import http
import io
import logging
import select
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import httptools

from ovn_metadata.wire import MAX_BODY_BYTES

if TYPE_CHECKING:
    import ssl

LOG = logging.getLogger(__name__)

MAX_HEADER_BYTES = 32 * 1024  # above what haproxy lets through, with its own additions
MAX_CONNECTIONS = 8192
REQUEST_TIMEOUT_S = 60  # from the last reply, or the connect, to the end of the next request

Application = Callable[[dict[str, Any], Any], Iterable[bytes]]


class _Refused(Exception):
    def __init__(self, status: int) -> None:
        self.status = http.HTTPStatus(status)


class _Requests:
    """The requests on one connection, as WSGI environments. The `on_` methods are llhttp's."""

    def __init__(self, client: socket.socket, base: dict[str, Any]) -> None:
        self._client, self._base = client, base
        self._parser = httptools.HttpRequestParser(self)
        self._complete: list[dict[str, Any]] = []
        self._environ = dict(base)
        self._url = self._body = b""
        self._header_bytes = 0

    def on_url(self, part: bytes) -> None:
        self._url += part

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        # WSGI would spell X_Forwarded_For as it does X-Forwarded-For. Of a repeated header the
        # last counts: that is the one which the haproxy of Neutron's agent appends.
        if b"_" not in name:
            key = name.decode("latin-1").upper().replace("-", "_")
            self._environ[key if key == "CONTENT_TYPE" else f"HTTP_{key}"] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._head, self._environ = self._environ, {}  # trailers land in the latter, unread

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        self._check_size()
        target = self._url.decode("latin-1")
        if not target.startswith("/"):  # the absolute form, which a client sends to a web proxy
            target = "/" + target.partition("://")[2].partition("/")[2]
        path, _, query = target.partition("?")
        self._head.update(
            {
                "REQUEST_METHOD": self._parser.get_method().decode(),
                "REQUEST_URI": target,
                "PATH_INFO": urllib.parse.unquote(path, "latin-1"),
                "QUERY_STRING": query,
                "CONTENT_LENGTH": str(len(self._body)),
                "wsgi.input": io.BytesIO(self._body),
                "server.keep_alive": self._parser.should_keep_alive(),
            }
        )
        self._complete.append(self._head)
        self._environ, self._url, self._body, self._header_bytes = dict(self._base), b"", b"", 0

    def _check_size(self) -> None:
        if len(self._url) + self._header_bytes > MAX_HEADER_BYTES:
            raise _Refused(431)
        if len(self._body) > MAX_BODY_BYTES:
            raise _Refused(413)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        received, deadline = 0, time.monotonic() + REQUEST_TIMEOUT_S
        while data := self._client.recv(65536):
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._check_size()
                raise _Refused(400) from None
            if self._complete:
                yield from self._complete
                self._complete.clear()
                received, deadline = 0, time.monotonic() + REQUEST_TIMEOUT_S
                continue
            self._check_size()
            received += len(data)
            if received > 2 * (MAX_HEADER_BYTES + MAX_BODY_BYTES):  # such as one endless header
                raise _Refused(431)
            if time.monotonic() > deadline:
                raise _Refused(408)


class Server:
    """Serves `application` on listening sockets. `REQUEST_URI` holds the target as it was sent."""

    def __init__(
        self,
        application: Application,
        listeners: Iterable[socket.socket],
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._application, self._tls = application, tls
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
            client.settimeout(REQUEST_TIMEOUT_S)
            if client.family != socket.AF_UNIX:
                client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:  # the first read shakes hands, in the connection's own thread
                client = self._tls.wrap_socket(client, True, do_handshake_on_connect=False)
            with self._changed:
                self._clients.add(client)
            threading.Thread(target=self._converse, args=[client, peer], daemon=True).start()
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
            "SERVER_PROTOCOL": "HTTP/1.1",
            "wsgi.version": (1, 0),
            "REMOTE_ADDR": peer[0] if isinstance(peer, tuple) else "",
            "wsgi.url_scheme": "https" if self._tls else "http",
        }
        try:
            try:
                for environ in _Requests(client, base):
                    client.sendall(self._answer(environ))
                    if not environ["server.keep_alive"]:
                        break
            except _Refused as refused:
                client.sendall(
                    f"HTTP/1.1 {refused.status.value} {refused.status.phrase}\r\n"
                    "Content-Length: 0\r\nConnection: close\r\n\r\n".encode()
                )
        except OSError:
            pass  # the client left, or fell silent
        finally:
            self._close(client)

    def _answer(self, environ: dict[str, Any]) -> bytes:
        """Return the whole reply. The application sets Content-Length, as webob does."""
        head: list[str] = []

        def start_response(status: str, headers: list[tuple[str, str]], _: Any = None) -> None:
            head[:] = [f"HTTP/1.1 {status}", *(f"{name}: {value}" for name, value in headers)]

        try:
            body = b"".join(self._application(environ, start_response))
            if any("\r" in line or "\n" in line for line in head):
                raise ValueError("a header of the reply holds a line break")
            if not environ["server.keep_alive"]:
                head.append("Connection: close")
            return "\r\n".join(head).encode("latin-1") + b"\r\n\r\n" + body
        except ConnectionAbortedError:  # the application's way to hang up
            raise
        except Exception:
            LOG.exception("failed to answer %r", environ["PATH_INFO"])
            raise _Refused(500) from None
