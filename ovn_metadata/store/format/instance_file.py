"""The format of an instance file. One table of keys gives both the reader and the JSON Schema."""

from __future__ import annotations

import functools
import os
import re
import unicodedata
from collections.abc import Callable
from typing import Any

from ovn_metadata.errors import InputError
from ovn_metadata.store.format import devices, document, encoding, kinds
from ovn_metadata.store.format.document import Fault, Node
from ovn_metadata.store.format.kinds import Kind
from ovn_metadata.store.instance import Disk, Instance, Macvtap, Nic, Route

FORMAT = 1
MAX_FILE_BYTES = 4 * 2**20
MAX_USER_DATA_BYTES = 16 * 2**20


def is_instance_file(name: str) -> bool:
    """Return whether a directory entry is to be read. Editors' backups and locks are not."""
    return name.lower().endswith((".yaml", ".yml", ".json")) and not name.startswith(
        (".", "#", "~")
    )


def is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def is_ipv6(address: str) -> bool:
    return ":" in address


def _placed(values: dict[str, Any]) -> dict[str, Any]:
    bus, address = devices.place(values.get("bus", ""), values.get("address", ""))
    tags = tuple(dict.fromkeys(values.get("tags", ())))
    return {**values, "bus": bus, "address": address, "tags": tags}


def _route(to: str, via: str) -> Route:
    if to == "default":
        to = "::/0" if is_ipv6(via) else "0.0.0.0/0"
    if is_ipv6(to) != is_ipv6(via):
        raise ValueError(f"via: {via} is not of the same IP version as {to}")
    return Route(to, via)


def _nic(**values: Any) -> Nic:
    nic = Nic(**_placed(values))
    if len({is_ipv6(gateway) for gateway in nic.gateway}) < len(nic.gateway):
        raise ValueError("gateway: give at most one for IPv4 and one for IPv6")
    return nic


def _disk(**values: Any) -> Disk:
    return Disk(**_placed(values))


def _macvtap(node: Node, key: str) -> Macvtap | None:
    """Read the mapping, or a short form: true, false or the lower link's name."""
    if not isinstance(node.value, str):
        found: Macvtap = _MACVTAP.read(node, key)
        return found
    try:
        return Macvtap() if kinds.BOOLEAN.read(node, key) else None
    except Fault:
        return Macvtap(link=kinds.LINK.read(node, key))


def _devices(device: Kind) -> Kind:
    listed = kinds.list_of(device)

    def read(node: Node, key: str) -> tuple[Any, ...]:
        found: tuple[Any, ...] = listed.read(node, key)
        if repeated := devices.repeated_tag(found):
            raise Fault(kinds.items_of(node)[repeated[0]].line, repeated[1])
        return found

    return Kind(read, listed.schema)


def _format(text: str) -> int:
    if text not in (str(FORMAT), f"{FORMAT}.0"):
        raise ValueError(f"is not known to this release, which reads format {FORMAT}")
    return FORMAT


_MACVTAP = kinds.record(
    Macvtap,
    {
        "link": (kinds.LINK, "The host's interface to attach to. Default: [macvtap] default_link."),
        "mode": (
            kinds.choice("bridge", "vepa", "private", "passthru"),
            "Default: [macvtap] default_mode.",
        ),
        "queues": (kinds.integer(1, 256), "Number of queues. Default: 1."),
        "vhost": (kinds.BOOLEAN, "Whether to use vhost-net."),
    },
)
_ROUTE = kinds.record(
    _route,
    {
        "to": (kinds.DESTINATION, "A network such as 10.1.0.0/16, or 'default'."),
        "via": (kinds.IP, "The next hop."),
    },
    required=["to", "via"],
)
_DEVICE_KEYS = {
    "bus": (kinds.choice(*devices.BUSES), "The bus on which the guest sees the device."),
    "address": (
        kinds.NAME,
        "Where on the bus: pci 0000:00:05.0, scsi 1:0:2:0, usb and ide 0:1, xen 0.",
    ),
    "tags": (kinds.list_of(kinds.TAG), "Roles, each unique among devices of this type."),
}
NIC = kinds.record(
    _nic,
    {
        "mac": (kinds.MAC, "The guest's MAC address."),
        "port": (kinds.PORT, "The OVN logical port, or the Open vSwitch iface-id."),
        "addresses": (
            kinds.list_of(kinds.ADDRESS, split=True),
            "IP/PREFIX is configured statically. With none, or a bare IP, DHCP is used.",
        ),
        "gateway": (kinds.list_of(kinds.IP, split=True), "The default router of each IP version."),
        "routes": (kinds.list_of(_ROUTE), "Further routes, for static addresses."),
        "dns": (kinds.list_of(kinds.IP, split=True), "Name servers."),
        "mtu": (kinds.integer(68, 65535), "The link's MTU."),
        "macvtap": (
            Kind(_macvtap, {"anyOf": [_MACVTAP.schema, {"type": ["boolean", "string"]}]}),
            "Makes this a macvtap NIC.",
        ),
        "devname": (kinds.NAME, "The interface's name in the guest, where the hypervisor sets it."),
        "vlan": (kinds.integer(0, 4095), "The VLAN that the guest is told of in 'devices'."),
        "vf_trusted": (kinds.BOOLEAN, "Whether this is a trusted SR-IOV function."),
        **_DEVICE_KEYS,
    },
    required=["mac"],
)
DISK = kinds.record(
    _disk,
    {
        "serial": (kinds.NAME, "The serial number that the guest sees."),
        "path": (kinds.NAME, "The device's path in the guest, where the hypervisor sets it."),
        **_DEVICE_KEYS,
    },
)
_INSTANCE = kinds.record(
    dict,
    {
        "id": (
            kinds.ID,
            "The instance's UUID. When it changes, cloud-init sets the guest up anew.",
        ),
        "name": (kinds.NAME, "Default: the hostname's first label, or else the id."),
        "project": (kinds.PROJECT, "If given, a port of any other project is refused."),
        "hostname": (kinds.NAME, "Default: the name, made fit for DNS."),
        "availability_zone": (kinds.NAME, "Default: nova."),
        "public_keys": (kinds.PUBLIC_KEYS, "SSH public keys by name, or a list of them."),
        "meta": (kinds.META, "Free-form text by key."),
        "user_data": (kinds.USER_DATA, "User data, as text or as !!binary."),
        "user_data_file": (kinds.PATH, "A file of user data, relative to this file's directory."),
        "vendor_data": (kinds.JSON, "The content of vendor_data.json."),
        "nics": (_devices(NIC), "Network interfaces."),
        "disks": (_devices(DISK), "Disks."),
        "format": (kinds.scalar(_format, enum=[FORMAT, str(FORMAT)]), "This format's version."),
        "$schema": (kinds.PATH, "Where an editor finds this schema."),
    },
    required=["id"],
)


def schema() -> dict[str, Any]:
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"ovn-metadata instance file, format {FORMAT}",
        **_INSTANCE.schema,
    }


def read(path: str) -> Instance:
    return parse(encoding.text_of(encoding.read_bytes(path, MAX_FILE_BYTES), path), path)


def parse(text: str, path: str, before_reading: Callable[[str], object] = str) -> Instance:
    """Return the instance that `text` describes, or raise InputError with the file and line.

    `before_reading` is told the path of the user data, if that has a file of its own.
    """
    try:
        root = document.parse(text, is_json=is_json(path))
        entries = root.value if isinstance(root.value, dict) else {}
        if "format" in entries and not entries["format"].is_null:  # before keys that it may add
            kinds.scalar(_format).read(entries["format"], "format")
        values = _INSTANCE.read(root, "the instance")
        if name := values.pop("user_data_file", ""):
            line = entries["user_data_file"].line
            if "user_data" in values:
                raise Fault(line, "user_data and user_data_file exclude each other; keep one")
            values["user_data"] = _user_data(_beside(path, name), line, before_reading)
        instance = _instance(values, path)
        _check_claims(instance, entries)
    except Fault as fault:
        raise InputError(f"{path}:{fault.line}: {fault}") from None
    return instance


def _beside(path: str, name: str) -> str:
    """Return where `name` is: beside the file, or else beside the target of a link to it."""
    near = os.path.join(os.path.dirname(path), name)
    if os.path.islink(path) and not os.path.lexists(near):
        return os.path.join(os.path.dirname(os.path.realpath(path)), name)
    return near


def _user_data(path: str, line: int, before_reading: Callable[[str], object]) -> bytes:
    before_reading(path)
    try:
        return _shared(encoding.read_bytes(path, MAX_USER_DATA_BYTES))
    except InputError as error:
        raise Fault(line, f"user_data_file: {error}") from None


@functools.lru_cache(maxsize=16)
def _shared(content: bytes) -> bytes:
    """Return one object for equal contents: thousands of instances may name the same file."""
    return content


def _instance(values: dict[str, Any], path: str) -> Instance:
    given = {
        key: value
        for key, value in values.items()
        if value not in ("", b"") and key not in ("format", "$schema")
    }
    given.setdefault("name", given.get("hostname", "").partition(".")[0] or given["id"])
    if "hostname" not in given:
        given["hostname"] = _hostname(given["name"]) or _hostname(given["id"])
    return Instance(**given, file=path)


def _hostname(name: str) -> str:
    plain = re.sub(r"[ _]", "-", unicodedata.normalize("NFKD", name).lower())
    labels = (label[:63].strip("-") for label in re.sub(r"[^a-z0-9.-]", "", plain).split("."))
    return ".".join(filter(None, labels))


def claims(nic: Nic) -> list[tuple[str, str]]:
    """Return what identifies a guest by this NIC, and so belongs to it alone."""
    return [
        *([("port", nic.port)] if nic.port else []),
        *([("macvtap MAC", nic.mac)] if nic.macvtap else []),
    ]


def _check_claims(instance: Instance, entries: dict[str, Node]) -> None:
    seen = set()
    for index, nic in enumerate(instance.nics):
        for claim in claims(nic):
            if claim in seen:
                raise Fault(
                    kinds.items_of(entries["nics"])[index].line,
                    f"two NICs have the {claim[0]} {claim[1]}",
                )
            seen.add(claim)
