"""Requests of the proxy's own: the operator's probe, and the check of our signature."""

from __future__ import annotations

import math
import random
import time
from typing import Any

from ovn_metadata.model import Caller
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.backend import own_request
from ovn_metadata.proxy.scheduler import Call, Scheduler
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context
from ovn_metadata.system import conditions, watcher
from ovn_metadata.system.backoff import Backoff

PATH = "/openstack/latest/meta_data.json"
TIMEOUT_S = 10
FIRST_CHECK_S = 5, 25  # after a start or a reload; by chance, so that a fleet spreads out
CHECK_REFUSED_EVERY_S = 30  # Nova refuses before it looks anything up
CHECK_IDLE_EVERY_S = 600  # an accepted check costs Nova two queries, and an error in its log

_DECISIVE = "secret", "nova_host", "nova_port"
_NO_INSTANCE = Caller("00000000-0000-0000-0000-000000000000", "0" * 32, "192.0.2.1")


class SignatureCheck:
    """Whether the backend accepts our signature: `state` is accepted, refused or unknown.

    Guests' requests tell. Only when there are none do we ask, for an instance that does not exist.
    """

    def __init__(self, context: Context, scheduler: Scheduler) -> None:
        self._context, self._scheduler = context, scheduler
        self.state = "unknown"
        self._counts_from, self._due_at = math.inf, 0.0  # never, with the local backend
        self._backoff = Backoff(CHECK_REFUSED_EVERY_S, CHECK_IDLE_EVERY_S, jitter=0.25)
        self._task = watcher.Task(self._check)

    def restart(self, before: Settings, now: Settings) -> None:
        """Check soon. What was learnt of another secret or server no longer counts."""
        if not now.nova_host:
            return
        if any(getattr(before, name) != getattr(now, name) for name in _DECISIVE):
            self.state, self._counts_from = "unknown", time.monotonic()
            conditions.clear("signature_refused")
        self._backoff.reset()
        self._check_in(random.uniform(*FIRST_CHECK_S))

    def ask(self, caller: Caller, target: str = PATH) -> dict[str, Any]:
        """Return the `status`, and the `error` if there was no answer. Never the answer itself."""
        self._scheduler.send(call := Call(own_request(target), caller, self.learn))
        call.wait(min(TIMEOUT_S, self._context.settings.timeout_s))
        self._scheduler.cancel(call)
        error = call.request.environ.get("proxy.cause", "") if call.response else call.error
        return {"status": call.status or 504, "error": error}

    def learn(self, call: Call, status: int) -> None:
        """Take note of a response."""
        if call.started_at < self._counts_from:
            return
        if status == 403:
            self.state = "refused"
            conditions.set(
                "signature_refused",
                "the backend refuses our signature; compare metadata_proxy_shared_secret with "
                "Nova's, and reload",
            )
            self._check_in(CHECK_REFUSED_EVERY_S)
        elif status in (200, 404) and documents.needs_signature(call.request.environ):
            if self.state != "accepted":
                conditions.clear("signature_refused")
            self.state, self._due_at = "accepted", call.started_at + CHECK_IDLE_EVERY_S
            self._backoff.reset()

    def _check_in(self, seconds: float) -> None:
        self._due_at = time.monotonic() + seconds
        self._task.wake(seconds)

    def _check(self) -> float:
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + self._backoff.next_s()  # if it tells nothing
            self.ask(_NO_INSTANCE, documents.VERSIONS)
        return self._due_at - time.monotonic()
