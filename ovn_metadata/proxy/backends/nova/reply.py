"""Reads a reply with llhttp, and passes it on as it is: nothing is followed or unpacked."""

from __future__ import annotations

import ssl

import httptools
import webob

from ovn_metadata.proxy import memory
from ovn_metadata.proxy.backend import BackendError
from ovn_metadata.proxy.backends.nova.connections import Connection

MAX_REPLY_BYTES = 32 * memory.MIB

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


class HungUp(Exception):
    """The connection was closed before any of the reply came."""


class Reply:
    """One reply as it arrives. The `on_` methods are llhttp's."""

    def __init__(self, has_body: bool) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._has_body = has_body
        self._status, self._reason = 0, b""
        self._headers: list[tuple[str, str]] = []
        self._body = memory.Body()
        self._announced_bytes = self._received = 0
        self._done = self._is_framed = self.reusable = False

    def on_message_begin(self) -> None:
        if self._done:
            raise ValueError("more than one reply")

    def on_status(self, part: bytes) -> None:
        self._reason += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._status:  # a trailer
            return
        if (lower := name.lower()) == b"content-length" and self._has_body:
            self._is_framed, self._announced_bytes = True, int(value)
        elif lower == b"transfer-encoding":
            self._is_framed = True
        elif lower not in _NOT_PASSED:
            self._headers.append((name.decode("latin-1"), value.decode("latin-1")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) < 200:  # an interim reply
            self._reason, self._headers = b"", []
        else:
            self._status, self._done = status, not self._has_body

    def on_body(self, part: bytes) -> None:
        if self._body and len(self._body[-1]) < 4096:  # a part costs more than its bytes
            part = self._body.pop() + part
        self._body.append(part)

    def on_message_complete(self) -> None:
        if self._status:
            self._done, self.reusable = True, self._has_body and self._parser.should_keep_alive()

    def response(self) -> webob.Response:
        if self._has_body and self._status not in (204, 304):
            self._headers.append(("Content-Length", str(sum(map(len, self._body)))))
        status = f"{self._status} {self._reason.decode('latin-1') or '-'}"
        return webob.Response(status=status, headerlist=self._headers, app_iter=self._body)

    def close(self) -> None:
        del self._parser, self._body  # a cycle or a traceback would keep the bytes

    def receive(self, connection: Connection, deadline: float) -> None:
        """Read to the reply's end. After a time-out it may be called again."""
        while not self._done:
            connection.wait_until(deadline)
            try:
                data = connection.socket.recv(65536)
            except (ConnectionError, ssl.SSLEOFError):
                if self._received:
                    raise
                data = b""
            if not data:
                if not self._received:
                    raise HungUp
                if not self._status or self._is_framed:
                    raise BackendError(502, "its reply was cut short")
                return
            self._received += len(data)
            self._parser.feed_data(data)
            size = self._received
            if self._announced_bytes:  # then the head is left out, unless it is large
                size = max(self._announced_bytes, self._received - memory.SMALL_BYTES)
            if size > memory.SMALL_BYTES:
                if size > MAX_REPLY_BYTES:
                    raise BackendError(502, f"its reply is over {MAX_REPLY_BYTES} bytes")
                self._body.reserve(connection.caller.instance, size)
