"""The documents of one guest's boot: asked for in the background, and each handed out once."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import threading
import time
from collections import deque

import webob

from ovn_metadata.proxy import documents, memory
from ovn_metadata.proxy.backend import own_request
from ovn_metadata.proxy.stage import Exchange, NextStage, Refusal

LOG = logging.getLogger(__name__)

MOST_AT_ONCE = 8
MOST_READ_AHEAD = 64  # cloud-init reads 27
MOST_DOCUMENTS = 128


class Fetch:
    """One try for one document."""

    def __init__(self, target: str, cause: Exchange) -> None:
        client = cause.request.environ.get("HTTP_USER_AGENT", "")
        request = own_request(target, HTTP_USER_AGENT=client)
        self.exchange = dataclasses.replace(cause, request=request, remark="", is_for_boot=True)
        self.target = target
        self.done = threading.Event()
        self.done_at = 0.0
        self.status = 0
        self._response: webob.Response | None = None
        self._refusal = "backend", "the proxy could not ask the backend"

    def run(self, next_stage: NextStage) -> None:
        self.exchange.began = time.monotonic()
        try:
            self._response = next_stage(self.exchange)
            self.status = self._response.status_code
        except Refusal as refusal:
            self.status, self._refusal = refusal.status, (refusal.kind, str(refusal))
        except Exception:
            LOG.exception("failed to fetch %r", self.target)
            self.status = 500
        self.done_at = time.monotonic()

    @property
    def is_in_hand(self) -> bool:
        """That the instance has no such document is an answer too."""
        return 0 < self.status < 400 or self.status == 404

    @property
    def may_pass(self) -> bool:
        return self.status >= 500 or self.status in (408, 429)

    @property
    def cause(self) -> str:
        return f"the backend answers {self.status}" if self._response else self._refusal[1]

    @property
    def small_body(self) -> bytes:
        parts = self._response.app_iter if self._response and self.status == 200 else ()
        return b"".join(parts) if sum(map(len, parts)) <= memory.SMALL_BYTES else b""

    def answer(self, exchange: Exchange) -> webob.Response:
        if not self._response:
            raise Refusal(self.status, *self._refusal)
        exchange.remark = self.exchange.remark
        response = self._response  # probes share a fetch, so each gets headers of its own
        return webob.Response(
            status=response.status, headerlist=[*response.headerlist], app_iter=response.app_iter
        )


class Documents:
    def __init__(self, next_stage: NextStage) -> None:
        self._next_stage, self.reads_ahead = next_stage, False
        self._lock = threading.RLock()
        self._fetches: dict[str, Fetch] = {}
        self._pending: deque[Fetch] = deque()
        self._workers = 0
        self.taken: set[str] = set()

    def has_room(self, most: int = MOST_DOCUMENTS) -> bool:
        return len(self._fetches) + len(self.taken) < most

    def fetch(self, target: str, cause: Exchange) -> Fetch:
        """Return the fetch that is under way or in hand, or else a new one."""
        with self._lock:
            fetch = self._fetches.get(target)
            if not fetch or (fetch.done.is_set() and not fetch.is_in_hand):
                self._fetches[target] = fetch = Fetch(target, cause)
                self._pending.append(fetch)
            if self._pending and self._workers < MOST_AT_ONCE:
                with contextlib.suppress(RuntimeError):  # out of threads; the next call tries again
                    threading.Thread(target=self._work, name="boot", daemon=True).start()
                    self._workers += 1
            return fetch

    def take(self, fetch: Fetch) -> bool:
        """Return whether this request is the one to get it: a random seed is never repeated."""
        with self._lock:
            if is_ours := self._fetches.get(fetch.target) is fetch:
                del self._fetches[fetch.target]
                self.taken.add(fetch.target)
            return is_ours

    def forget(self) -> None:
        """Begin anew. What is under way will be new enough."""
        with self._lock:
            self._fetches = {
                target: fetch for target, fetch in self._fetches.items() if not fetch.done.is_set()
            }
            self.taken = set()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._pending:
                    self._workers -= 1
                    return
                fetch = self._pending.popleft()
            fetch.run(self._next_stage)
            with self._lock:
                if self.reads_ahead and fetch.status == 200:
                    self._read_ahead(fetch)
                fetch.done.set()

    def _read_ahead(self, after: Fetch) -> None:
        cause = after.exchange
        client = documents.cloud_init(cause.request.environ)
        for target in documents.read_next(client, after.target, after.small_body):
            # That one repeats the address that asks, and cloud-init will ask over IPv4.
            if ":" in cause.caller.address and target.endswith("/local-ipv4"):
                continue
            is_new = target not in self._fetches and target not in self.taken
            if is_new and self.has_room(MOST_READ_AHEAD):
                self.fetch(target, cause)
