"""What an instance file says, as immutable values in canonical form. Text left out is ""."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from ovn_metadata.model import Guard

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


def is_ipv6(address: str) -> bool:
    return ":" in address


@dataclass(frozen=True, slots=True)
class Macvtap:
    link: str = ""  # if left out, [macvtap] default_link
    mode: str = ""  # if left out, [macvtap] default_mode
    queues: int = 1
    vhost: bool | None = None


@dataclass(frozen=True, slots=True)
class Route:
    to: str
    via: str  # 0.0.0.0 or :: for a network that is on the link
    metric: int | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Link:
    """How the guest is to configure a NIC or a VLAN."""

    addresses: tuple[str, ...] = ()  # IP/PREFIX is static; a bare IP comes by DHCP
    gateway: tuple[str, ...] = ()  # at most one for each IP version
    routes: tuple[Route, ...] = ()
    dns: tuple[str, ...] = ()
    search: tuple[str, ...] = ()
    mtu: int | None = None
    dhcp: bool | None = None  # as typed; see `uses_dhcp4`
    dhcp6: bool = False


@dataclass(frozen=True, slots=True)
class Vlan(Link):
    id: int  # its tag


@dataclass(frozen=True, slots=True)
class Nic(Link):
    type: ClassVar[str] = "nic"

    mac: str = ""  # empty in a file that leaves it to its domain; never in a served instance
    port: str = ""
    tap: str = ""
    macvtap: Macvtap | None = None
    name: str = ""  # that the guest is to give the interface
    vlans: tuple[Vlan, ...] = ()
    bus: str = "none"
    address: str = ""
    devname: str = ""
    vlan: int | None = None
    vf_trusted: bool = False
    tags: tuple[str, ...] = ()


def one_per_mac(nics: Iterable[Nic]) -> list[Nic]:
    """Return the NICs that are links to the guest: of a virtio NIC and its VF, the configured."""
    found: dict[str, Nic] = {}
    for nic in nics:
        first = found.setdefault(nic.mac, nic)
        if (nic.addresses or nic.vlans) and not (first.addresses or first.vlans):
            found[nic.mac] = nic
    return list(found.values())


def uses_dhcp4(link: Link) -> bool:
    """Return whether the guest is to leave this link's IPv4 to DHCP."""
    if ipv4 := [address for address in link.addresses if not is_ipv6(address)]:
        return any("/" not in address for address in ipv4)
    return not link.addresses if link.dhcp is None else link.dhcp


@dataclass(frozen=True, slots=True)
class Disk:
    type: ClassVar[str] = "disk"

    serial: str = ""
    path: str = ""
    bus: str = "none"
    address: str = ""
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Domain:
    """What libvirt says of a guest."""

    id: str
    name: str
    is_running: bool = True
    nics: tuple[Nic, ...] = ()
    disks: tuple[Disk, ...] = ()
    keys: str = field(default="", repr=False)  # the YAML in its <metadata>
    problem: str = ""  # why its XML cannot be used
    client: str = ""  # such as Ignition, if its XML names an operating system without cloud-init


class Layer(NamedTuple):
    """The keys that one profile, domain or instance file gives."""

    source: str
    values: Mapping[str, Any]
    lines: Mapping[str, int]  # by key
    warnings: tuple[str, ...] = ()
    reviews: Mapping[str, Any] = {}  # a `user_data.Review` by key, for user and vendor data


@dataclass(frozen=True, slots=True)
class Instance:
    """A guest as its profiles, its domain and its file describe it together."""

    id: str  # empty in a file that leaves it to a domain, while there is no such domain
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
    file: str = field(default="", compare=False)  # empty if a domain has none
    domain: str = ""  # its name
    domain_id: str = ""  # its UUID, if libvirt has the domain
    is_running: bool = False  # whether libvirt says so
    domain_uuid: str = ""  # the UUID of the one domain that its file is bound to, if it says
    profiles: tuple[str, ...] = ()
    default_profile: bool = True
    guest_instance_id: str = ""  # what the guest is told in place of `id`
    client: str = ""  # such as Ignition, if its domain or its user data tells
    report_boot: bool = False
    guard: Guard = field(default_factory=Guard)
    hosts: tuple[str, ...] = ()
    refusal: str = ""  # why it is not served
    layers: tuple[Layer, ...] = field(default=(), compare=False, repr=False)

    def typed(self, key: str) -> tuple[str, Layer]:
        """Return the file and line of the value in force, and its layer; or else the name."""
        for layer in reversed(self.layers):
            if key in layer.values:
                return f"{layer.source}:{layer.lines[key]}", layer
        return f"instance {self.name!r}", Layer("", {}, {})

    @property
    def devices(self) -> tuple[Nic | Disk, ...]:
        return (*self.nics, *self.disks)
