"""Asks Nova, or `ovn-metadata serve`.

The client is our own because urllib3 was measured at 2.5 to 4 times the CPU. It also follows no
redirect, unpacks nothing, and obeys no web proxy of the environment.
"""

from __future__ import annotations

import contextlib
import functools
import re
import ssl
import time
from collections.abc import Generator
from typing import Any

import httptools
import webob

from ovn_metadata.http import timeouts
from ovn_metadata.model import Caller
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.backend import IS_URGENT, MOMENT_S, TIMEOUT_S, BackendError, Declined, Slow
from ovn_metadata.proxy.backends import signing
from ovn_metadata.proxy.backends.nova.connections import MAX_IDLE_CONNECTIONS, Connection, Pool
from ovn_metadata.proxy.backends.nova.reply import HungUp, Reply
from ovn_metadata.proxy.settings import Settings

_SENT_AT_ONCE_BYTES = 8192  # an idle connection's buffer takes that much
_CLIENT = re.compile(r"[!-~]{1,100}")  # the product and its version

_Steps = Generator[None, None, webob.Response]  # it yields before it takes more than a moment


class NovaBackend:
    """Signs a guest's request, and passes it on. Safe in any number of threads."""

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
        self._unanswered_since = 0.0  # by `time.time`

    def status(self) -> dict[str, Any]:
        timeout_s, unanswered_since = self._settings.timeout_s, self._unanswered_since
        if unanswered_since and time.time() >= unanswered_since + timeout_s:
            self._failed(f"no reply in {timeout_s:.0f} s")
        since, *problems = self._failure or [None]
        return {"url": self._url, "problems": problems, "failing_since": since}

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        return _advance(self._ask(request, caller), is_urgent=IS_URGENT in request.environ)

    def _ask(self, request: webob.Request, caller: Caller) -> _Steps:
        message = self._message(request, caller)
        timeout_s = request.environ.get(TIMEOUT_S, self._settings.timeout_s)
        self._unanswered_since = self._unanswered_since or time.time()
        try:
            response = yield from self._exchange(message, caller, time.monotonic() + timeout_s)
        except Declined:
            raise
        except BackendError as error:
            raise type(error)(error.status, self._failed(str(error))) from None
        except timeouts.EXPIRED:
            raise BackendError(504, self._failed(f"no reply in {timeout_s:.0f} s")) from None
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            raise BackendError(502, self._failed("its reply is not HTTP")) from None
        except OSError as error:
            raise BackendError(503, self._failed(error.strerror or str(error))) from None
        finally:
            self._unanswered_since = 0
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
        """Return the request. It has two of the guest's headers: others could name a guest."""
        environ, fields = request.environ, self._fields_of(caller)
        method, body = environ["REQUEST_METHOD"], b""
        if client := _CLIENT.match(environ.get("HTTP_USER_AGENT", "")):  # `serve` goes by it
            fields += b"User-Agent: %s\r\n" % client[0].encode()
        if content_type := environ.get("CONTENT_TYPE"):
            fields += _fields({"Content-Type": content_type})
        if environ["CONTENT_LENGTH"] != "0" or method not in ("GET", "HEAD"):
            body = request.body_file.read()  # `body` would spool a large one to the disk
            fields += b"Content-Length: %d\r\n" % len(body)
        start = f"{method} {environ['REQUEST_URI']} HTTP/1.1\r\n".encode("latin-1")
        return b"".join([start, fields, b"\r\n", body])

    def _exchange(self, message: bytes, caller: Caller, deadline: float) -> _Steps:
        # Nova may be closing an idle connection, so only what is safe to repeat uses one.
        if message.startswith((b"GET ", b"HEAD ")) and (pooled := self._pool.take(caller)):
            with contextlib.suppress(HungUp):
                return (yield from self._exchange_on(pooled, message, deadline))
        yield
        connection = self._pool.connect(caller, deadline)
        try:
            return (yield from self._exchange_on(connection, message, deadline))
        except HungUp:
            self._pool.invalidate(connection.address)
            raise BackendError(503, "it closed the connection without a reply") from None

    def _exchange_on(self, connection: Connection, message: bytes, deadline: float) -> _Steps:
        reply = Reply(has_body=not message.startswith(b"HEAD "))
        soon = min(time.monotonic() + MOMENT_S, deadline)
        try:
            connection.wait_until(soon if len(message) < _SENT_AT_ONCE_BYTES else deadline)
            try:
                connection.socket.sendall(message)
            except (ConnectionError, ssl.SSLEOFError):
                raise HungUp from None
            try:
                reply.receive(connection, soon)
            except timeouts.EXPIRED:
                yield
                reply.receive(connection, deadline)
            response = reply.response()
        except BaseException as error:
            connection.socket.close()
            if isinstance(error, timeouts.EXPIRED):
                self._pool.invalidate(connection.address)
            raise
        finally:
            reply.close()
        # A server that ignored a body could take it for a request, and answer that next.
        if reply.reusable and b"\r\nContent-Length: " not in message:
            self._pool.put_back(connection)
        else:
            connection.socket.close()
        return response


def _advance(steps: _Steps, *, is_urgent: bool = False) -> webob.Response:
    try:
        while True:
            next(steps)
            if is_urgent:
                raise Slow(functools.partial(_advance, steps))
    except StopIteration as end:
        response: webob.Response = end.value
        return response


def _fields(headers: dict[str, str]) -> bytes:
    if not "".join(headers.values()).replace("\t", "").isprintable():
        raise Declined(400, "refusing to send a header with a control character")
    return "".join([f"{name}: {value}\r\n" for name, value in headers.items()]).encode()
