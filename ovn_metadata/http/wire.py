"""What our parts tell each other over HTTP."""

from typing import NamedTuple

from ovn_metadata.errors import Error

# Between haproxy and the proxy. The first two headers are Neutron's agent's too.
SCOPE = "X-OVN-Network-ID"  # a network's id, or the name of a datapath with one haproxy for all
SOURCE = "X-Forwarded-For"  # with the scope, the key in the guest table
GUEST_ADDRESS = "X-Guest-Address"  # the guest's own address, where the source is one of ours
HANG_UP = "X-Hang-Up"  # in a reply: close the guest's connection without one
LAST_HOP = "X-Last-Hop"  # in a reply: for the guest itself, and not for what it routes to
LAST_HOP_TOS = 0x04  # haproxy marks such a reply's packets so, and nftables gives them a TTL of 1

# Between the proxy and `ovn-metadata serve`. Nova ignores the first, and never sends the second.
CALLER = "X-OVN-Metadata-Caller"  # the rest of a `Caller`, as a JSON array
WITHDRAWN = "X-OVN-Metadata-Withdrawn"  # in a 503: no earlier answer may be given in its place

MAX_BODY_BYTES = 64 * 1024  # a password, the one thing that guests post, has at most 1020

CLAIM_PATH = "/token"  # below the issuer's URL; takes a POST of a `Claim` as a JSON object
MAX_AUDIENCE_CHARS = 512
AUDIENCE_RULE = f"give one audience, of 1 to {MAX_AUDIENCE_CHARS} printable characters"


class Refused(Error):
    """A request gets `status` in place of an answer."""

    def __init__(self, status: int, cause: str = "") -> None:
        super().__init__(cause)
        self.status = status


class Claim(NamedTuple):
    """What a host asks the issuer to sign."""

    instance: str
    project: str  # the one with which the host's backend has accepted the instance
    port: str  # by which the guest asked
    audience: str


def is_audience(text: str) -> bool:
    """Return whether an identity token may be for that. The proxy and the issuer each check."""
    return 0 < len(text) <= MAX_AUDIENCE_CHARS and text.isprintable()
