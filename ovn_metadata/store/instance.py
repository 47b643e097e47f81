"""What an instance file says, as immutable values in canonical form. Text left out is ""."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

DEFAULT_PROJECT = "default"

_UUID = re.compile(
    r"(?:urn:uuid:)?\{?([0-9a-f]{8})-?([0-9a-f]{4})-?([0-9a-f]{4})-?([0-9a-f]{4})-?"
    r"([0-9a-f]{12})\}?",
    re.IGNORECASE | re.ASCII,
)


def canonical_id(text: str) -> str:
    """Return a UUID in lower case with dashes, however it was spelt, and other text as it is."""
    found = _UUID.fullmatch(text)
    return "-".join(found.groups()).lower() if found else text


def fold_uuid(text: str) -> str:
    """Return a UUID in lower case, with or without dashes as it came, and other text as it is."""
    return text.lower() if _UUID.fullmatch(text) else text


@dataclass(frozen=True, slots=True)
class Macvtap:
    link: str = ""  # if left out, [macvtap] default_link
    mode: str = ""  # if left out, [macvtap] default_mode
    queues: int = 1
    vhost: bool | None = None


@dataclass(frozen=True, slots=True)
class Route:
    to: str
    via: str


@dataclass(frozen=True, slots=True)
class Nic:
    type: ClassVar[str] = "nic"

    mac: str
    port: str = ""
    addresses: tuple[str, ...] = ()  # IP/PREFIX is static; a bare IP comes by DHCP
    gateway: tuple[str, ...] = ()  # at most one for each IP version
    routes: tuple[Route, ...] = ()
    dns: tuple[str, ...] = ()
    mtu: int | None = None
    macvtap: Macvtap | None = None
    bus: str = "none"
    address: str = ""
    devname: str = ""
    vlan: int | None = None
    vf_trusted: bool = False
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Disk:
    type: ClassVar[str] = "disk"

    serial: str = ""
    path: str = ""
    bus: str = "none"
    address: str = ""
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Instance:
    id: str
    name: str = ""  # never empty when read from a file, and nor is `hostname`
    project: str = DEFAULT_PROJECT
    hostname: str = ""
    availability_zone: str = "nova"
    public_keys: Mapping[str, str] = field(default_factory=dict, hash=False)
    meta: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)
    user_data: bytes | None = field(default=None, repr=False)
    vendor_data: Any = field(default_factory=dict, hash=False, repr=False)
    nics: tuple[Nic, ...] = ()
    disks: tuple[Disk, ...] = ()
    file: str = field(default="", compare=False)

    @property
    def devices(self) -> tuple[Nic | Disk, ...]:
        return (*self.nics, *self.disks)
