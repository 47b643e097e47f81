"""What the sync loop asks of a datapath."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple, Protocol, TypeVar

from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.model import Finding, Site

S = TypeVar("S", bound=Site, contravariant=True)

# A datapath is given one, to call from any thread when a site may have drifted. None: all may have.
LookAgain = Callable[[str | None], None]


class Provisioned(NamedTuple):
    entries: Mapping[Key, Entry]  # for the guest table; the host now vouches for each key
    changes: Sequence[str] = ()  # what had to be made or mended, such as "veth", for the log


class Datapath(Protocol[S]):
    """Builds and removes host resources. Every method may block, and may be called again.

    `survey` and `provision` run in one thread, `remove` in another and `ready` in a third. No site
    is in `provision` and `remove` at once. A changed port has left the guest table before either.
    """

    batch_size: int  # the most sites in one call of `provision`

    def survey(self) -> set[str]:
        """Return the ids of the sites of which anything is on the host, and distrust any cache.

        It is called before anything else, and on the timer. Every wanted site is then provisioned.
        """

    def provision(self, sites: Sequence[S]) -> Mapping[str, Provisioned | Exception]:
        """Make the host match each site, changing only what differs. Return results by id."""

    def ready(self, sites: Collection[str]) -> set[str]:
        """Return those provisioned sites on which a request would be answered now."""

    def remove(self, site: str) -> None:
        """Remove all that is left of a site, and nothing that is not provably ours."""

    def inspect(self, site: S) -> list[Finding]:
        """Describe the site's hops on the host, in a request's order. Change nothing."""
