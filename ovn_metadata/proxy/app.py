"""The webob application: who is asking, may it ask, and what does the backend say."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Iterable
from typing import Any

import webob

from ovn_metadata import guest_table, model, ofport_check, wire
from ovn_metadata.config import RateLimit
from ovn_metadata.guest_table import Certainty, Guest, Key
from ovn_metadata.model import Caller
from ovn_metadata.proxy import limits
from ovn_metadata.proxy.activity import Activity
from ovn_metadata.proxy.backend import Backend, BackendError

LOG = logging.getLogger(__name__)

# How long a request from an address that is not in the table waits for it. cloud-init gives up
# after 10 s. Even a settled table may be a moment behind ovn-controller.
PATIENCE_S = {Certainty.STARTING: 8.0, Certainty.EXPECTING: 2.0, Certainty.SETTLED: 0.5}
POLL_S = 0.005
WARN_AGAIN_AFTER_S = 300
MOST_WARNINGS = 100  # in that time: a guest can invent addresses
TIDY_EVERY_S = 10
_HARMLESS = ("GET", "HEAD")  # any other method may change something


class _Refusal(Exception):
    """`cause` is for the operator; the guest gets only the status."""

    def __init__(self, status: int, cause: str, *, unidentified: bool = False) -> None:
        self.status, self.cause, self.unidentified = status, cause, unidentified


class Application:
    def __init__(self, table: guest_table.Reader, backend: Backend, activity: Activity) -> None:
        self.backend = backend
        self._table, self._activity = table, activity
        self._in_flight = limits.InFlight()
        self._rates: limits.Rates | None = None
        self._warned_lock = threading.Lock()
        self._warned: dict[str, float] = {}
        self._tidy_at = 0.0

    def limit_rate(self, limit: RateLimit | None) -> None:
        if limit != (self._rates and self._rates.limit):
            self._rates = limits.Rates(limit) if limit else None

    def __call__(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        return self.respond(webob.Request(environ))(environ, start_response)

    def respond(self, request: webob.Request) -> webob.Response:
        scope, source = (_last_value(request, name) for name in (wire.SCOPE, wire.SOURCE))
        if not scope:  # a health probe, straight to the socket
            return _plain(404)
        key, began = Key(scope, source), time.monotonic()
        guest, error = None, ""
        try:
            # What was sent from a free address must not change anything for its next owner.
            guest = self._identify(key, began, waits=request.method in _HARMLESS)
            response = self._answer(request, key, guest, began)
            if response.status_code == 403:
                error = "the backend refused our signature; compare metadata_proxy_shared_secret"
        except _Refusal as refusal:
            response, error = _plain(refusal.status), refusal.cause
            # cloud-init races IPv6 against IPv4, and takes the first reply, even a refusal.
            if refusal.unidentified and ":" in source:
                response.headers[wire.HANG_UP] = "yes"
        now = time.monotonic()
        if error:
            self._warn(error, now)
        self._activity.answered(
            key,
            guest,
            request.method,
            request.environ["REQUEST_URI"],
            response.status_code,
            now - began,
            error,
        )
        if now > self._tidy_at:
            self._tidy(now)
        return response

    def _identify(self, key: Key, began: float, *, waits: bool = True) -> Guest:
        patience_s = 0.0
        while True:
            guest, certainty = self._table.look_up(key)
            if guest:
                return guest
            patience_s = max(patience_s, PATIENCE_S[certainty])
            waited_s = time.monotonic() - began
            if waits and waited_s < patience_s:
                time.sleep(POLL_S + waited_s / 10)
            elif certainty is Certainty.SETTLED:
                raise _Refusal(
                    404,
                    f"no port that is bound and plugged in here has address "
                    f"{key.address} on {key.scope}",
                    unidentified=True,
                )
            else:
                raise _Refusal(
                    503, f"address {key.address} on {key.scope} is not known yet", unidentified=True
                )

    def _answer(
        self, request: webob.Request, key: Key, guest: Guest, began: float
    ) -> webob.Response:
        if guest.refusal:
            raise _Refusal(
                404,
                f"refusing {key.address} on {key.scope}, port {guest.port!r}: {guest.refusal}",
                unidentified=True,
            )
        if self._rates and not self._rates.admit(key, guest.instance, began):
            raise _Refusal(429, f"instance {guest.instance} is over its rate limit")
        # The haproxy of Neutron's agent would let a guest's own copy of this header through.
        swapped = "" if model.is_uuid(key.scope) else _last_value(request, wire.GUEST_ADDRESS)
        if request.method not in _HARMLESS:
            _make_sure(key, guest)
        response = self._ask_backend(
            request, Caller(guest.instance, guest.project, swapped or key.address)
        )
        _make_sure(key, guest)
        if self._identify(key, time.monotonic()) != guest:
            raise _Refusal(
                503, f"address {key.address} on {key.scope} changed hands during a request"
            )
        return response

    def _ask_backend(self, request: webob.Request, caller: Caller) -> webob.Response:
        if not self._in_flight.enter(caller.instance):
            raise _Refusal(
                429,
                f"instance {caller.instance} has more than "
                f"{limits.REQUESTS_IN_FLIGHT} requests in flight",
            )
        began = time.monotonic()
        try:
            return self.backend.answer(request, caller)
        except BackendError as error:
            raise _Refusal(error.status, str(error)) from None
        finally:
            self._in_flight.leave(caller.instance)
            self._activity.backend_took(time.monotonic() - began)

    def _warn(self, cause: str, now: float) -> None:
        with self._warned_lock:
            if cause in self._warned or len(self._warned) >= MOST_WARNINGS:
                return
            self._warned[cause] = now
        LOG.warning("%s", cause)

    def _tidy(self, now: float) -> None:
        self._tidy_at = now + TIDY_EVERY_S
        guests = self._table.guests()
        self._activity.keep_only({guest.port for guest in guests.values()})
        if self._rates:
            self._rates.keep_only(guests)
        with self._warned_lock:
            self._warned = {
                cause: at for cause, at in self._warned.items() if now < at + WARN_AGAIN_AFTER_S
            }


def _make_sure(key: Key, guest: Guest) -> None:
    if doubt := ofport_check.doubt(key, guest):
        raise _Refusal(503, doubt, unidentified=True)


def _last_value(request: webob.Request, header: str) -> str:
    """The last value is haproxy's. An IPv6 listener may spell an IPv4 address its own way."""
    value = request.headers.get(header, "").rpartition(",")[2].strip()
    return value.removeprefix("::ffff:") if "." in value else value


def _plain(status: int) -> webob.Response:
    response = webob.Response(status=status, content_type="text/plain")
    response.text = f"{response.status}\n"
    if status in (429, 503):
        response.retry_after = 1
    return response
