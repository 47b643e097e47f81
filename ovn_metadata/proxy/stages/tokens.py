"""The defences against forged requests: `refuse_forwarded`, and session tokens as on AWS.

A forged request can seldom be a PUT with a header of its choice. A token is its own expiry and a
MAC over that and its owner, so none is stored. The key is this process's alone: after a restart
every token gets 401, on which clients fetch a new one.
"""

from __future__ import annotations

import base64
import hmac
import os
import re
import time

import webob

from ovn_metadata.guest_table import Guest
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage

PATH = "/latest/api/token"
LIFETIME_HEADER = "X-aws-ec2-metadata-token-ttl-seconds"
TOKEN_KEY = "HTTP_X_AWS_EC2_METADATA_TOKEN"  # X-aws-ec2-metadata-token, in the environment
MAX_LIFETIME_S = 21600

_TOKEN = re.compile(r"([0-9a-f]{12})[\w-]{43}=", re.ASCII)


class Tokens(Stage):
    """Hands out session tokens, and refuses a bad one or a forwarded request."""

    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._key, self._born = os.urandom(32), time.monotonic()

    def answer(self, exchange: Exchange) -> webob.Response:
        environ = exchange.request.environ
        is_for_token = environ["PATH_INFO"] == PATH
        # haproxy, ours or Neutron's, adds one X-Forwarded-For after any that the guest sent.
        is_forwarded = "," in environ["HTTP_X_FORWARDED_FOR"] or "HTTP_FORWARDED" in environ
        if is_forwarded and (is_for_token or exchange.caller.guard.refuse_forwarded):
            rule = "it asks for a session token" if is_for_token else "refuse_forwarded is set"
            raise refusal(403, exchange, f"a proxy in the guest passed the request on, and {rule}")
        if is_for_token:
            return self._issue(exchange)
        if (token := environ.get(TOKEN_KEY)) is not None and not self._is_good(token, exchange):
            raise refusal(401, exchange, "its session token has expired, or is not its own")
        return self.next_stage(exchange)

    def _issue(self, exchange: Exchange) -> webob.Response:
        request = exchange.request
        if request.method != "PUT":
            return webob.Response(status=405, allow=["PUT"], content_type="text/plain")
        text = request.headers.get(LIFETIME_HEADER, "").strip()
        if not re.fullmatch(r"[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_LIFETIME_S:
            raise refusal(400, exchange, f"{LIFETIME_HEADER} must be 1 to {MAX_LIFETIME_S}")
        expiry = f"{self._age_ms(exchange) + 1000 * int(text):012x}"
        response = secret(self._seal(expiry, exchange.guest))
        response.headers[LIFETIME_HEADER] = str(int(text))
        return response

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
        mac = hmac.digest(
            self._key, ascii((expiry, guest.instance, guest.project)).encode(), "sha256"
        )
        return expiry + base64.urlsafe_b64encode(mac).decode()


def secret(token: str) -> webob.Response:
    """Return a reply with a token, which no cache may keep."""
    return webob.Response(token, content_type="text/plain", cache_control="no-store")


def refusal(status: int, exchange: Exchange, cause: str) -> Refusal:
    return Refusal(status, "token", f"refusing instance {exchange.guest.instance}: {cause}")
