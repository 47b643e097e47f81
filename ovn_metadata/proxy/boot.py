"""The state of one guest's boot: its calls to the backend, and how its wait is going."""

from __future__ import annotations

import functools
import threading
import time
from collections.abc import Callable
from typing import Any

from ovn_metadata.proxy import documents
from ovn_metadata.proxy.backend import own_request
from ovn_metadata.proxy.scheduler import Call, Lane, Scheduler
from ovn_metadata.proxy.stage import Exchange

MOST_REQUESTS = 128  # after which a client loses a boot's rank; cloud-init makes about 28
MOST_UNREAD = 32  # documents that were fetched for a guest, and that it has not asked for
IDLE_S = 15.0  # as long as Nova caches an instance
OTHER_CLIENTS_IDLE_S = 1.0
CLOUD_INITS_PROBES = 3  # over IPv6, over IPv4, and for the list itself

Learn = Callable[[Exchange, Call, int], object]  # is told of each response, and its status


class Boot:
    """Each document is fetched once and handed out once. Times are by `time.monotonic`."""

    requests = under_way = probes = 0
    interrupted_at = 0.0  # by a failure or its client's pause; an earlier answer is asked for again
    failing_since: float | None = None  # until it gets a document
    trouble: dict[str, Any] | None = None  # for `status`, while it waits for a failing backend
    reads_ahead = False

    def __init__(
        self, exchange: Exchange, scheduler: Scheduler, learn: Learn, earlier: Boot | None
    ) -> None:
        """It takes the place of `earlier`, the same guest's last boot."""
        self.client: str = exchange.request.environ.get("HTTP_USER_AGENT", "")
        self.cloud_init = documents.cloud_init(exchange.request.environ)
        self.began = self.active_at = time.monotonic()
        self.taken: set[str] = set()
        self.events: set[str] = set()  # that were logged of its wait
        self._scheduler, self._learn = scheduler, learn
        self._lock = threading.RLock()
        self._calls: dict[str, Call] = {}  # by target
        self._unread: set[str] = set()  # targets
        self._wasted: int = earlier.close() if earlier else 0

    def is_idle(self, for_s: float) -> bool:
        return not self.under_way and time.monotonic() > self.active_at + for_s

    def covers(self, client: str, target: str) -> bool:
        """Return whether a GET is part of this boot. A probe may begin the next."""
        if client != self.client or self.requests >= MOST_REQUESTS:
            return False
        if documents.is_probe(target):
            most_probes = CLOUD_INITS_PROBES if self.cloud_init else 1
            return self.requests == self.probes < most_probes and not self.is_idle(IDLE_S)
        is_new = documents.is_read_at_boot(target) and target not in self.taken
        return is_new or bool(self.cloud_init)

    def enter(self, target: str) -> None:
        """Note that the guest asks for `target`."""
        with self._lock:
            if self.is_idle(IDLE_S if self.cloud_init else OTHER_CLIENTS_IDLE_S):
                self.interrupted_at = time.monotonic()
            if self.is_idle(IDLE_S):
                self.failing_since, self.events = None, set()
            self.requests += 1
            self.under_way += 1
            self.probes += documents.is_probe(target)
            self._unread.discard(target)

    def leave(self) -> None:
        with self._lock:
            self.under_way -= 1
            self.active_at = time.monotonic()
            self.trouble = None

    def has_call(self, target: str) -> bool:
        return target in self._calls

    def ask(self, exchange: Exchange, target: str, lane: Lane = Lane.BOOT) -> Call:
        """Return the call for `target` that is under way or answered, or else a new one."""
        with self._lock:
            call = self._calls.get(target)
            if not call or (call.status and not call.is_answered):
                on_response = functools.partial(self._read_ahead, exchange)
                request = own_request(target, HTTP_USER_AGENT=self.client, REMOTE_ADDR="")
                call = self._calls[target] = Call(request, exchange.caller, on_response)
                call.boot_began = self.began
            self._scheduler.queue(call, lane)
            return call

    def require(self, exchange: Exchange, target: str) -> None:
        """Fetch a document that the boot cannot do without, before the guest asks for it."""
        with self._lock:
            if target not in self._calls:
                self._unread.add(target)
                exchange.prepay(target)
            self.ask(exchange, target)

    def take(self, call: Call) -> bool:
        """Return whether this request is the one to get it: a random seed is never repeated."""
        with self._lock:
            if is_ours := self._calls.get(call.target) is call:
                del self._calls[call.target]
                self.taken.add(call.target)
            return is_ours

    def close(self) -> int:
        """Cancel what is queued. Return how many documents the guest has had fetched in vain."""
        with self._lock:
            self.reads_ahead = False
            for call in self._calls.values():
                self._scheduler.cancel(call)
            sent = {target for target, call in self._calls.items() if call.started_at}
            self._calls.clear()  # they refer to us: their bytes go now, and not at a collection
            return self._wasted + len(sent & self._unread)

    def _read_ahead(self, exchange: Exchange, call: Call, status: int) -> None:
        self._learn(exchange, call, status)
        with self._lock:
            client = self.cloud_init if self.reads_ahead else ()
            for target in documents.read_next(client, call.target, call.response):
                # That one repeats the address that asks, and cloud-init will ask over IPv4.
                is_wrong = ":" in call.caller.address and target.endswith("/local-ipv4")
                if is_wrong or target in self._calls or target in self.taken:
                    continue
                if self._wasted + len(self._unread) >= MOST_UNREAD or not exchange.prepay(target):
                    return
                self._unread.add(target)
                self.ask(exchange, target, Lane.READ_AHEAD)
