"""Session tokens as on AWS, and the signed identity for which a guest needs one.

A forged request can seldom be a PUT with a header of its choice. A session token is its own expiry
and a MAC over that and its owner, so none is stored. The key is this process's alone: after a
restart every token gets 401, on which clients fetch a new one.
"""

from __future__ import annotations

import base64
import dataclasses
import hmac
import os
import re
import time
import urllib.parse
from collections.abc import Callable
from pathlib import Path

import webob

from ovn_metadata.config import State
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Guest
from ovn_metadata.http import wire
from ovn_metadata.proxy import probe
from ovn_metadata.proxy.backend import own_request
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Exchange, Refusal
from ovn_metadata.system import control

PATH, IDENTITY_PATH = "/latest/api/token", "/latest/identity"
LIFETIME_HEADER = "X-aws-ec2-metadata-token-ttl-seconds"
MAX_LIFETIME_S = 21600
AGENT_TIMEOUT_S = 10

_TOKEN = re.compile(r"([0-9a-f]{12})[\w-]{43}=", re.ASCII)
_SOCKET = Path(State(Path()).agent_socket.name)  # in our working directory


class Tokens:
    """Hands out both kinds, and refuses a bad session token or a forwarded request."""

    def __init__(self, ask_backend: Callable[[Exchange], webob.Response]) -> None:
        self._ask_backend = ask_backend
        self._key, self._born = os.urandom(32), time.monotonic()

    def answer(self, exchange: Exchange, settings: Settings) -> webob.Response | None:
        """Return None for a request that is the backend's to answer."""
        environ = exchange.request.environ
        is_for_token = environ["PATH_INFO"] == PATH
        # haproxy, ours or Neutron's, adds one X-Forwarded-For after any that the guest sent.
        is_forwarded = "," in environ["HTTP_X_FORWARDED_FOR"] or "HTTP_FORWARDED" in environ
        if is_forwarded and (is_for_token or exchange.caller.guard.refuse_forwarded):
            rule = "it asks for a session token" if is_for_token else "refuse_forwarded is set"
            raise _refusal(403, exchange, f"a proxy in the guest passed the request on, and {rule}")
        if is_for_token:
            return _unless_method("PUT", exchange) or self._issue(exchange)
        token = environ.get("HTTP_X_AWS_EC2_METADATA_TOKEN")
        if token is not None and not self._is_good(token, exchange):
            raise _refusal(401, exchange, "its session token has expired, or is not its own")
        if settings.has_identity and environ["PATH_INFO"] == IDENTITY_PATH:
            return _unless_method("GET", exchange) or self._identity(exchange, token, settings)
        return None

    def _issue(self, exchange: Exchange) -> webob.Response:
        text = exchange.request.headers.get(LIFETIME_HEADER, "").strip()
        if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_LIFETIME_S:
            raise _refusal(400, exchange, f"{LIFETIME_HEADER} must be 1 to {MAX_LIFETIME_S}")
        expiry = f"{self._age_ms(exchange) + 1000 * int(text):012x}"
        return _secret(self._seal(expiry, exchange.guest), {LIFETIME_HEADER: str(int(text))})

    def _is_good(self, token: str, exchange: Exchange) -> bool:
        found = _TOKEN.fullmatch(token.strip())
        return bool(
            found
            and hmac.compare_digest(found[0], self._seal(found[1], exchange.guest))
            and self._age_ms(exchange) < int(found[1], 16)
        )

    def _age_ms(self, exchange: Exchange) -> int:
        """Return this proxy's age: a clock that never steps, and hides the host's uptime."""
        return int(1000 * (exchange.began - self._born))

    def _seal(self, expiry: str, guest: Guest) -> str:
        sealed = ascii((expiry, guest.instance, guest.project)).encode()
        return expiry + base64.urlsafe_b64encode(hmac.digest(self._key, sealed, "sha256")).decode()

    def _identity(
        self, exchange: Exchange, token: str | None, settings: Settings
    ) -> webob.Response:
        """Have the agent fetch a token from the issuer, for every request anew."""
        if not token:
            raise _refusal(401, exchange, "its identity needs a session token")
        if not (audience := _audience(exchange.request.environ["QUERY_STRING"])):
            raise _refusal(400, exchange, wire.AUDIENCE_RULE)
        # A tenant can give a port any `device_id`. The backend knows the instance's project.
        request, guest = own_request(probe.PATH, HTTP_CACHE_CONTROL="no-cache"), exchange.guest
        status = self._ask_backend(dataclasses.replace(exchange, request=request)).status_code
        if status != 200:
            cause = f"no identity, as the backend answers {status} for it in {guest.project!r}"
            raise _refusal(404 if status == 404 else 503, exchange, cause)
        claim = {"instance": guest.instance, "project": guest.project, "audience": audience}
        try:
            status, text = control.ask(_SOCKET, "token", AGENT_TIMEOUT_S, key=exchange.key, **claim)
        except Error as error:
            status, text = 503, f"cannot ask the agent for an identity token: {error}"
        if status != 200:
            raise Refusal(status, "identity", text)
        return _secret(text, {} if settings.allow_containers else {wire.LAST_HOP: "yes"})


def _audience(query: str) -> str:
    try:
        [audience] = urllib.parse.parse_qs(query, True, errors="strict")["audience"]
    except (KeyError, ValueError):
        return ""
    return audience if wire.is_audience(audience) else ""


def _unless_method(method: str, exchange: Exchange) -> webob.Response | None:
    if exchange.request.method == method:
        return None
    return webob.Response(status=405, allow=[method], content_type="text/plain")


def _secret(token: str, headers: dict[str, str]) -> webob.Response:
    response = webob.Response(token, content_type="text/plain", cache_control="no-store")
    response.headers.update(**headers)
    return response


def _refusal(status: int, exchange: Exchange, cause: str) -> Refusal:
    return Refusal(status, "token", f"refusing instance {exchange.guest.instance}: {cause}")
