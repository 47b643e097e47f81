"""The agent's client of the issuer. The proxy asks through it, and never holds the host's key."""

from __future__ import annotations

import contextlib
import http.client
import json
import ssl
import time
import urllib.parse
from collections import deque
from collections.abc import Callable

from ovn_metadata.config import Identity
from ovn_metadata.errors import InputError
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.identity import claim
from ovn_metadata.identity.claim import Claim, Refused
from ovn_metadata.system import conditions

TIMEOUT_S = 4  # for each step of an exchange
MAX_REPLY_BYTES = 64 * 1024
MAX_IDLE_CONNECTIONS = 4
LONGEST_IDLE_S = 30  # a firewall may have forgotten an older connection, without a word


def tls_context(identity: Identity) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        what = f"ca_cert: cannot use {identity.ca_cert}"
        if identity.ca_cert:
            context.load_verify_locations(identity.ca_cert)
        else:
            context.load_default_certs()
        what = f"certificate: cannot use {identity.certificate} with key {identity.private_key}"
        context.load_cert_chain(identity.certificate, identity.private_key, password="")
    except ssl.SSLError as error:
        raise InputError(f"[identity] {what}: {error.reason or 'not PEM, or encrypted'}") from None
    except OSError as error:
        raise InputError(f"[identity] {what}: {error.strerror}") from None
    return context


class Client:
    """Fetches tokens for the guests that `look_up` finds in the agent's table. Thread-safe."""

    def __init__(self, identity: Identity, look_up: Callable[[Key], Guest | None]) -> None:
        self._identity, self._look_up = identity, look_up
        self._url = urllib.parse.urlsplit(identity.issuer_url)
        self._idle: deque[tuple[http.client.HTTPConnection, float]] = deque()

    def token(self, key: list[str], instance: str, project: str, audience: str) -> tuple[int, str]:
        """For the proxy: return 200 and a token, or the guest's status and the cause."""
        guest = self._look_up(Key(*key))
        if not guest or guest.refusal or (guest.instance, guest.project) != (instance, project):
            return 503, f"instance {instance!r} is not in the guest table at that address"
        try:
            token = self._ask(Claim(instance, project, guest.port, audience))
        except Refused as refused:
            if refused.status == 503:
                conditions.set("issuer", str(refused))
            else:
                conditions.clear("issuer")
            return refused.status, f"no token for instance {instance!r}: {refused}"
        conditions.clear("issuer")
        return 200, token

    def _ask(self, asked: Claim) -> str:
        issuer = f"the issuer at {self._identity.issuer_url}"
        try:
            status, body = self._post(json.dumps(asked._asdict()).encode())
        except (OSError, http.client.HTTPException, InputError) as error:
            raise Refused(503, f"cannot ask {issuer}: {error!s:.300}") from None
        with contextlib.suppress(ValueError, TypeError, KeyError):
            reply = json.loads(body)
            if status == 200:
                return str(reply["token"])
            raise Refused(
                status if status in (403, 429) else 503, f"{issuer} says {reply['error']!r:.500}"
            )
        raise Refused(503, f"{issuer} answers {status}, and not as an issuer does")

    def _post(self, body: bytes) -> tuple[int, bytes]:
        with contextlib.suppress(IndexError, ConnectionError, ssl.SSLError):  # none, or closed
            connection, since = self._idle.pop()
            if time.monotonic() < since + LONGEST_IDLE_S:
                return self._post_on(connection, body)
            connection.close()
        tls = tls_context(self._identity)  # anew, so that a renewed certificate needs no reload
        return self._post_on(
            http.client.HTTPSConnection(self._url.netloc, timeout=TIMEOUT_S, context=tls), body
        )

    def _post_on(self, connection: http.client.HTTPConnection, body: bytes) -> tuple[int, bytes]:
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(connection.close)
            path = self._url.path.rstrip("/") + claim.PATH
            connection.request("POST", path, body, {"Content-Type": "application/json"})
            reply = connection.getresponse()
            content = reply.read(MAX_REPLY_BYTES)
            if reply.isclosed() and len(self._idle) < MAX_IDLE_CONNECTIONS:
                self._idle.append((connection, time.monotonic()))
                unless_kept.pop_all()
        return reply.status, content
