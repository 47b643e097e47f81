"""A guest's signed identity. The agent fetches it from the issuer, for every request anew."""

from __future__ import annotations

import dataclasses
import urllib.parse
from pathlib import Path

import webob

from ovn_metadata.config import State
from ovn_metadata.errors import Error
from ovn_metadata.http import wire
from ovn_metadata.proxy import probe
from ovn_metadata.proxy.backend import own_request
from ovn_metadata.proxy.stage import Exchange, Refusal, Stage
from ovn_metadata.proxy.stages import tokens
from ovn_metadata.system import control

PATH = "/latest/identity"
AGENT_TIMEOUT_S = 10

_SOCKET = Path(State(Path()).agent_socket.name)  # in our working directory


class Identity(Stage):
    """Answers `PATH` with a token, while identity is on."""

    def answer(self, exchange: Exchange) -> webob.Response:
        request, guest, settings = exchange.request, exchange.guest, self.context.settings
        if not settings.has_identity or request.environ["PATH_INFO"] != PATH:
            return self.next_stage(exchange)
        if request.method != "GET":
            return webob.Response(status=405, allow=["GET"], content_type="text/plain")
        if tokens.TOKEN_KEY not in request.environ:  # a bad one has not come this far
            raise tokens.refusal(401, exchange, "its identity needs a session token")
        if not (audience := _audience(request.environ["QUERY_STRING"])):
            raise tokens.refusal(400, exchange, wire.AUDIENCE_RULE)
        self._ask_backend(exchange)
        claim = {"instance": guest.instance, "project": guest.project, "audience": audience}
        try:
            status, text = control.ask(_SOCKET, "token", AGENT_TIMEOUT_S, key=exchange.key, **claim)
        except Error as error:
            status, text = 503, f"cannot ask the agent for an identity token: {error}"
        if status != 200:
            raise Refusal(status, "identity", text)
        response = tokens.secret(text)
        if not settings.allow_containers:
            response.headers[wire.LAST_HOP] = "yes"
        return response

    def _ask_backend(self, exchange: Exchange) -> None:
        """Refuse unless the instance is in the port's project: a tenant can set any `device_id`."""
        request = own_request(probe.PATH, HTTP_CACHE_CONTROL="no-cache")
        status = self.next_stage(dataclasses.replace(exchange, request=request)).status_code
        if status != 200:
            raise tokens.refusal(
                404 if status == 404 else 503,
                exchange,
                f"no identity, as the backend answers {status} for it in project "
                f"{exchange.guest.project!r}",
            )


def _audience(query: str) -> str:
    try:
        [audience] = urllib.parse.parse_qs(query, True, errors="strict")["audience"]
    except (KeyError, ValueError):
        return ""
    return audience if wire.is_audience(audience) else ""
