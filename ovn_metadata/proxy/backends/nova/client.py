"""Asks Nova, or `ovn-metadata serve`.

The client is our own because urllib3 was measured at 2.5 to 4 times the CPU. It also follows no
redirect, unpacks nothing, and obeys no web proxy of the environment.
"""

from __future__ import annotations

import contextlib
import functools
import ssl
import time
from typing import Any

import httptools
import webob

from ovn_metadata.http import timeouts
from ovn_metadata.model import Caller
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.backend import DEADLINE, BackendError, Declined
from ovn_metadata.proxy.backends import signing
from ovn_metadata.proxy.backends.nova.connections import MAX_IDLE_CONNECTIONS, Connection, Pool
from ovn_metadata.proxy.backends.nova.reply import HungUp, Reply
from ovn_metadata.proxy.settings import Settings


class NovaBackend:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._pool = settings, Pool(settings)
        host = f"[{settings.nova_host}]" if ":" in settings.nova_host else settings.nova_host
        authority = f"{host}:{settings.nova_port}"
        self._url = f"{'https' if settings.tls else 'http'}://{authority}"
        host_field, secret = {"Host": authority}, settings.secret
        self._fields_of = functools.lru_cache(MAX_IDLE_CONNECTIONS)(
            lambda caller: _fields(host_field | signing.identity_headers(secret, caller))
        )
        self._failure: tuple[float, str] | None = None  # since when, and the latest cause

    def status(self) -> dict[str, Any]:
        since, *problems = self._failure or [None]
        return {"url": self._url, "problems": problems, "failing_since": since}

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        message, began = self._message(request, caller), time.monotonic()
        deadline = request.environ.get(DEADLINE) or began + self._settings.timeout_s
        try:
            response = self._exchange(request.method, message, caller, deadline)
        except Declined:
            raise
        except BackendError as error:
            raise type(error)(error.status, self._failed(str(error))) from None
        except timeouts.EXPIRED:
            raise BackendError(504, self._failed(f"no reply in {deadline - began:.0f} s")) from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BackendError(502, self._failed("its reply is not HTTP")) from None
        except OSError as error:
            raise BackendError(503, self._failed(error.strerror or str(error))) from None
        if (status := response.status_code) < 500:
            self._failure = None
        # Any guest can get a 500 from Nova, by asking for a path below a file.
        elif status != 500 or documents.is_standard(request.environ["REQUEST_URI"]):
            self._failed(f"it answers {status}")
        return response

    def _failed(self, cause: str) -> str:
        since, _ = self._failure or (time.time(), "")
        self._failure = failure = since, f"{self._url}: {cause}"
        return failure[1]

    def _message(self, request: webob.Request, caller: Caller) -> bytes:
        """Of the guest's headers only the content type is passed: others could name a guest."""
        environ, fields = request.environ, self._fields_of(caller)
        method, body = environ["REQUEST_METHOD"], b""
        if content_type := environ.get("CONTENT_TYPE"):
            fields += _fields({"Content-Type": content_type})
        if environ["CONTENT_LENGTH"] != "0" or method not in ("GET", "HEAD"):
            body = request.body_file.read()  # `body` would spool a large one to the disk
            fields += b"Content-Length: %d\r\n" % len(body)
        start = f"{method} {environ['REQUEST_URI']} HTTP/1.1\r\n".encode("latin-1")
        return b"".join([start, fields, b"\r\n", body])

    def _exchange(
        self, method: str, message: bytes, caller: Caller, deadline: float
    ) -> webob.Response:
        # Nova may be closing an idle connection, so only what is safe to repeat uses one.
        if method in ("GET", "HEAD") and (pooled := self._pool.take(caller)):
            with contextlib.suppress(HungUp):
                return self._exchange_on(pooled, method, message, deadline)
        connection = self._pool.connect(caller, deadline)
        try:
            return self._exchange_on(connection, method, message, deadline)
        except HungUp:
            self._pool.invalidate(connection.address)
            raise BackendError(503, "it closed the connection without a reply") from None

    def _exchange_on(
        self, connection: Connection, method: str, message: bytes, deadline: float
    ) -> webob.Response:
        reply = Reply(has_body=method != "HEAD")
        try:
            connection.wait_until(deadline)
            try:
                connection.socket.sendall(message)
            except (ConnectionError, ssl.SSLEOFError):
                raise HungUp from None
            response = reply.read(connection, deadline)
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, timeouts.EXPIRED):
                self._pool.invalidate(connection.address)
            raise
        # A server that ignored a body could take it for a request, and answer that next.
        if reply.reusable and b"\r\nContent-Length: " not in message:
            self._pool.put_back(connection)
        else:
            connection.socket.close()
        return response


def _fields(headers: dict[str, str]) -> bytes:
    if not "".join(headers.values()).replace("\t", "").isprintable():
        raise Declined(400, "refusing to send a header with a control character")
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()
