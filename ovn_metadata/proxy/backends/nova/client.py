"""Asks Nova, or `ovn-metadata serve`, over pooled connections.

The reply is parsed by llhttp and passed on as it is: no redirect is followed, nothing is unpacked,
and no web proxy of the environment is obeyed. http.client would triple the cost of a request.
"""

from __future__ import annotations

import contextlib
import os
import socket
import ssl
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import httptools
import webob

from ovn_metadata.errors import InputError
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backend import BackendError
from ovn_metadata.proxy.backends import signing
from ovn_metadata.proxy.settings import Settings, Tls

MAX_REPLY_BYTES = 32 * 1024 * 1024
MAX_IDLE_CONNECTIONS = 64
LONGEST_IDLE_S = 30  # a firewall may have forgotten an older connection, without a word
CONNECT_TIMEOUT_S = 5  # cloud-init gives up after 10 s, but retries a 503

# These describe one connection, or would be an order to haproxy.
_NOT_PASSED = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"transfer-encoding",
        b"te",
        b"trailer",
        b"upgrade",
        b"proxy-connection",
        b"x-hang-up",
    }
)


def tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif tls.ca_pem:
        with _as_file(tls.ca_pem, "auth_ca_cert") as path:
            context.load_verify_locations(path)
    else:
        context.load_default_certs()
    if tls.client_pem:
        with _as_file(tls.client_pem, "nova_client_cert and nova_client_priv_key") as path:
            context.load_cert_chain(path, password="")  # never prompt for one
    return context


@contextlib.contextmanager
def _as_file(pem: str, options: str) -> Iterator[str]:
    with open(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(pem.encode("latin-1"))
        try:
            yield f"/proc/self/fd/{file.fileno()}"
        except ssl.SSLError as error:
            cause = error.reason or "damaged, or protected by a passphrase"
            raise InputError(f"[DEFAULT] {options}: not usable: {cause}") from None


class _Stale(Exception):
    """The connection was closed before any of the reply came."""


class _Reply:
    """Reads one reply. The `on_` methods are llhttp's."""

    def __init__(self, has_body: bool) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._has_body = has_body
        self._status, self._reason = 0, b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] = []
        self._done = self.reusable = False

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._status:  # else a trailer
            self._headers.append((name, value))

    def on_headers_complete(self) -> None:
        if self._parser.get_status_code() < 200:  # an interim reply
            self._reason, self._headers = b"", []
        elif not self._done:
            self._status = self._parser.get_status_code()
            self._done = not self._has_body

    def on_body(self, part: bytes) -> None:
        self._chunks.append(part)

    def on_message_complete(self) -> None:
        if self._status:
            self._done, self.reusable = True, self._has_body and self._parser.should_keep_alive()

    def on_message_begin(self) -> None:
        if self._done:  # the surplus would be taken for the next guest's answer
            raise ValueError("more than one reply")

    def read(self, server: socket.socket, deadline: float) -> webob.Response:
        received = 0
        while not self._done:
            server.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = server.recv(65536)
            except (ConnectionError, ssl.SSLEOFError):
                if received:
                    raise
                data = b""
            if not data and not received:
                raise _Stale
            if not data:
                self._check_that_closing_ends_it()
                break
            received += len(data)
            if received > MAX_REPLY_BYTES:
                raise BackendError(502, f"its reply is over {MAX_REPLY_BYTES} bytes")
            self._parser.feed_data(data)
        return self._response()

    def _check_that_closing_ends_it(self) -> None:
        if not self._status or any(
            name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self._headers
        ):
            raise BackendError(502, "its reply was cut short")

    def _response(self) -> webob.Response:
        body = b"".join(self._chunks)
        headers = [
            (name.decode("latin-1"), value.decode("latin-1"))
            for name, value in self._headers
            if (lower := name.lower()) not in _NOT_PASSED
            and not (self._has_body and lower == b"content-length")
        ]
        if self._has_body:
            headers.append(("Content-Length", str(len(body))))
        return webob.Response(
            status=f"{self._status} {self._reason.decode('latin-1') or '-'}",
            headerlist=headers,
            app_iter=[body],
        )


class NovaBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._tls = settings.tls and tls_context(settings.tls)
        host = f"[{settings.nova_host}]" if ":" in settings.nova_host else settings.nova_host
        self._authority = f"{host}:{settings.nova_port}"
        self._url = f"{'https' if self._tls else 'http'}://{self._authority}"
        self._idle: deque[tuple[socket.socket, float]] = deque()
        self._problem = ""

    def status(self) -> dict[str, Any]:
        return {"url": self._url, "problems": [self._problem] if self._problem else []}

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        try:
            response = self._exchange(request.method, self._message(request, caller))
        except BackendError as error:
            status, cause = error.status, str(error)
        except TimeoutError:
            status, cause = 504, f"no reply in {self._settings.timeout_s:g} s"
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            status, cause = 502, "its reply is not HTTP"
        except OSError as error:
            status, cause = 503, error.strerror or str(error)
        else:
            self._problem = ""
            return response
        self._problem = f"{self._url}: {cause}"
        raise BackendError(status, self._problem)

    def _message(self, request: webob.Request, caller: Caller) -> bytes:
        """Of the guest's headers only the content type is passed: others could name a guest."""
        headers = {
            "Host": self._authority,
            **signing.identity_headers(self._settings.secret, caller),
        }
        if content_type := request.environ.get("CONTENT_TYPE"):
            headers["Content-Type"] = content_type
        body = b"" if request.environ["CONTENT_LENGTH"] == "0" else request.body
        if body or request.method not in ("GET", "HEAD"):
            headers["Content-Length"] = str(len(body))
        if not "".join(headers.values()).replace("\t", "").isprintable():
            raise BackendError(400, "refusing to send a header with a control character")
        start = f"{request.method} {request.environ['REQUEST_URI']} HTTP/1.1\r\n"
        fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        return b"".join([start.encode("latin-1"), fields.encode(), b"\r\n", body])

    def _exchange(self, method: str, message: bytes) -> webob.Response:
        deadline = time.monotonic() + self._settings.timeout_s
        # Nova may have closed an idle connection, so only what is safe to repeat uses one.
        if method in ("GET", "HEAD") and (pooled := self._take_idle()):
            with contextlib.suppress(_Stale):
                return self._exchange_on(pooled, method, message, deadline)
        try:
            return self._exchange_on(self._connect(), method, message, deadline)
        except _Stale:
            raise BackendError(503, "it closed the connection without a reply") from None

    def _exchange_on(
        self, server: socket.socket, method: str, message: bytes, deadline: float
    ) -> webob.Response:
        reply = _Reply(has_body=method != "HEAD")
        try:
            try:
                server.sendall(message)
            except (ConnectionError, ssl.SSLEOFError):
                raise _Stale from None
            response = reply.read(server, deadline)
        except BaseException:
            server.close()
            raise
        # A server that ignored a body could take it for a request, and answer that next.
        has_no_body = message.endswith(b"\r\n\r\n") and b"\r\nContent-Length: " not in message
        if reply.reusable and has_no_body and len(self._idle) < MAX_IDLE_CONNECTIONS:
            self._idle.append((server, time.monotonic()))
        else:
            server.close()
        return response

    def _take_idle(self) -> socket.socket | None:
        with contextlib.suppress(IndexError):
            while True:
                server, since = self._idle.pop()
                if time.monotonic() < since + LONGEST_IDLE_S:
                    return server
                server.close()
        return None

    def _connect(self) -> socket.socket:
        host = self._settings.nova_host
        try:
            server = socket.create_connection((host, self._settings.nova_port), CONNECT_TIMEOUT_S)
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return self._tls.wrap_socket(server, server_hostname=host) if self._tls else server
        except TimeoutError:
            raise BackendError(503, f"no connection in {CONNECT_TIMEOUT_S} s") from None
