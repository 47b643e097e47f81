"""What the sync loop asks of a datapath."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.model import Attachment, Finding

S = TypeVar("S", bound=Attachment, contravariant=True)

# For a datapath to call, from any thread, when an attachment may have drifted. None: all may have.
RequestResync = Callable[[str | None], None]


class Provisioned(NamedTuple):
    entries: Mapping[Key, Entry]  # for the guest table; the host now proves each key
    changes: Sequence[str] = ()  # what had to be made or repaired, such as "veth", for the log
    failure: Exception | None = None  # why some entries are missing; it is tried again


class Datapath(Protocol[S]):
    """Builds and removes host resources. Every method may block, and may be called again.

    `resync` and `provision` run in one thread, `remove` in another and `ready` in a third. No
    attachment is in `provision` and `remove` at once. A changed port has left the guest table
    before either.
    """

    batch_size: int  # the most attachments in one call of `provision` or `remove`

    def resync(self) -> set[str]:
        """Return the attachments of which anything is on the host, and invalidate any cache.

        It is called first of all, and on the timer. Every wanted attachment is then provisioned.
        """

    def provision(self, attachments: Sequence[S]) -> Mapping[str, Provisioned | Exception]:
        """Make the host match each attachment, changing only what differs. Return results by id."""

    def ready(self, attachments: Collection[str]) -> set[str]:
        """Return those provisioned attachments on which a request would be answered now."""

    def remove(self, *attachments: str) -> None:
        """Remove all that is left of these attachments, and nothing that is not provably ours."""

    def inspect(self, attachment: S) -> list[Finding]:
        """Describe the attachment's hops on the host, in a request's order. Change nothing."""
