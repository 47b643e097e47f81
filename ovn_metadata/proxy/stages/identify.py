"""Finds out who is asking. An answer passes back only if the table, freshly synced, still agrees.

While nobody can say who it is, cloud-init is kept waiting. A 503 would not do: an old cloud-init
takes any as final, and a new one goes on without a document after six.
"""

from __future__ import annotations

import functools
import time

from ovn_metadata import model
from ovn_metadata.guest_table import Barrier, Guest, Key, SyncState
from ovn_metadata.http import wire
from ovn_metadata.proxy import documents
from ovn_metadata.proxy.stage import Context, Exchange, Refusal, last_value
from ovn_metadata.system import conditions

SYNCED_FOR_S = 1.0
# How long a request waits for the agent, or for its address to be added. cloud-init gives up after
# 10 s. Even a settled table may be a moment behind ovn-controller.
AGENT_TIMEOUT_S = 8.0
WAIT_TIMEOUT_S = {SyncState.STARTING: 8.0, SyncState.EXPECTING: 2.0, SyncState.SETTLED: 0.5}
POLL_S, LONGEST_POLL_S = 0.005, 0.25
STALLED = "unvouched"  # the kind of the refusal, and of the condition that `status` shows

_caller = functools.lru_cache(1024)(Guest.caller)
_HARMLESS = ("GET", "HEAD")  # any other method may change something


class Unidentified(Refusal):
    """It is not known, or not any longer, who is asking."""


class Identify:
    """Fills in the exchange's `guest` and `caller`."""

    def __init__(self, context: Context) -> None:
        self.context, self._asked_at = context, 0.0
        self._stalled_at: dict[Barrier, float] = {}

    def prune(self) -> None:
        """Clear the condition of a stall that has passed."""
        for barrier, stalled_at in self._stalled_at.copy().items():
            if self.context.table.is_synced(barrier, stalled_at):
                del self._stalled_at[barrier]
                conditions.clear(STALLED, barrier.name)

    def answers_probe(self, exchange: Exchange) -> bool:
        """Return whether it is cloud-init's probe over IPv4, the surer family to stay with."""
        is_on = self.context.settings.outages.wait_timeout_s and ":" not in exchange.key.address
        is_cloud_init = documents.cloud_init(exchange.request.environ)
        return bool(is_on and is_cloud_init and documents.is_probe(exchange.target))

    def identify(self, exchange: Exchange) -> None:
        key, request = exchange.key, exchange.request
        is_fresh = self.context.table.synced_at(Barrier.EVENTS) >= exchange.began - SYNCED_FOR_S
        guest, _ = self.context.table.look_up(key)
        is_harmless = request.environ["REQUEST_METHOD"] in _HARMLESS
        if guest and not guest.refusal:
            exchange.guest = guest
            if guest.is_pending or not (is_fresh and is_harmless):
                self.confirm(exchange, checks_ofport=not is_harmless)
        else:
            if guest and not guest.is_pending:  # 404 is final, and its file may be a moment old
                self._wait_for(exchange, Barrier.EVENTS)
            exchange.guest = guest = self._look_up(exchange, waits=is_harmless)
            if guest.refusal:
                raise _refused(key, guest)
            if not is_harmless:  # what a free address sent must change nothing for its next owner
                raise _changed_hands(key)
        # The haproxy of Neutron's agent would let a guest's own copy of this header through.
        swapped = not model.is_uuid(key.scope) and last_value(request, wire.GUEST_ADDRESS)
        exchange.caller = _caller(guest, swapped or key.address, self.context.settings.guard)

    def confirm(self, exchange: Exchange, *, checks_ofport: bool = True) -> None:
        """Refuse unless the address still belongs to the exchange's guest."""
        # Flows outlive their port, so whoever is given its ofport next travels under its key.
        if checks_ofport and exchange.guest.needs_ofport_check:
            self._wait_for(exchange, Barrier.OFPORTS)
        try:
            if self._look_up(exchange) == exchange.guest:
                return
        except Refusal as refusal:
            if refusal.kind == STALLED:
                raise
        raise _changed_hands(exchange.key)

    def _look_up(self, exchange: Exchange, *, waits: bool = True) -> Guest:
        table, began, wait_timeout_s = self.context.table, time.monotonic(), 0.0
        while True:
            now = time.monotonic()
            if table.synced_at(Barrier.EVENTS) < now - SYNCED_FOR_S:
                self._wait_for(exchange, Barrier.EVENTS, began, SYNCED_FOR_S)
            elif now > self._asked_at + SYNCED_FOR_S / 2:  # early, so that a busy host never waits
                self._asked_at = now
                table.ask(Barrier.EVENTS)
            guest, sync_state = table.look_up(exchange.key)
            if guest and not guest.is_pending:
                return guest
            wait_timeout_s = max(
                wait_timeout_s, WAIT_TIMEOUT_S[SyncState.STARTING if guest else sync_state]
            )
            if not waits or now > began + wait_timeout_s:
                is_final = not guest and sync_state is SyncState.SETTLED
                if is_final or not self._holds(exchange, began):
                    if guest:
                        return guest
                    raise _unknown(exchange.key, sync_state)
            self.context.keep_waiting(exchange)
            time.sleep(min(POLL_S + (now - began) / 10, LONGEST_POLL_S))

    def _wait_for(
        self, exchange: Exchange, barrier: Barrier, began: float = 0, age_s: float | None = None
    ) -> None:
        """Wait until the table is at most `age_s` old or, without that, newer than this call."""
        asked_at = time.monotonic()
        began = began or asked_at
        while not self.context.table.is_synced(
            barrier, asked_at if age_s is None else time.monotonic() - age_s
        ):
            self.context.keep_waiting(exchange)
            if (now := time.monotonic()) > asked_at + AGENT_TIMEOUT_S - LONGEST_POLL_S:
                conditions.set(STALLED, _STALLS[barrier], barrier.name)
                self._stalled_at[barrier] = asked_at
            if now > began + AGENT_TIMEOUT_S and not self._holds(exchange, began):
                raise Unidentified(503, STALLED, _STALLS[barrier])

    def _holds(self, exchange: Exchange, began: float) -> bool:
        """Return whether the request waits on, in place of a 503."""
        if not self.context.can_hold(exchange):
            return False
        is_endless = documents.waits_on_503(documents.cloud_init(exchange.request.environ))
        return is_endless or time.monotonic() < began + self.context.settings.outages.wait_timeout_s


_STALLS = {
    Barrier.EVENTS: "the sync loop does not confirm the guest table; the agent has stalled",
    Barrier.OFPORTS: "the agent cannot check ofports; Open vSwitch's database does not answer",
}


def _unknown(key: Key, sync_state: SyncState) -> Refusal:
    address = f"address {key.address} on {key.scope}"
    if sync_state is SyncState.SETTLED:
        status, cause = 404, f"no port that is bound and plugged in here has {address}"
    else:
        status, cause = 503, f"{address} is not known yet"
    return Unidentified(status, "unknown address", cause)


def _refused(key: Key, guest: Guest) -> Refusal:
    cause = f"refusing {key.address} on {key.scope}, port {guest.port!r}: {guest.refusal}"
    return Unidentified(503 if guest.is_pending else 404, "refused port", cause)


def _changed_hands(key: Key) -> Refusal:
    cause = f"address {key.address} on {key.scope} changed hands during a request"
    return Unidentified(503, "changed hands", cause)
