"""Who is asking. No answer passes back unless the sync loop has just vouched for that guest."""

from __future__ import annotations

import time
from collections.abc import Mapping

import webob

from ovn_metadata import model
from ovn_metadata.guest_table import Barrier, Guest, Key, SyncState
from ovn_metadata.http import wire
from ovn_metadata.model import Caller
from ovn_metadata.proxy.stage import Context, Exchange, NextStage, Refusal, Stage, last_value
from ovn_metadata.system import conditions

SYNCED_FOR_S = 1.0
# How long a request waits for the agent, or for its address to be added. cloud-init gives up after
# 10 s. Even a settled table may be a moment behind ovn-controller.
AGENT_TIMEOUT_S = 8.0
WAIT_TIMEOUT_S = {SyncState.STARTING: 8.0, SyncState.EXPECTING: 2.0, SyncState.SETTLED: 0.5}
POLL_S = 0.005

_HARMLESS = ("GET", "HEAD")  # any other method may change something


class Identify(Stage):
    def __init__(self, context: Context, next_stage: NextStage) -> None:
        super().__init__(context, next_stage)
        self._asked_at = 0.0
        self._refused_at: dict[Barrier, float] = {}  # for the lack of that proof

    def prune(self, guests: Mapping[Key, Guest]) -> None:
        for barrier, refused_at in self._refused_at.copy().items():
            if self.context.table.is_synced(barrier, refused_at):
                del self._refused_at[barrier]
                conditions.clear("unvouched", barrier.name)

    def answer(self, exchange: Exchange) -> webob.Response:
        key, request = exchange.key, exchange.request
        guest, _ = self.context.table.look_up(key)
        is_harmless = request.method in _HARMLESS
        if guest and not guest.refusal:
            exchange.guest = guest
            self._confirm(key, guest, checks_ofport=not is_harmless)
        else:
            if guest and not guest.is_pending:  # 404 is final, and its file may be a moment old
                self._wait_for(Barrier.EVENTS, time.monotonic())
            exchange.guest = guest = self._look_up(key, waits=is_harmless)
            if guest.refusal:
                raise _refused(key, guest)
            if not is_harmless:  # what a free address sent must change nothing for its next owner
                raise _changed_hands(key)
        # The haproxy of Neutron's agent would let a guest's own copy of this header through.
        swapped = not model.is_uuid(key.scope) and last_value(request, wire.GUEST_ADDRESS)
        exchange.caller = Caller(guest.instance, guest.project, swapped or key.address)
        response = self.next_stage(exchange)
        self._confirm(key, guest)
        return response

    def _confirm(self, key: Key, guest: Guest, *, checks_ofport: bool = True) -> None:
        # Flows outlive their port, so whoever is given its ofport next travels under its key.
        if checks_ofport and guest.needs_ofport_check:
            self._wait_for(Barrier.OFPORTS, time.monotonic())
        try:
            if self._look_up(key) == guest:
                return
        except Refusal as refusal:
            if refusal.kind == "unvouched":
                raise
        raise _changed_hands(key)

    def _look_up(self, key: Key, *, waits: bool = True) -> Guest:
        table, began, wait_timeout_s = self.context.table, time.monotonic(), 0.0
        while True:
            now = time.monotonic()
            if table.synced_at(Barrier.EVENTS) < now - SYNCED_FOR_S:
                self._wait_for(Barrier.EVENTS, began, SYNCED_FOR_S)
            elif now > self._asked_at + SYNCED_FOR_S / 2:  # early, so that a busy host never waits
                self._asked_at = now
                table.ask(Barrier.EVENTS)
            guest, sync_state = table.look_up(key)
            if guest and not guest.is_pending:
                return guest
            wait_timeout_s = max(
                wait_timeout_s, WAIT_TIMEOUT_S[SyncState.STARTING if guest else sync_state]
            )
            if not waits or now > began + wait_timeout_s:
                if guest:
                    return guest
                raise _unknown(key, sync_state)
            time.sleep(POLL_S + (now - began) / 10)

    def _wait_for(self, barrier: Barrier, began: float, age_s: float | None = None) -> None:
        """Wait until the table is at most `age_s` old or, without that, newer than `began`."""
        while not self.context.table.is_synced(
            barrier, began if age_s is None else time.monotonic() - age_s
        ):
            if not self.context.has_agent:  # haproxy then asks the next proxy
                raise ConnectionAbortedError
            if time.monotonic() > began + AGENT_TIMEOUT_S:
                conditions.set("unvouched", _UNVOUCHED[barrier], barrier.name)
                self._refused_at[barrier] = began
                raise Refusal(503, "unvouched", _UNVOUCHED[barrier], unidentified=True)


_UNVOUCHED = {
    Barrier.EVENTS: "the sync loop does not vouch for the guest table; the agent has stalled",
    Barrier.OFPORTS: "the agent cannot check ofports; Open vSwitch's database does not answer",
}


def _unknown(key: Key, sync_state: SyncState) -> Refusal:
    address = f"address {key.address} on {key.scope}"
    if sync_state is SyncState.SETTLED:
        status, cause = 404, f"no port that is bound and plugged in here has {address}"
    else:
        status, cause = 503, f"{address} is not known yet"
    return Refusal(status, "unknown address", cause, unidentified=True)


def _refused(key: Key, guest: Guest) -> Refusal:
    cause = f"refusing {key.address} on {key.scope}, port {guest.port!r}: {guest.refusal}"
    return Refusal(503 if guest.is_pending else 404, "refused port", cause, unidentified=True)


def _changed_hands(key: Key) -> Refusal:
    cause = f"address {key.address} on {key.scope} changed hands during a request"
    return Refusal(503, "changed hands", cause, unidentified=True)
