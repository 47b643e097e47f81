"""Turns a client's bytes into WSGI environments, as RFC 9112 frames them. llhttp parses."""

from __future__ import annotations

import functools
import io
import re
import urllib.parse
from collections import deque
from typing import Any

import httptools

from ovn_metadata.http.wire import MAX_BODY_BYTES, Refused

MAX_HEADER_BYTES = 32 * 1024  # above what haproxy lets through, with its own additions

_PROTOCOLS = {"1.0": "HTTP/1.0", "1.1": "HTTP/1.1"}
_REQUEST_LINE = re.compile(rb"[\w!#$%&'*+.^`|~-]+ \S+ HTTP/1\.[01]\r\n")
_HOST = re.compile(r"(\[[\w:.%-]+\]|[\w.~%!$&'()*+;=-]*)(:\d*)?", re.ASCII)
_ABSOLUTE = re.compile(r"^[^/]*://[^/?]*/?")  # the form that a client sends to a web proxy
_LISTS = frozenset({"HTTP_HOST", "HTTP_TRANSFER_ENCODING", "HTTP_X_FORWARDED_FOR"})


@functools.lru_cache(64)
def _environ_key(name: bytes) -> str:
    return "" if b"_" in name else "HTTP_" + name.decode("latin-1").upper().replace("-", "_")


class Requests:
    """The requests on one connection. The `on_` methods are llhttp's.

    `feed` adds to `complete`. It sets `refusal` for a request that comes after those, and
    `expects_continue` if the client awaits our word before it sends a body.
    """

    def __init__(self, base: dict[str, Any], *, needs_host: bool) -> None:
        self.complete: deque[dict[str, Any]] = deque()
        self.refusal = 0
        self.expects_continue = self.has_begun = False
        self._base, self._needs_host = base, needs_host
        self._parser = httptools.HttpRequestParser(self)
        self._unfinished_bytes = 0
        self._resuming = False

    def feed(self, data: bytes) -> None:
        self._unfinished_bytes += len(data)
        while data:
            try:
                self._parser.feed_data(data)
                data = b""
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError as error:
                is_unknown = isinstance(error, httptools.HttpParserInvalidMethodError)
                if is_unknown and not self.complete and _REQUEST_LINE.match(data):
                    self.refusal = 501
                self.refusal = self.refusal or 400
                return
        if self._unfinished_bytes > 4 * (MAX_HEADER_BYTES + MAX_BODY_BYTES):
            self.refusal = 431  # one endless header, which llhttp hands over only at its end

    def close(self) -> None:
        del self._parser  # which refers to us: the bytes go now, and not at a collection

    def _decline_upgrade(self) -> bytes:
        """llhttp stops before such a request's body. Return a head with which it reads on."""
        self._parser, self._resuming = httptools.HttpRequestParser(self), True
        if "HTTP_TRANSFER_ENCODING" in self._environ:
            return b"PUT / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
        return b"PUT / HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % self._length

    def _refuse(self, status: int) -> None:
        self.refusal = status
        raise Refused(status)  # which stops the parser

    def on_message_begin(self) -> None:
        if not self._resuming:
            self._environ, self._target, self._body = dict(self._base), b"", bytearray()
            self._header_bytes, self._in_head, self.has_begun = 0, True, True

    def on_url(self, part: bytes) -> None:
        if self._in_head:
            self._target += part
            self._header_bytes = len(self._target)
            if self._header_bytes > MAX_HEADER_BYTES:
                self._refuse(414)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._header_bytes += len(name) + len(value)
        if self._header_bytes > MAX_HEADER_BYTES:
            self._refuse(431)
        # Trailers are not read. WSGI would spell X_Forwarded_For as it does X-Forwarded-For. Of a
        # repeated header the last counts: the haproxy of Neutron's agent appends its own.
        if self._in_head and (key := _environ_key(name)):
            text = value.rstrip(b" \t").decode("latin-1")
            if key in self._environ and key in _LISTS:
                text = f"{self._environ[key]}, {text}"
            self._environ[key] = text

    def on_headers_complete(self) -> None:
        if not self._in_head:
            return
        self._in_head, environ = False, self._environ
        environ["REQUEST_METHOD"] = self._parser.get_method().decode()
        environ["SERVER_PROTOCOL"] = _PROTOCOLS.get(self._parser.get_http_version())
        environ["server.keep_alive"] = self._parser.should_keep_alive()
        if "HTTP_CONTENT_TYPE" in environ:
            environ["CONTENT_TYPE"] = environ.pop("HTTP_CONTENT_TYPE")
        self._length = int(environ.pop("HTTP_CONTENT_LENGTH", 0))
        if status := self._fault(environ):
            self._refuse(status)
        if "HTTP_EXPECT" in environ and environ["SERVER_PROTOCOL"] == "HTTP/1.1":
            self.expects_continue = environ["HTTP_EXPECT"].lower() == "100-continue"

    def _fault(self, environ: dict[str, Any]) -> int:
        protocol, coding = environ["SERVER_PROTOCOL"], environ.get("HTTP_TRANSFER_ENCODING")
        if not protocol:
            return 505
        if coding is not None and (coding := coding.lower()) != "chunked":
            return 501 if coding.endswith("chunked") else 400
        if coding and protocol == "HTTP/1.0":
            return 400
        if self._needs_host:
            host = environ.get("HTTP_HOST")
            if protocol == "HTTP/1.1" if host is None else not _HOST.fullmatch(host):
                return 400
        if environ["REQUEST_METHOD"] == "CONNECT":
            return 501
        return 413 if self._length > MAX_BODY_BYTES else 0

    def on_body(self, part: bytes) -> None:
        self._body += part
        if len(self._body) > MAX_BODY_BYTES:
            self._refuse(413)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        environ, target = self._environ, self._target.decode("latin-1")
        if not target.startswith("/"):
            target = "/" if target == "*" else _ABSOLUTE.sub("/", target)
        path, _, environ["QUERY_STRING"] = target.partition("?")
        environ["REQUEST_URI"] = target
        environ["PATH_INFO"] = urllib.parse.unquote(path, "latin-1")
        environ["CONTENT_LENGTH"] = str(len(self._body))
        environ["wsgi.input"] = io.BytesIO(self._body)
        self.complete.append(environ)
        self.expects_continue = self.has_begun = self._resuming = False
        self._unfinished_bytes = 0
