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
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import (
    NOBODY,
    Context,
    Exchange,
    NextStage,
    Refusal,
    Stage,
    last_value,
)
from ovn_metadata.proxy.stages import STAGES
from ovn_metadata.proxy.stages.forward import Forward
from ovn_metadata.system import log_once

LOG = logging.getLogger(__name__)


class Application:
    """The proxy as a WSGI application. Call `configure` before the first request."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self._warnings = log_once.LogOnce(LOG, log_once.FLOOD_S)
        self._forward = Forward(context)
        self._stages: list[Stage] = []
        self._answer: NextStage = self._forward.answer
        for stage in reversed(STAGES):
            self._stages.append(stage(context, self._answer))
            self._answer = self._stages[-1].answer

    def configure(self, settings: Settings) -> None:
        before, self.context.settings = self.context.settings, settings
        self._forward.signature.restart(is_changed=settings.signer != before.signer)

    def prune(self) -> None:
        """Forget the guests that have left, and what has aged."""
        guests = self.context.table.guests()
        self.context.activity.keep_only({guest.port for guest in guests.values()})
        self._forward.prune(guests)
        for stage in self._stages:
            stage.prune(guests)

    def status(self) -> dict[str, Any]:
        return self._forward.status()

    def probe(self, caller: Caller) -> dict[str, Any]:
        """Ask the backend as that guest would, for the operator's tools."""
        guests, host_guard = self.context.table.guests().values(), self.context.settings.guard
        guest = next((each for each in guests if each.instance == caller.instance), None)
        guard = guest.caller(caller.address, host_guard).guard if guest else Guard(1, True)
        return self._forward.signature.ask(caller._replace(guard=guard))

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        response = self.respond(webob.Request(environ))
        start_response(response.status, response.headerlist)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else response.app_iter

    def respond(self, request: webob.Request) -> webob.Response:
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
            response = _plain(503)
            response.headers[wire.HANG_UP] = "yes"
        except Refusal as refusal:
            response, kind, exchange.remark = _plain(refusal.status), refusal.kind, str(refusal)
            if refusal.status in (429, 503):
                response.retry_after = 1
            # cloud-init races IPv6 against IPv4, and takes the first reply, even a refusal.
            if refusal.unidentified and ":" in key.address:
                response.headers[wire.HANG_UP] = "yes"
        if exchange.remark:
            self._warnings.warn(kind, exchange.remark)
        self.context.activity.answered(
            key,
            None if exchange.guest is NOBODY else exchange.guest,
            request.environ["REQUEST_METHOD"],
            request.environ["REQUEST_URI"],
            response.status_code,
            time.monotonic() - exchange.began,
            exchange.remark,
        )
        return response


def _plain(status: int) -> webob.Response:
    response = webob.Response(status=status, content_type="text/plain")
    response.text = f"{response.status}\n"
    return response
