"""The issuer's WSGI application: tokens for hosts with a certificate, keys for everybody."""

from __future__ import annotations

import functools
import json
import logging
import math
import re
import threading
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

import jwt
import prometheus_client
import webob

from ovn_metadata.errors import Error
from ovn_metadata.http import wire
from ovn_metadata.http.wire import Claim, Refused
from ovn_metadata.identity import keys
from ovn_metadata.identity.audit import Audit
from ovn_metadata.identity.placement import Owner, Placement
from ovn_metadata.system import log_once

LOG = logging.getLogger(__name__)

LIFETIME_S = 300
CACHE_S = 300  # how long a verifier may keep our keys
BURST, TOKENS_A_SECOND = 100, 2  # for one instance
MAX_FIELD_CHARS = 1024
HEALTH_GOOD_FOR_S = 2  # anybody may ask, and an answer costs the southbound a transaction
CHECK_SCHEDULE_EVERY_S = 300
CLAIMS = ("iss", "sub", "aud", "iat", "nbf", "exp", "jti", "project_id", "instance_id")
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
    """Signs for whom `placement` confirms, with the keys in `directory`."""

    def __init__(self, url: str, directory: keys.KeyDirectory, placement: Placement) -> None:
        self._url, self._directory, self._placement = url, directory, placement
        self._registry = prometheus_client.CollectorRegistry()
        self.audit = Audit(self._registry)
        gauge = functools.partial(
            prometheus_client.Gauge, namespace="ovn_metadata_issuer", registry=self._registry
        )
        gauge("can_sign", "Whether /healthz is good.").set_function(self._is_well)
        gauge("key_age_seconds", "How long the key has signed.").set_function(self._key_age_s)
        self._checking = threading.Lock()
        self._checked_at, self._can_sign = -math.inf, False
        self._warn = log_once.LogOnce(LOG, log_once.FLOOD_S).warn
        self._allowances = Allowances()
        self._routes = {
            wire.CLAIM_PATH: self._token,
            DISCOVERY_PATH: self._discovery,
            KEYS_PATH: self._key_set,
            "/healthz": self._health,
            "/metrics": self._metrics,
        }

    def follow_schedule(self) -> float:
        """Rotate the key if that is due. Return the seconds until the next look."""
        try:
            if self._directory.rotate_if_due(time.time()):
                LOG.info("published key %s, which signs in an hour", self._keys()[-1].id)
        except (Error, OSError) as error:
            self._warn("rotation", f"cannot rotate the key: {error}")
        return CHECK_SCHEDULE_EVERY_S

    def on_bad_certificate(self, address: str, cause: str) -> None:
        self.audit.refused("", address, 403, f"its certificate is bad: {cause}")

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        try:
            response = self._answer(webob.Request(environ))
        except Refused as refused:
            response = webob.Response(json={"error": str(refused)}, status=refused.status)
        return response(environ, start_response)

    def _answer(self, request: webob.Request) -> webob.Response:
        for path, answer in self._routes.items():
            # A load balancer may or may not pass on the path of our URL.
            if request.environ["PATH_INFO"].endswith(path):
                methods = ["POST"] if path == wire.CLAIM_PATH else ["GET", "HEAD"]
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
            claims_supported=CLAIMS,
        )

    def _health(self, _: webob.Request) -> webob.Response:
        if not self._is_well():
            raise Refused(503, "the issuer cannot sign; its log says why")
        return webob.Response(json={"status": "ok"}, cache_control="no-store")

    def _is_well(self) -> bool:
        with self._checking:
            if time.monotonic() >= self._checked_at + HEALTH_GOOD_FOR_S:
                try:
                    self._keys()
                    self._placement.check()
                    self._can_sign = True
                except Refused as refused:
                    self._warn("health", f"cannot sign: {refused}")
                    self._can_sign = False
                self._checked_at = time.monotonic()
            return self._can_sign

    def _key_age_s(self) -> float:
        found, now = self._directory.read(lambda problem: None), time.time()
        return now - keys.signer(found, now).signs_from if found else math.nan

    def _metrics(self, _: webob.Request) -> webob.Response:
        body = prometheus_client.generate_latest(self._registry)
        return webob.Response(body, content_type="text/plain; version=0.0.4")

    def _key_set(self, _: webob.Request) -> webob.Response:
        return _public(keys=[key.jwk for key in keys.published(self._keys(), time.time())])

    def _keys(self) -> Sequence[keys.Key]:
        if found := self._directory.read(lambda problem: self._warn("key", problem)):
            return found
        self._warn("key", f"there is no usable key in {self._directory.path}")
        raise Refused(503, "the issuer has no usable key")

    def _token(self, request: webob.Request) -> webob.Response:
        host, subject, address = "", "", request.environ["REMOTE_ADDR"]
        try:
            host = _host(request.environ["server.peer_certificate"])
            asked = _claim(request.body)
            subject = f"instance {asked.instance!r}, project {asked.project!r}: "
            token = self._sign(asked, host, address)
        except Refused as refused:
            self.audit.refused(host, address, refused.status, f"{subject}{refused}")
            raise
        return webob.Response(json={"token": token}, cache_control="no-store")

    def _sign(self, asked: Claim, host: str, address: str) -> str:
        instance, project = owner = self._placement.confirm(asked, host)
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
        self.audit.signed(
            address,
            f"{claims['jti']} with key {key.id}: instance {instance}, project {project}, "
            f"host {host!r}, audience {asked.audience!r}",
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
    """Parse a request's body. A later release's host may send further fields."""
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
