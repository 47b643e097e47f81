"""The webob application: it passes each request through the stages, and records the outcome."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable
from typing import Any

import webob

from ovn_metadata.guest_table import Key
from ovn_metadata.http import wire
from ovn_metadata.model import Caller, Guard
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import NOBODY, Context, Exchange, Refusal, last_value
from ovn_metadata.proxy.stages import forward, identify, limits, tokens
from ovn_metadata.system import log_once

LOG = logging.getLogger(__name__)


class Application:
    """The proxy as a WSGI application. Call `configure` before the first request."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._warnings = log_once.LogOnce(LOG, log_once.FLOOD_S)
        self._identify, self._limits = identify.Identify(context), limits.Limits()
        self._forward = forward.Forward(context)
        self._tokens = tokens.Tokens(self._forward.answer)

    def configure(self, settings: Settings) -> None:
        before, self.context.settings = self.context.settings, settings
        self._forward.signature.restart(before, settings)

    def prune(self) -> None:
        """Forget the guests that have left, and what has aged."""
        guests = self.context.table.guests()
        self.context.activity.keep_only({guest.port for guest in guests.values()})
        self._forward.prune(guests)
        self._identify.prune()
        self._limits.prune(guests)

    def status(self) -> dict[str, Any]:
        return self._forward.status()

    def probe(self, caller: Caller) -> dict[str, Any]:
        """Ask the backend as that guest would, for the operator's tools."""
        guests, host_guard = self.context.table.guests().values(), self.context.settings.guard
        guest = next((each for each in guests if each.instance == caller.instance), None)
        guard = guest.caller(caller.address, host_guard).guard if guest else Guard(1, True)
        return self._forward.signature.ask(caller._replace(guard=guard))

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        response = self._respond(webob.Request(environ))
        start_response(response.status, response.headerlist)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else response.app_iter

    def _respond(self, request: webob.Request) -> webob.Response:
        key = Key(last_value(request, wire.SCOPE), last_value(request, wire.SOURCE))
        if not key.scope:  # a health probe, straight to the socket
            return _plain(404)
        exchange, kind = Exchange(request, key, time.monotonic()), "remark"
        try:
            response = self._answer(exchange)
        except ConnectionAbortedError:
            if not exchange.continued_at:
                raise
            # After an interim reply haproxy would not ask the next proxy, but answer 502.
            # cloud-init asks again if its connection is closed.
            response = _plain(503, hangs_up=True)
        except Refusal as refusal:
            kind, exchange.remark = refusal.kind, str(refusal)
            is_unidentified = isinstance(refusal, identify.Unidentified)
            # cloud-init races IPv6 against IPv4, and takes the first reply, even a refusal.
            response = _plain(refusal.status, hangs_up=is_unidentified and ":" in key.address)
            if is_unidentified and refusal.status == 503 and self._identify.answers_probe(exchange):
                exchange.remark += "; answering its probe, so that it asks on"
                response = documents.version_list()
        if exchange.remark:
            self._warnings.warn(kind, exchange.remark)
        guest = None if exchange.guest is NOBODY else exchange.guest
        outcome = response.status_code, time.monotonic() - exchange.began, exchange.remark
        self.context.activity.answered(key, guest, request.environ, outcome)
        return response

    def _answer(self, exchange: Exchange) -> webob.Response:
        """Take a request through the stages. Any of them may raise Refusal."""
        settings = self.context.settings
        self._identify.identify(exchange)
        self._limits.enter(exchange, settings.rate_limit)
        try:
            response = self._tokens.answer(exchange, settings) or self._forward.answer(exchange)
        finally:
            self._limits.leave(exchange.guest.instance)
        self._identify.confirm(exchange)
        return response


def _plain(status: int, *, hangs_up: bool = False) -> webob.Response:
    response = webob.Response(status=status, content_type="text/plain")
    response.text = f"{response.status}\n"
    if status in (429, 503):
        response.retry_after = 1
    if hangs_up:
        response.headers[wire.HANG_UP] = "yes"
    return response
