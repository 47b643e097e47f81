"""A stand-in for Nova's metadata API.

It shares no code with the proxy, so that a mistake in parsing or signing cannot cancel itself out.
"""

from __future__ import annotations

import contextlib
import hashlib
import hmac
import http.server
import itertools
import json
import socket
import ssl
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ovn_metadata.sandbox import seal
from ovn_metadata.sandbox.agent import NOVA_PORT, SECRET
from ovn_metadata.sandbox.tls import Identity
from ovn_metadata.system import threads

PORT = NOVA_PORT

_SIGNATURE_CHECK = "00000000-0000-0000-0000-000000000000", "/openstack"


@dataclass(frozen=True)
class Answer:
    """What the stand-in is to say."""

    status: int = 200
    body: bytes | None = None  # None: the echo
    content_type: str = "application/json"
    delay_s: float = 0
    headers: dict[str, str] = field(default_factory=dict)


class Nova:
    """Checks each request's signature, adds it to `requests`, and answers with that as JSON.

    The keys are instance, project, address, method, path, body, headers (by lower-case name) and
    connection (a serial number). `answers` holds other answers, by path, and `decide` may
    give one for any request.
    """

    def __init__(self, port: int = PORT) -> None:
        self.port, self.secret = port, SECRET
        self.requests: list[dict[str, Any]] = []
        self.checks: list[dict[str, Any]] = []  # the proxy's own, of its signature
        self.answers: dict[str, Answer] = {}
        self.decide: Callable[[dict[str, Any]], Answer | None] = lambda request: None
        self.delay_s = 0.0  # before every answer
        self._server: _Server | None = None
        self.start()

    def start(self, identity: Identity | None = None, client_ca: Path | None = None) -> None:
        """Listen anew: with TLS if given an identity, and only to clients of `client_ca`."""
        seal.require()
        self.stop()
        self._server = _Server(self, identity, client_ca)

    def stop(self) -> None:
        """Stop listening, and hang up on every client."""
        if self._server:
            self._server.abort_connections()
            self._server = None


class _Server:
    """One listening socket, and a thread for each of its clients."""

    def __init__(self, nova: Nova, identity: Identity | None, client_ca: Path | None) -> None:
        self.nova, self._listener = nova, socket.create_server(("", nova.port), backlog=1024)
        if identity:
            tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=client_ca)
            tls.verify_mode = ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE
            tls.load_cert_chain(*identity)
            self._listener = tls.wrap_socket(self._listener, True, do_handshake_on_connect=False)
        self._sockets = {self._listener}
        threads.start("nova", self._accept_all)

    def _accept_all(self) -> None:
        with contextlib.suppress(OSError):
            for serial in itertools.count(1):
                client, peer = self._listener.accept()
                self._sockets.add(client)
                threads.start("nova", self._converse, client, (peer[0], serial))

    def _converse(self, client: socket.socket, origin: tuple[str, int]) -> None:
        with client, contextlib.suppress(OSError):
            _Handler(client, origin, self)  # type: ignore[arg-type]
        self._sockets.discard(client)

    def abort_connections(self) -> None:
        for open_socket in [self._listener, *self._sockets.copy()]:
            with contextlib.suppress(OSError):
                socket.socket.shutdown(open_socket, socket.SHUT_RDWR)
        self._listener.close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = -1
    server: Any

    def do_GET(self) -> None:
        nova: Nova = self.server.nova
        request = self._read()
        is_check = (request["instance"], self.path) == _SIGNATURE_CHECK
        (nova.checks if is_check else nova.requests).append(request)
        answer = (
            self._refusal(nova.secret)
            or (Answer(404) if is_check else nova.decide(request))
            or nova.answers.get(self.path, Answer())
        )
        body = json.dumps(request).encode() if answer.body is None else answer.body
        time.sleep(nova.delay_s + answer.delay_s)
        self.send_response(answer.status)
        for name, value in {
            "Content-Type": answer.content_type,
            "Content-Length": str(len(body)),
            **answer.headers,
        }.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_PATCH = do_OPTIONS = do_GET

    def _read(self) -> dict[str, Any]:
        headers = {name.lower(): ", ".join(self.headers.get_all(name, [])) for name in self.headers}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        return {
            "instance": headers.get("x-instance-id"),
            "project": headers.get("x-tenant-id"),
            "address": headers.get("x-forwarded-for"),
            "method": self.command,
            "path": self.requestline.split()[1],
            "body": body.decode("latin-1"),
            "headers": headers,
            "connection": self.client_address[1],
        }

    def _refusal(self, secret: str) -> Answer | None:
        instance, project, signature = (
            self.headers.get(f"X-{name}")
            for name in ("Instance-ID", "Tenant-ID", "Instance-ID-Signature")
        )
        if instance is None or project is None or signature is None:
            return Answer(400, b"an identity header is missing", "text/plain")
        if signature != hmac.new(secret.encode(), instance.encode(), hashlib.sha256).hexdigest():
            return Answer(403, b"the signature is wrong", "text/plain")
        return None

    def log_message(self, *_: Any) -> None:
        pass
