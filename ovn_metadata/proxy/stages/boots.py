"""A boot is whole, or does not happen: a booting guest waits while the backend fails.

A boot begins with a guest's probe. Its requests are the same client's GETs for what cloud-init
reads, each once. cloud-init goes on without any document but meta_data.json, and records such a
boot as done, so that one is released only when the user data and network data are in hand.
"""

from __future__ import annotations

import logging
import math
import random
import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import webob

from ovn_metadata.guest_table import Guest, Key
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.boot import Documents, Fetch
from ovn_metadata.proxy.holding import BORNE_SILENCE_S, Hold
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage
from ovn_metadata.system import log_once

LOG = logging.getLogger(__name__)

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 5.0
LAST_TRY_S = 0.25  # before our patience ends
SLOW_S = 2.0  # a backend that takes longer is not waited for, where there is something else to say
IDLE_S = 15.0  # as long as Nova caches an instance
OTHER_CLIENTS_FRESH_S = 1.0
CLOUD_INITS_PROBES = 3  # over IPv6, over IPv4, and for the list itself
_SILENT = "the backend has not answered yet"


@dataclass
class _Boot:
    guest: Guest
    client: str
    is_cloud_init: bool
    documents: Documents
    deadline: float = 0
    active_at: float = -math.inf
    requests: int = 0  # under way
    probes: int = 0  # that were answered
    has_moved_on: bool = False  # from probing
    was_held: bool = False
    was_given_up: bool = False
    trouble: dict[str, Any] | None = None

    def is_idle(self, now: float) -> bool:
        return not self.requests and now > self.active_at + IDLE_S

    def is_over(self, now: float) -> bool:
        return now > self.deadline and self.is_idle(now)

    def covers(self, target: str) -> bool:
        taken = self.documents.taken
        if target not in taken:
            return self.documents.has_room()
        # cloud-init repeats a request only if our answer was lost. It reads the network data last.
        (last,) = documents.beside(target, documents.NETWORK_DATA)
        return self.is_cloud_init and documents.is_standard(target) and last not in taken


class Boots(Stage):
    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._wait_timeout_s, self._timeout_s, self._reads_ahead = 0.0, 0.0, False
        self._lock = threading.Lock()
        self._boots: dict[tuple[Guest, bool], _Boot] = {}  # cloud-init's, and any other client's
        self._versions = b""  # the last list that this host saw; it is the same for all
        self._held = self._given_up = 0
        self._warnings = log_once.LogOnce(LOG, log_once.FLOOD_S)

    def configure(self, settings: Settings) -> None:
        self._wait_timeout_s, self._timeout_s = settings.outages.wait_timeout_s, settings.timeout_s
        self._reads_ahead = settings.outages.read_ahead

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        present, now = set(guests.values()), time.monotonic()
        with self._lock:
            self._boots = {
                key: boot
                for key, boot in self._boots.items()
                if boot.guest in present and not boot.is_over(now)
            }

    def status(self) -> dict[str, Any]:
        with self._lock:
            waiting = [
                {"instance": boot.guest.instance, "port": boot.guest.port, **trouble}
                for boot in self._boots.values()
                if (trouble := boot.trouble)
                and (boot.requests or time.monotonic() < boot.active_at + LONGEST_PAUSE_S + SLOW_S)
            ]
        return {"boots": {"waiting": waiting, "held": self._held, "given_up": self._given_up}}

    def answer(self, exchange: Exchange) -> webob.Response:
        target = exchange.request.environ["REQUEST_URI"]
        if not (boot := self._join(exchange, target)):
            return self.next_stage(exchange)
        try:
            if documents.is_probe(target):
                return self._probe(exchange, boot, target)
            return self._document(exchange, boot, target)
        finally:
            with self._lock:
                boot.requests -= 1
                boot.active_at = time.monotonic()

    def _join(self, exchange: Exchange, target: str) -> _Boot | None:
        """Return the boot that this request is part of, or begins."""
        environ = exchange.request.environ
        client, is_probe = environ.get("HTTP_USER_AGENT", ""), documents.is_probe(target)
        is_cloud_init = bool(documents.cloud_init(environ))
        key = exchange.guest, is_cloud_init
        if not (is_probe or is_cloud_init or key in self._boots):
            return None
        if not (self._wait_timeout_s or (self._reads_ahead and is_cloud_init)):
            return None
        if environ["REQUEST_METHOD"] != "GET" or not documents.is_read_at_boot(target):
            return None
        if environ.get("HTTP_CACHE_CONTROL") == "no-cache":
            return None
        with self._lock:
            now, boot = time.monotonic(), self._boots.get(key)
            if not boot or boot.is_over(now):
                # cloud-init has probed, though perhaps not this proxy, or before it was known.
                if not (is_probe or (is_cloud_init and documents.is_standard(target))):
                    return None
                fetched = Documents(self.next_stage)
                boot = self._boots[key] = _Boot(exchange.guest, client, is_cloud_init, fetched)
                self._begin(boot, client, now)
            elif not is_probe:
                if client != boot.client or not boot.covers(target):
                    return None
            elif (
                boot.has_moved_on
                or boot.is_idle(now)
                or client != boot.client
                or boot.probes >= (CLOUD_INITS_PROBES if is_cloud_init else 1)
            ):
                self._begin(boot, client, now)
            boot.has_moved_on |= not is_probe
            boot.requests += 1
            return boot

    def _begin(self, boot: _Boot, client: str, now: float) -> None:
        boot.documents.forget()
        boot.documents.reads_ahead = self._reads_ahead and boot.is_cloud_init
        boot.client, boot.deadline, boot.probes = client, now + self._wait_timeout_s, 0
        boot.has_moved_on = boot.was_held = boot.was_given_up = False

    def _probe(self, exchange: Exchange, boot: _Boot, target: str) -> webob.Response:
        """Nothing stretches a probe's 10 s, so it gets whatever makes its client go on asking."""
        waits_on_503 = documents.waits_on_503(exchange.request.environ)
        may_hold = bool(self._wait_timeout_s) and exchange.began < boot.deadline
        wait_s = self._timeout_s
        if may_hold:
            wait_s = min(wait_s, SLOW_S if self._versions and not waits_on_503 else BORNE_SILENCE_S)
        fetch = boot.documents.fetch(target, exchange)
        is_done = fetch.done.wait(exchange.began + wait_s - time.monotonic())
        if is_done and not fetch.may_pass:
            if documents.is_version_list(body := fetch.small_body):
                self._versions = body
            if not boot.probes:  # it may have probed for longer than our patience
                boot.deadline = time.monotonic() + self._wait_timeout_s
            boot.probes += 1
            boot.trouble = None
            return fetch.answer(exchange)
        cause = fetch.cause if is_done else _SILENT
        if not (may_hold or (self._wait_timeout_s and waits_on_503 and fetch.status == 503)):
            self._give_up(boot, target, cause)
            if is_done:
                return fetch.answer(exchange)
            raise Refusal(504, "backend", cause)
        held_s = self._hold(boot, target, cause)
        if waits_on_503:  # it does the asking again, so it is told the back-off
            pause_s = math.ceil(min(held_s / 2, LONGEST_PAUSE_S) * random.uniform(0.5, 1))
            refusal = Refusal(503, "backend", cause)
            refusal.retry_after_s = pause_s or 1
            raise refusal
        boot.probes += 1
        return documents.version_list(self._versions or documents.ANY_BACKENDS_VERSIONS)

    def _document(self, exchange: Exchange, boot: _Boot, target: str) -> webob.Response:
        deadline = boot.deadline if self._wait_timeout_s else 0
        hold = Hold(self.context, exchange, deadline, self._timeout_s)
        while True:
            fetch = self._await(exchange, boot, hold, target)
            if (
                fetch.status == 200
                and self._wait_timeout_s
                and target.endswith(documents.META_DATA)
            ):
                self._await_the_rest(exchange, boot, hold, target)
            if not fetch.is_in_hand:
                return fetch.answer(exchange)
            if boot.documents.take(fetch):
                break
        boot.trouble = None
        if time.monotonic() > fetch.done_at + (
            IDLE_S if boot.is_cloud_init else OTHER_CLIENTS_FRESH_S
        ):
            newer = boot.documents.fetch(target, exchange)
            if hold.wait(SLOW_S, newer.done) and not newer.may_pass and boot.documents.take(newer):
                fetch = newer
        return fetch.answer(exchange)

    def _await_the_rest(self, exchange: Exchange, boot: _Boot, hold: Hold, target: str) -> None:
        needed = documents.beside(target, documents.USER_DATA, documents.NETWORK_DATA)
        needed = [each for each in needed if each not in boot.documents.taken]
        for each in needed:
            boot.documents.fetch(each, exchange)
        for each in needed:
            if not (fetch := self._await(exchange, boot, hold, each)).is_in_hand:
                raise Refusal(503, "backend", f"withholding {target} for {each}: {fetch.cause}")

    def _await(self, exchange: Exchange, boot: _Boot, hold: Hold, target: str) -> Fetch:
        """Ask until the backend has given its word, or our patience ends."""
        pause_s = FIRST_PAUSE_S
        while True:
            fetch = boot.documents.fetch(target, exchange)
            if not hold.wait(SLOW_S, fetch.done):
                if time.monotonic() < hold.deadline:
                    self._hold(boot, target, _SILENT)
                if not hold.wait(math.inf, fetch.done):
                    self._give_up(boot, target, _SILENT)
                    raise Refusal(504, "backend", _SILENT)
            if not fetch.may_pass:
                return fetch
            if (left_s := hold.deadline - time.monotonic()) <= LAST_TRY_S:
                self._give_up(boot, target, fetch.cause)
                return fetch
            self._hold(boot, target, fetch.cause)
            hold.wait(min(pause_s * random.uniform(0.5, 1), left_s - LAST_TRY_S))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            if self.context.table.look_up(exchange.key)[0] != exchange.guest:
                raise Refusal(
                    503, "changed hands", f"port {boot.guest.port!r} left while it booted"
                )

    def _hold(self, boot: _Boot, target: str, cause: str) -> float:
        """Record that it waits, and return for how long it has."""
        with self._lock:
            since: float = boot.trouble["since"] if boot.trouble and boot.was_held else time.time()
            boot.trouble = {"path": target, "since": since, "cause": cause}
            is_news, boot.was_held = not boot.was_held, True
            self._held += is_news
        if is_news:
            message = f"instance {boot.guest.instance} is kept waiting for {target}: {cause}"
            self._warnings.warn("held", message)
        return max(time.time() - since, 0)

    def _give_up(self, boot: _Boot, target: str, cause: str) -> None:
        with self._lock:
            is_news = boot.was_held and not boot.was_given_up
            boot.trouble, boot.was_given_up = None, boot.was_held
            self._given_up += is_news
        if is_news:
            message = f"instance {boot.guest.instance} waited in vain for {target}: {cause}"
            self._warnings.warn("given up", message)
