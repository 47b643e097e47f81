"""What the sync loop asks of a source."""

from __future__ import annotations

from collections.abc import Mapping, Set
from typing import NamedTuple, Protocol

from ovn_metadata.model import Attachment


class View(NamedTuple):
    """What a source has seen since it was last asked."""

    # The attachments that may have changed since the last view, by id; None for one that is gone.
    changed: Mapping[str, Attachment | None]
    loaded: bool = True  # the source has had its first look
    complete: bool = True  # an attachment that is missing is really gone, and may be torn down
    expecting: bool = False  # a port seems about to arrive


class Source(Protocol):
    """Says who is plugged in here. It is given a `wake` function to call when that may differ."""

    def poll(self) -> View:
        """Return what changed. Called in the loop's thread, at least once a second: never block."""


class Publisher(Protocol):
    """Tells the outside which attachments are served, and how the agent is. Nothing blocks."""

    def publish(self, served: Set[str], undecided: Set[str] | None) -> None:
        """List `served`, and drop the rest, except `undecided`. None: drop nothing.

        Called on every pass, so a repeat must cost next to nothing.
        """

    def is_published(self, attachment: str) -> bool: ...

    def report(self, problems: tuple[str, ...]) -> None:
        """Say what is wrong on this host, in short texts that seldom change. A repeat is free."""

    def report_stop(self) -> None:
        """Say that the agent ends. This alone waits, for a second at most."""


class Nobody:
    """The source of a datapath that is not in use, so that its leftovers are removed."""

    def poll(self) -> View:
        return View({})
