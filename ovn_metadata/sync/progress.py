"""How far each attachment has got.

    State         It is                                     It leaves for
    PENDING       changed, drifted, or to be retried        SETTING_UP if it is wanted, else
                                                            TEARING_DOWN; IDLE if nothing is built
    SETTING_UP    with the set-up worker                    UNCHECKED; PENDING if that failed
    UNCHECKED     built, and due for a readiness check      CHECKING
    CHECKING      with the check worker                     IDLE if it is ready, else UNCHECKED
    IDLE          served, or unservable with nothing built  UNVERIFIED at a resync
    UNVERIFIED    to be verified when nothing is PENDING    SETTING_UP
    TEARING_DOWN  with the teardown worker                  IDLE; PENDING if that failed

A change or drift makes it PENDING from any state; if a worker is changing the host for it, once
that is over. An IDLE attachment that its source no longer has is forgotten.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ovn_metadata.model import Attachment, Unservable
from ovn_metadata.system.backoff import Backoff


class State(enum.Enum):
    PENDING, SETTING_UP, UNCHECKED, CHECKING, IDLE, UNVERIFIED, TEARING_DOWN = range(7)


@dataclass
class Progress:
    attachment: Attachment | None = None  # as the source last described it
    state: State = State.IDLE
    is_outdated: bool = False  # it has changed or drifted since the worker took it
    built: Attachment | None = None  # what the host was last made to match
    on_host: bool = False
    ready: bool | None = None  # None: not checked yet
    checks: Backoff = field(default_factory=lambda: Backoff(0.05, 2, factor=1.5))
    error: str = ""
    retries: Backoff = field(default_factory=lambda: Backoff(0.25, 15))
    waiting_since: float | None = None  # when a port arrived that is not served yet
    reported: frozenset[str] = frozenset()

    @property
    def wanted(self) -> Attachment | None:
        return None if isinstance(self.attachment, Unservable) else self.attachment


class Attachments(dict[str, Progress]):
    """By id, and by state: a pass costs nothing for those that are IDLE."""

    def __init__(self) -> None:
        self.due_at: dict[State, dict[str, float]] = {state: {} for state in State}

    def due(self, state: State, now: float) -> list[str]:
        return [each for each, at in self.due_at[state].items() if at <= now]

    def move(self, attachment_id: str, state: State, due_at: float = 0) -> None:
        progress = self[attachment_id]
        del self.due_at[progress.state][attachment_id]
        if progress.is_outdated:
            state, due_at, progress.is_outdated = State.PENDING, 0, False
        if state is State.IDLE and not progress.attachment:
            del self[attachment_id]
        else:
            progress.state, self.due_at[state][attachment_id] = state, due_at

    def outdate(self, attachment_id: str, *, keeps_back_off: bool = False) -> Progress:
        """Make it PENDING, and add it if it is new."""
        progress = self.setdefault(attachment_id, Progress())
        self.due_at[progress.state].setdefault(attachment_id, 0)
        if progress.state in (State.SETTING_UP, State.TEARING_DOWN):
            progress.is_outdated = True
        elif progress.state is not State.PENDING or not keeps_back_off:
            self.move(attachment_id, State.PENDING)
        return progress
