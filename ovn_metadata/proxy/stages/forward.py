"""The last stage: asks the backend, and decides what a guest gets while that fails.

A running guest gets its last good answer. A boot waits, and gets one only when its wait ends.

A boot is every GET of cloud-init, or another client's probe and its GETs for the same documents.
cloud-init goes on without any document but meta_data.json, and records such a boot as done, so that
one is released only when the user data and the network data are in hand.
"""

from __future__ import annotations

import functools
import logging
import math
import threading
import time
from collections.abc import Mapping
from typing import Any

import webob

from ovn_metadata.guest_table import Guest, Key, SyncState
from ovn_metadata.http import wire
from ovn_metadata.proxy import documents, memory
from ovn_metadata.proxy.boot import IDLE_S, Boot
from ovn_metadata.proxy.last_good import LastGood
from ovn_metadata.proxy.probe import SignatureCheck
from ovn_metadata.proxy.scheduler import AGENT_GONE, Call, Scheduler
from ovn_metadata.proxy.stage import Context, Exchange, Refusal
from ovn_metadata.system import log_once
from ovn_metadata.system.backoff import Backoff

LOG = logging.getLogger(__name__)

FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 5.0  # between a boot's tries
TICK_S = 0.25  # how often a waiting request looks up
# After so much silence from the backend,
SLOW_S = 2.0  # a boot counts as held, and a probe gets the list that this host last saw;
LAST_GOOD_AFTER_S = 4.0  # a last good answer is given;
LONGEST_SILENCE_S = 8.0  # a probe gets any list, and a boot whose wait is over gets 504.

HELD, GIVEN_UP = "held", "given_up"
_EVENTS = {HELD: "is kept waiting", GIVEN_UP: "waited in vain"}


class Forward:
    """Sends each request through the scheduler, and waits for it as its client allows."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.scheduler, self._last_good = Scheduler(context), LastGood(context)
        self.signature = SignatureCheck(context, self.scheduler)
        self._lock = threading.Lock()
        self._boots: dict[tuple[Guest, bool], Boot] = {}  # cloud-init's, and any other client's
        self._versions = b""  # the last list that this host saw; it is the same for all
        self._counts = dict.fromkeys(_EVENTS, 0)
        self._warn = log_once.LogOnce(LOG, log_once.FLOOD_S).warn

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        present = set(guests.values())
        kept_s = max(self._context.settings.outages.wait_timeout_s, IDLE_S)
        with self._lock:
            for key, boot in list(self._boots.items()):
                if boot.is_idle(kept_s if key[0] in present else 0):
                    self._boots.pop(key).close()
        self._last_good.prune(present)
        memory.clear_conditions()

    def status(self) -> dict[str, Any]:
        with self._lock:
            waiting = list(filter(None, (boot.trouble for boot in self._boots.values())))
        return {
            "boots": {"waiting": waiting, **self._counts},
            "stale": self._last_good.status(),
            "queue": self.scheduler.status(),
            "signature": self.signature.state,
        }

    def answer(self, exchange: Exchange) -> webob.Response:
        target = exchange.target
        if not (boot := self._join(exchange, target)):
            return self._ask_once(exchange)
        try:
            if documents.is_probe(target):
                return self._probe(exchange, boot, target)
            return self._document(exchange, boot, target)
        finally:
            boot.leave()

    def _join(self, exchange: Exchange, target: str) -> Boot | None:
        """Return the boot that this request is part of, or begins."""
        environ, outages = exchange.request.environ, self._context.settings.outages
        is_probe, is_cloud_init = documents.is_probe(target), bool(documents.cloud_init(environ))
        key, reads_ahead = (exchange.guest, is_cloud_init), outages.read_ahead and is_cloud_init
        if (
            not (is_probe or is_cloud_init or key in self._boots)
            or not (outages.wait_timeout_s or reads_ahead)
            or environ["REQUEST_METHOD"] != "GET"
            or environ.get("HTTP_CACHE_CONTROL") == "no-cache"
        ):
            return None
        with self._lock:
            boot = self._boots.get(key)
            if not boot or not boot.covers(environ.get("HTTP_USER_AGENT", ""), target):
                # cloud-init may have probed another proxy, or with another data source.
                if not (is_probe or (is_cloud_init and (not boot or boot.is_idle(IDLE_S)))):
                    return None
                boot = self._boots[key] = Boot(exchange, self.scheduler, self._learn, boot)
                boot.reads_ahead = reads_ahead
            boot.enter(target)
            return boot

    def _learn(self, exchange: Exchange, call: Call, status: int) -> None:
        """Take note of a response, even one that nobody waits for any longer."""
        self._last_good.learn(exchange, call, status)
        self.signature.learn(call, status)
        if documents.is_probe(call.target):
            self._versions = documents.versions_in(call.response) or self._versions

    def _ask_once(self, exchange: Exchange) -> webob.Response:
        call = Call(exchange.request, exchange.caller, functools.partial(self._learn, exchange))
        self.scheduler.send(call)
        if call.response and call.is_answered:
            return call.response
        try:
            self._wait(exchange, call)
        finally:
            self.scheduler.cancel(call)
        return self._reply(exchange, call)

    def _probe(self, exchange: Exchange, boot: Boot, target: str) -> webob.Response:
        """Answer in time: nothing stretches a probe's 10 s, and a 503 leaves a boot degraded."""
        settings = self._context.settings
        if not settings.outages.wait_timeout_s:
            self._wait(exchange, call := boot.ask(exchange, target))
            return self._reply(exchange, call)
        if boot.has_call(target) or not (self._versions and self.scheduler.is_full()):
            call = boot.ask(exchange, target)
            while not call.wait(TICK_S):
                longest_s = min(SLOW_S if self._versions else LONGEST_SILENCE_S, settings.timeout_s)
                if time.monotonic() > exchange.began + longest_s:
                    self.scheduler.cancel(call)
                    break
                self._context.keep_waiting(exchange)
            if call.is_answered:
                return self._reply(exchange, call).copy()  # a boot's probes share the call
        return documents.version_list(self._versions)

    def _document(self, exchange: Exchange, boot: Boot, target: str) -> webob.Response:
        call = self._await(exchange, boot, target)
        if target.endswith(documents.META_DATA) and self._status(exchange, call) == 200:
            self._await_the_rest(exchange, boot, target)
        if call.is_answered:
            if not boot.take(call):
                return self._document(exchange, boot, target)
            if GIVEN_UP not in boot.events:
                boot.failing_since = None
            if call.ended_at < boot.interrupted_at:
                self._wait(exchange, newer := boot.ask(exchange, target))
                if newer.response and wire.WITHDRAWN in newer.response.headers:
                    return self._document(exchange, boot, target)
                if newer.is_answered and boot.take(newer):
                    call = newer
            if call.caller != exchange.caller:  # it was read ahead for another address
                self._last_good.learn(exchange, call, call.status)
        return self._reply(exchange, call)

    def _await_the_rest(self, exchange: Exchange, boot: Boot, target: str) -> None:
        if not self._context.settings.outages.wait_timeout_s:
            return
        needed = documents.beside(target, documents.USER_DATA, documents.NETWORK_DATA)
        needed = [each for each in needed if each not in boot.taken]
        for each in needed:
            boot.require(exchange, each)
        for each in needed:
            call = self._await(exchange, boot, each)
            if self._status(exchange, call) not in (200, 404):  # it may have no such document
                raise Refusal(503, "backend", f"withholding {target} for {each}: {call.cause}")

    def _await(self, exchange: Exchange, boot: Boot, target: str) -> Call:
        """Ask until the backend has answered, or the boot's wait ends. Return the last call."""
        backoff = Backoff(FIRST_PAUSE_S, LONGEST_PAUSE_S, jitter=0.5)
        while True:
            self._wait(exchange, call := boot.ask(exchange, target), boot)
            if call.is_answered:
                return call
            boot.interrupted_at = now = time.monotonic()
            boot.failing_since = boot.failing_since or self.scheduler.silent_since(call)
            ends_at = boot.failing_since + self._wait_timeout_s(exchange, boot, call)
            left_s = min(ends_at, self._hangs_up_at(exchange)) - TICK_S - now
            if left_s <= 0 or not call.status:
                if HELD in boot.events:
                    self._note(GIVEN_UP, exchange, boot, call)
                return call
            self._note_hold(exchange, boot, call)
            again_at = now + min(backoff.next_s(), left_s)
            while (pause_s := again_at - time.monotonic()) > 0:
                time.sleep(min(pause_s, TICK_S))
                self._keep_waiting(exchange)

    def _wait_timeout_s(self, exchange: Exchange, boot: Boot, call: Call) -> float:
        """Return how long a boot outlasts the failure that `call` has met.

        A recent cloud-init would repeat its probe for as long as it got 503. We have answered that
        probe, so we wait in its place.
        """
        wait_timeout_s = self._context.settings.outages.wait_timeout_s
        is_endless = call.status == 503 and documents.waits_on_503(boot.cloud_init)
        if wait_timeout_s and is_endless and not (boot.taken or self._status(exchange, call)):
            return math.inf
        return wait_timeout_s

    def _wait(self, exchange: Exchange, call: Call, boot: Boot | None = None) -> None:
        """Return when the call has ended, or the backend has been silent for too long."""
        settings, began = self._context.settings, time.monotonic()
        wait_timeout_s = settings.outages.wait_timeout_s if boot else 0
        while not call.wait(TICK_S):
            self._keep_waiting(exchange)
            now, since = time.monotonic(), self.scheduler.silent_since(call)
            silence_s = LONGEST_SILENCE_S if wait_timeout_s else settings.timeout_s
            if self._status(exchange, call):
                silence_s = LAST_GOOD_AFTER_S
            ends_at = since + min(silence_s, settings.timeout_s)
            if boot and wait_timeout_s:
                # A backend that has answered others meanwhile is no longer out.
                is_back = since > began + TICK_S
                out_since = since if is_back else boot.failing_since or since
                ends_at = max(ends_at, out_since + wait_timeout_s)
                if now > since + SLOW_S:
                    self._note_hold(exchange, boot, call)
                elif is_back:
                    boot.trouble = None
            if now > min(ends_at, self._hangs_up_at(exchange)):
                return

    def _hangs_up_at(self, exchange: Exchange) -> float:
        """Return when haproxy would end the request."""
        can_hold = self._context.can_hold(exchange)
        return math.inf if can_hold else exchange.began + self._context.settings.timeout_s

    def _keep_waiting(self, exchange: Exchange) -> None:
        self._context.keep_waiting(exchange)
        guest, sync_state = self._context.table.look_up(exchange.key)
        is_known = not guest.is_pending if guest else sync_state is SyncState.SETTLED
        if is_known and guest != exchange.guest:
            raise Refusal(503, "changed hands", f"port {exchange.guest.port!r} left as it waited")

    def _status(self, exchange: Exchange, call: Call) -> int:
        """Return the status of the call's answer, or else of the last good one, or else 0."""
        return call.status if call.is_answered else self._last_good.status_for(exchange, call)

    def _reply(self, exchange: Exchange, call: Call) -> webob.Response:
        if not call.is_answered:
            if call.error == AGENT_GONE:
                raise ConnectionAbortedError  # haproxy then asks the next proxy
            if last := self._last_good.response_for(exchange, call):
                exchange.remark = f"serving last good answers: {call.cause}"
                return last
        if not call.response:
            raise Refusal(call.status or 504, "backend", call.error)
        return call.response

    def _note_hold(self, exchange: Exchange, boot: Boot, call: Call) -> None:
        guest, since = exchange.guest, (boot.trouble or {}).get("since", time.time())
        what = {"since": since, "path": call.target, "cause": call.cause}
        boot.trouble = {"instance": guest.instance, "port": guest.port, **what}
        self._note(HELD, exchange, boot, call)

    def _note(self, event: str, exchange: Exchange, boot: Boot, call: Call) -> None:
        """Count and log it, the first time that it happens to this boot."""
        with self._lock:
            if event in boot.events:
                return
            boot.events.add(event)
            self._counts[event] += 1
        instance = exchange.guest.instance
        self._warn(event, f"instance {instance} {_EVENTS[event]} for {call.target}: {call.cause}")
