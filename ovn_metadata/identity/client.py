"""The agent's client of the issuer. The proxy asks through it, and never holds the host's key."""

from __future__ import annotations

import contextlib
import json
import ssl
from collections.abc import Callable

import urllib3

from ovn_metadata.config import Identity
from ovn_metadata.errors import InputError
from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.http import wire
from ovn_metadata.http.wire import Claim, Refused
from ovn_metadata.system import conditions

TIMEOUT_S = 4  # for each step of an exchange
MAX_REPLY_BYTES = 64 * 1024
MAX_IDLE_CONNECTIONS = 4

# The issuer, or a firewall, may have dropped a connection that we kept.
_ONCE_MORE = urllib3.Retry(1, connect=0, redirect=False, allowed_methods=None)


def tls_context(identity: Identity) -> ssl.SSLContext:
    """Return the client's context, or raise InputError with the option that is at fault."""
    try:
        what = f"ca_cert: cannot use {identity.ca_cert}"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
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
        self._pool: urllib3.PoolManager | None = None

    def token(self, key: list[str], instance: str, project: str, audience: str) -> tuple[int, str]:
        """For the proxy: return 200 and a token, or the guest's status and the cause."""
        guest = self._look_up(Key(*key))
        if not guest or guest.refusal or (guest.instance, guest.project) != (instance, project):
            return 503, f"instance {instance!r} is not in the guest table at that address"
        try:
            status, text = 200, self._ask(Claim(instance, project, guest.port, audience))
        except Refused as refused:
            status, text = refused.status, str(refused)
        if status == 503:
            conditions.set("issuer", text)
        else:
            conditions.clear("issuer")
        return status, text if status == 200 else f"no token for instance {instance!r}: {text}"

    def _ask(self, asked: Claim) -> str:
        issuer = f"the issuer at {self._identity.issuer_url}"
        url = self._identity.issuer_url.rstrip("/") + wire.CLAIM_PATH
        try:
            pool = self._pool = self._pool or urllib3.PoolManager(
                headers={"Content-Type": "application/json"},
                maxsize=MAX_IDLE_CONNECTIONS,
                timeout=TIMEOUT_S,
                retries=_ONCE_MORE,
                ssl_context=tls_context(self._identity),
            )
            body = json.dumps(asked._asdict()).encode()
            with pool.request("POST", url, body=body, preload_content=False) as reply:
                status, body = reply.status, reply.read(MAX_REPLY_BYTES)
        except (urllib3.exceptions.HTTPError, InputError) as error:
            cause = getattr(error, "reason", error)
            raise Refused(503, f"cannot ask {issuer}: {cause!s:.300}") from None
        with contextlib.suppress(ValueError, TypeError, KeyError):
            if status == 200:
                return str(json.loads(body)["token"])
            cause = f"{issuer} says {json.loads(body)['error']!r:.500}"
            raise Refused(status if status in (403, 429) else 503, cause)
        raise Refused(503, f"{issuer} answers {status}, and not as an issuer does")
