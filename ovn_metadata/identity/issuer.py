"""The issuer's WSGI application: tokens for hosts with a certificate, keys for everybody."""

from __future__ import annotations

import json
import logging
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jwt
import webob

from ovn_metadata.http import wire
from ovn_metadata.identity import claim, keys
from ovn_metadata.identity.claim import Claim, Refused
from ovn_metadata.identity.placement import Owner
from ovn_metadata.system import log_once

LOG = logging.getLogger(__name__)

LIFETIME_S = 300
CACHE_S = 300  # how long a verifier may keep our keys
BURST, TOKENS_A_SECOND = 100, 2  # for one instance
MAX_FIELD_CHARS = 1024
DISCOVERY_PATH, KEYS_PATH = "/.well-known/openid-configuration", "/.well-known/jwks.json"

# Nothing that separates the subject's parts, is a wildcard in a policy, or looks like either.
_PLAIN_ID = re.compile(r"[A-Za-z0-9_.@-]{1,255}")


class Allowances:
    """A token bucket for each instance, kept as the moment at which it will be full again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._full_at: dict[Owner, float] = {}
        self._prune_at = 0.0

    def take(self, owner: Owner, now: float) -> bool:
        with self._lock:
            if now > self._prune_at:
                self._full_at = {each: at for each, at in self._full_at.items() if at > now}
                self._prune_at = now + BURST / TOKENS_A_SECOND
            full_at = max(self._full_at.get(owner, now), now) + 1 / TOKENS_A_SECOND
            if full_at > now + BURST / TOKENS_A_SECOND:
                return False
            self._full_at[owner] = full_at
            return True


class Issuer:
    """`confirm(claim, host)` returns whom a token may name."""

    def __init__(
        self,
        url: str,
        directory: keys.KeyDirectory,
        confirm: Callable[[Claim, str], Owner],
    ) -> None:
        self._url, self._directory, self._confirm = url, directory, confirm
        self._warn = log_once.LogOnce(LOG, log_once.FLOOD_S).warn
        self._allowances = Allowances()
        self._routes = {
            claim.PATH: (("POST",), self._token),
            DISCOVERY_PATH: (("GET", "HEAD"), self._discovery),
            KEYS_PATH: (("GET", "HEAD"), self._key_set),
        }

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        try:
            response = self._answer(webob.Request(environ))
        except Refused as refused:
            response = webob.Response(json={"error": str(refused)}, status=refused.status)
        return response(environ, start_response)

    def _answer(self, request: webob.Request) -> webob.Response:
        for path, (methods, answer) in self._routes.items():
            # A load balancer may or may not pass on the path of our URL.
            if request.environ["PATH_INFO"].endswith(path):
                if request.method not in methods:
                    return webob.Response(status=405, allow=methods)
                return answer(request)
        raise Refused(404, f"no such path; see {self._url.rstrip('/')}{DISCOVERY_PATH}")

    def _discovery(self, _: webob.Request) -> webob.Response:
        return _public(
            issuer=self._url,
            jwks_uri=self._url.rstrip("/") + KEYS_PATH,
            response_types_supported=["id_token"],
            subject_types_supported=["public"],
            id_token_signing_alg_values_supported=[keys.ALGORITHM],
        )

    def _key_set(self, _: webob.Request) -> webob.Response:
        return _public(keys=[key.jwk for key in keys.published(self._keys(), time.time())])

    def _keys(self) -> Sequence[keys.Key]:
        if found := self._directory.read(lambda problem: self._warn("key", problem)):
            return found
        self._warn("key", f"there is no usable key in {self._directory.path}")
        raise Refused(503, "the issuer has no usable key")

    def _token(self, request: webob.Request) -> webob.Response:
        host = _host(request.environ["server.peer_certificate"])
        asked = _claim(request.body)
        try:
            token = self._sign(asked, host)
        except Refused as refused:
            self._warn(
                f"refusal {refused.status}",
                f"refusing host {host!r} a token for instance {asked.instance!r} of project "
                f"{asked.project!r}: {refused}",
            )
            raise
        return webob.Response(json={"token": token}, cache_control="no-store")

    def _sign(self, asked: Claim, host: str) -> str:
        instance, project = owner = self._confirm(asked, host)
        if not all(map(_PLAIN_ID.fullmatch, owner)):
            raise Refused(403, "the instance and its project need ids of A-Z, a-z, 0-9 and _.@-")
        # After the check of the host, so that no other can use up an instance's allowance.
        if not self._allowances.take(owner, time.monotonic()):
            raise Refused(429, f"the instance asks for more than {TOKENS_A_SECOND} a second")
        now = int(time.time())
        key = keys.signer(self._keys(), now)
        claims = {
            "iss": self._url,
            "sub": f"project:{project}:instance:{instance}",
            "aud": asked.audience,
            "iat": now,
            "nbf": now,
            "exp": now + LIFETIME_S,
            "jti": str(uuid.uuid4()),
            "project_id": project,
            "instance_id": instance,
        }
        token = jwt.encode(claims, key.private, keys.ALGORITHM, {"kid": key.id})
        LOG.info(
            "signed token %s with key %s: instance %s, project %s, host %r, audience %r",
            *(claims["jti"], key.id, instance, project, host, asked.audience),
        )
        return token


def _public(**document: object) -> webob.Response:
    return webob.Response(json=document, cache_control=f"public, max-age={CACHE_S}")


def _host(certificate: dict[str, Any] | None) -> str:
    """Return the name as ovsdb-server reads it: without the ` id:UUID` that ovs-pki appends."""
    for part in (certificate or {}).get("subject", ()):
        for attribute, value in part:
            if attribute == "commonName":
                return str(value).partition(" id:")[0]
    raise Refused(403, "a token needs a client certificate with a common name")


def _claim(body: bytes) -> Claim:
    """A later release's host may send further fields."""
    try:
        fields = json.loads(body)
        asked = Claim(*(fields[name] for name in Claim._fields))
    except (ValueError, TypeError, KeyError, RecursionError):
        raise Refused(400, f"send a JSON object with {', '.join(Claim._fields)}") from None
    if not all(isinstance(each, str) and len(each) <= MAX_FIELD_CHARS for each in asked):
        raise Refused(400, f"each field must be text of at most {MAX_FIELD_CHARS} characters")
    if not wire.is_audience(asked.audience):
        raise Refused(400, wire.AUDIENCE_RULE)
    return asked
