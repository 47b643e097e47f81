"""What is plugged in on this host, as immutable values.

Addresses are text in canonical form: MACs in lower case with colons, IPs as `ipaddress` prints
them. Sources check that at the edge, so everything below may compare them with `==`.
"""

from __future__ import annotations

import dataclasses
import ipaddress
import re
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

METADATA_IPV4 = "169.254.169.254"
METADATA_IPV6 = "fe80::a9fe:a9fe"

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def parse_mac(text: str) -> str:
    """Return a MAC in canonical form, however people or programs spell it; of other text, ""."""
    octets = re.split("[:-]", text.lower())
    digits = (
        "".join(octet.zfill(2) for octet in octets)
        if len(octets) == 6 and all(octets)
        else re.sub("[.-]", "", text.lower())
    )
    return bytes.fromhex(digits).hex(":") if re.fullmatch("[0-9a-f]{12}", digits) else ""


def is_mac(text: str) -> bool:
    """Whether it is a MAC in canonical form."""
    return bool(text) and parse_mac(text) == text


def is_unicast(mac: str) -> bool:
    """Whether `parse_mac` found one NIC's address. What is sent to a group reaches everyone."""
    return bool(mac) and not int(mac[:2], 16) & 1


def is_uuid(text: str) -> bool:
    return bool(_UUID.fullmatch(text))


def link_local(mac: str) -> str:
    """Return the IPv6 link-local address that EUI-64 derives from `mac`."""
    octets = bytes.fromhex(mac.replace(":", ""))
    interface_id = bytes([octets[0] ^ 2]) + octets[1:3] + b"\xff\xfe" + octets[3:]
    return str(ipaddress.IPv6Address(b"\xfe\x80" + bytes(6) + interface_id))


def network_id(switch_name: str, switch_uuid: str) -> str:
    """Return the id of a logical switch. Its name is neither unique nor safe in a path."""
    suffix = switch_name.removeprefix("neutron-")
    return suffix if suffix != switch_name and is_uuid(suffix) else switch_uuid


def namespace_of(network: str) -> str:
    """Return the name of a network's namespace, which is also its localport's device id."""
    return f"ovnmeta-{network}"


def network_of(namespace: str) -> str | None:
    """Return the id of the network that has this namespace, if it is a network's."""
    network = namespace.removeprefix("ovnmeta-")
    return network if network != namespace and is_uuid(network) else None


class Address(NamedTuple):
    ip: str
    mac: str


class Guard(NamedTuple):
    """What keeps a program that only passes requests on from reading a guest's data."""

    hop_limit: int = 0  # of our replies; 0: not set
    refuse_forwarded: bool = False


NO_GUARD = Guard()


@dataclass(frozen=True)
class Port:
    """A guest's NIC. Any change to it withdraws its identity until the host has followed."""

    name: str
    instance: str
    project: str
    plug_id: str = ""  # what it is plugged into; differs after every replug
    macs: tuple[str, ...] = ()
    addresses: tuple[Address, ...] = ()  # the link-local ones too
    disputed: tuple[str, ...] = ()  # IPs or MACs that another port claims too; not in the above
    refusal: str = ""  # why this port is not to be answered at all
    is_unused: bool = False  # nobody is meant to ask through it, so its refusal is no alarm
    is_pending: bool = False  # the refusal may pass, so the guest is told to ask again
    needs_ofport_check: bool = False  # its ofport is all that it is known by
    guard: Guard = NO_GUARD  # its instance's own; the host's applies as well


@dataclass(frozen=True)
class Attachment:
    """The unit of work: ports that a datapath serves with one set of host resources."""

    id: str
    ports: tuple[Port, ...]


@dataclass(frozen=True)
class Localport:
    name: str
    mac: str
    cidrs: tuple[str, ...]
    mtu: int | None


@dataclass(frozen=True)
class Network(Attachment):
    """A logical switch with a port bound here."""

    localport: Localport


@dataclass(frozen=True)
class Unservable(Attachment):
    """An attachment for which nothing can be built until something else is fixed."""

    problem: str


S = TypeVar("S", bound=Attachment)


def added_ports(before: Attachment | None, after: S) -> S | None:
    """Return `after` with its new ports alone, if their arrival is all that has happened.

    With this, one more guest costs little on a full network. It compares ports by identity, which
    is quick; so None means only that everything has to be looked at.
    """
    if not before or dataclasses.replace(before, ports=()) != dataclasses.replace(after, ports=()):
        return None
    known = set(map(id, before.ports))
    new = tuple(port for port in after.ports if id(port) not in known)
    is_all = new and len(before.ports) + len(new) == len(after.ports)
    return dataclasses.replace(after, ports=new) if is_all else None


class Caller(NamedTuple):
    """Whom a backend is to answer."""

    instance: str
    project: str
    address: str
    plug: str = ""  # differs after every replug, on any host; empty if unknown
    is_confirmed: bool = False  # its port has `address`; else the guest chose it
    guard: Guard = NO_GUARD  # what the hypervisor enforces for it


class Finding(NamedTuple):
    """What was seen at one hop of a request's path."""

    hop: str
    ok: bool
    detail: str
