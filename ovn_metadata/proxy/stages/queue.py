"""At most `backend_concurrency` requests are at the backend. The rest wait, fairly by instance."""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import Any

import webob

from ovn_metadata.proxy.backend import DEADLINE
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage
from ovn_metadata.proxy.stages.forward import UNREACHABLE

LAST_CHANCE_S = 0.5  # the least that the backend is given, after a long wait here


class _Ticket:
    def __init__(self) -> None:
        self.called = threading.Lock()  # an Event costs several times as much
        self.called.acquire()
        self.is_admitted = False
        self.refusal = 504, "backend", "all places at the backend are taken, and it is slow"


class Queue(Stage):
    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._places = self._share = self._busy = 0  # no places: no limit
        self._timeout_s = self._answered_at = 0.0
        self._lock = threading.Lock()
        self._held: dict[str, int] = {}
        self._waiting: dict[str, deque[_Ticket]] = {}  # whoever was served last is last

    def configure(self, settings: Settings) -> None:
        with self._lock:
            self._places, self._timeout_s = settings.outages.concurrency, settings.timeout_s
            self._share = max(self._places // 2, 1)
            self._admit()

    def status(self) -> dict[str, Any]:
        with self._lock:
            waiting = sum(map(len, self._waiting.values()))
        return {"queue": {"places": self._places, "busy": self._busy, "waiting": waiting}}

    def answer(self, exchange: Exchange) -> webob.Response:
        if not self._places:
            return self.next_stage(exchange)
        instance, ticket, arrived = exchange.guest.instance, None, time.monotonic()
        with self._lock:
            held = self._held.get(instance, 0)
            if self._busy < self._places and held < self._share:
                self._held[instance] = held + 1
                self._busy += 1
            else:
                self._waiting.setdefault(instance, deque()).append(ticket := _Ticket())
        if ticket:
            self._wait(ticket, exchange, arrived)
        try:
            exchange.request.environ[DEADLINE] = max(
                self._deadline(exchange, arrived), time.monotonic() + LAST_CHANCE_S
            )
            response = self.next_stage(exchange)
            self._answered_at = time.monotonic()
            return response
        except Refusal as refusal:
            if refusal.kind == UNREACHABLE:  # or each would wait out the connect time in its turn
                self._refuse_all(refusal)
            raise
        finally:
            with self._lock:
                self._busy -= 1
                if held := self._held.pop(instance) - 1:
                    self._held[instance] = held
                if self._waiting:
                    self._admit()

    def _deadline(self, exchange: Exchange, arrived: float) -> float:
        """A queue that moves is no silence of the backend's, so it uses up no patience."""
        deadline = exchange.began + self._timeout_s
        if exchange.wait_timeout_s:
            return min(deadline, max(arrived, self._answered_at) + exchange.wait_timeout_s)
        return deadline

    def _wait(self, ticket: _Ticket, exchange: Exchange, arrived: float) -> None:
        while (left_s := self._deadline(exchange, arrived) - time.monotonic()) > 0:
            if ticket.called.acquire(timeout=left_s):
                break
        if ticket.is_admitted:
            return
        with self._lock:
            if ticket.is_admitted:
                return
            if ticket in (tickets := self._waiting.get(exchange.guest.instance, deque())):
                tickets.remove(ticket)
                if not tickets:
                    del self._waiting[exchange.guest.instance]
        raise Refusal(*ticket.refusal)

    def _admit(self) -> None:
        """Give each free place to the instance that has the fewest."""
        while self._waiting and self._busy < self._places:
            instance = min(self._waiting, key=lambda each: self._held.get(each, 0))
            if (held := self._held.get(instance, 0)) >= self._share:
                return
            self._held[instance] = held + 1
            self._busy += 1
            tickets = self._waiting.pop(instance)
            ticket = tickets.popleft()
            if tickets:
                self._waiting[instance] = tickets
            ticket.is_admitted = True
            ticket.called.release()

    def _refuse_all(self, refusal: Refusal) -> None:
        with self._lock:
            while self._waiting:
                for ticket in self._waiting.popitem()[1]:
                    ticket.refusal = refusal.status, refusal.kind, str(refusal)
                    ticket.called.release()
