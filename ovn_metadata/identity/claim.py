"""What a host asks the issuer to sign, and how it can be refused."""

from __future__ import annotations

from typing import NamedTuple

from ovn_metadata.errors import Error

PATH = "/token"  # below the issuer's URL; takes a POST of a `Claim` as a JSON object


class Claim(NamedTuple):
    """What a host says of the guest that asks."""

    instance: str
    project: str  # the one with which the host's backend has accepted the instance
    port: str  # by which the guest asked
    audience: str


class Refused(Error):
    """`status` is what the host, and then the guest, is told."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status
