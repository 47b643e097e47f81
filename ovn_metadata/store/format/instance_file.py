"""The format of an instance file, and of the keys that a profile or a domain may have.

One table of keys gives both the reader and the JSON Schema.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ovn_metadata.config import MACVTAP_MODES
from ovn_metadata.errors import InputError
from ovn_metadata.model import Guard, is_uuid
from ovn_metadata.store.format import devices, document, encoding, kinds, merging, review, ssh_keys
from ovn_metadata.store.format.document import Fault, Node
from ovn_metadata.store.format.kinds import Kind
from ovn_metadata.store.format.user_data import REVIEWERS, Review
from ovn_metadata.store.instance import Disk, Instance, Layer, Macvtap, Nic, Route, Vlan, is_ipv6

FORMAT = 1
MAX_FILE_BYTES = 4 * 2**20
MAX_USER_DATA_BYTES = 16 * 2**20
PROFILES = "profiles/"  # below the directory of instance files

_IDS = ("id", "domain", "domain_uuid")
_OF_ONE_MACHINE = (*_IDS, "guest_instance_id", "name", "hostname", "nics", "disks", "profiles")
_FILE_KEYS = ("user_data_file", "vendor_data_file", "public_keys_file")
_OF_FILES_ALONE = (*_IDS, "hosts", *_FILE_KEYS)


def is_instance_file(name: str) -> bool:
    """Return whether a directory entry is to be read. Editors' backups and locks are not."""
    return name.lower().endswith((".yaml", ".yml", ".json")) and name[0] not in ".#~"


def is_json(path: str) -> bool:
    return path.lower().endswith(".json")


def _placed(values: dict[str, Any]) -> dict[str, Any]:
    bus, address = devices.place(values.get("bus", ""), values.get("address", ""))
    tags = tuple(dict.fromkeys(values.get("tags", ())))
    return {**values, "bus": bus, "address": address, "tags": tags}


def _route(to: str, via: str = "", metric: int | None = None) -> Route:
    via = via or ("::" if is_ipv6(to) else "0.0.0.0")
    if to == "default":
        to = "::/0" if is_ipv6(via) else "0.0.0.0/0"
    if is_ipv6(to) != is_ipv6(via):
        raise ValueError(f"via: {via} is not of the same IP version as {to}")
    return Route(to, via, metric)


def _addressed(link: Nic | Vlan) -> Nic | Vlan:
    if len({is_ipv6(gateway) for gateway in link.gateway}) < len(link.gateway):
        raise ValueError("gateway: give at most one for IPv4 and one for IPv6")
    if link.dhcp is False and not all("/" in address for address in link.addresses):
        raise ValueError("dhcp: is false, so each address needs a prefix length, such as /24")
    return link


def _nic(**values: Any) -> Nic | Vlan:
    nic = Nic(**_placed(values))
    if (claims(nic) or nic.macvtap) and not nic.mac:
        raise ValueError("nics: 'mac' is missing; a NIC with a port, tap or macvtap needs one")
    if len({vlan.id for vlan in nic.vlans}) < len(nic.vlans):
        raise ValueError("vlans: two have the same id")
    if nic.tap and nic.macvtap:
        raise ValueError("tap: a macvtap NIC has no tap device; keep one of the two")
    return _addressed(nic)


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
    """Return the kind of a list of NICs or disks, no two of which share a tag or a claim."""
    listed = kinds.list_of(device)

    def read(node: Node, key: str) -> tuple[Any, ...]:
        found: tuple[Any, ...] = listed.read(node, key)
        if repeated := devices.repeated_tag(found):
            raise Fault(kinds.items_of(node)[repeated[0]].line, repeated[1])
        seen = set()
        for each, item in zip(found, kinds.items_of(node), strict=True):
            for what, name in [*claims(each), ("name", each.name)] if each.type == "nic" else []:
                if name and (what, name) in seen:
                    raise Fault(item.line, f"two NICs have the {what} {name}")
                seen.add((what, name))
        return found

    return Kind(read, listed.schema)


_words = functools.partial(kinds.list_of, split=True)
_FORMAT = kinds.matching(
    rf"{FORMAT}(\.0)?", f"known to this release, which reads format {FORMAT}", enum=[1, "1"]
)
_MACVTAP = kinds.record(
    Macvtap,
    {
        "link": (kinds.LINK, "The host's interface to attach to. Default: [macvtap] default_link."),
        "mode": (kinds.choice(*MACVTAP_MODES), "Default: [macvtap] default_mode."),
        "queues": (kinds.integer(1, 256), "Number of queues. Default: 1."),
        "vhost": (kinds.BOOLEAN, "Whether to use vhost-net."),
    },
)
_ROUTE = kinds.record(
    _route,
    {
        "to": (kinds.DESTINATION, "A network such as 10.1.0.0/16, or 'default'."),
        "via": (kinds.IP, "The next hop. With none, the network is on the link."),
        "metric": (kinds.integer(0, 2**32 - 1), "Of two routes to a network, the lower wins."),
    },
    required=["to"],
)
_DEVICE_KEYS = {
    "bus": (kinds.choice(*devices.BUSES), "The bus on which the guest sees the device."),
    "address": (kinds.NAME, "Such as pci 0000:00:05.0, scsi 1:0:2:0, usb and ide 0:1, xen 0."),
    "tags": (kinds.list_of(kinds.TAG), "Roles, each unique among devices of this type."),
}
_ADDRESS_KEYS = {
    "addresses": (_words(kinds.ADDRESS), "IP/PREFIX is static. None, or a bare IP, is DHCP."),
    "dhcp": (kinds.BOOLEAN, "Whether a link with no IPv4 address gets one by DHCP."),
    "dhcp6": (kinds.BOOLEAN, "Whether to use DHCPv6 as well."),
    "gateway": (_words(kinds.IP), "The default router of each IP version."),
    "routes": (kinds.list_of(_ROUTE), "Further routes, for static addresses."),
    "dns": (_words(kinds.IP), "Name servers."),
    "search": (_words(kinds.SEARCH_DOMAIN), "DNS search domains."),
    "mtu": (kinds.integer(68, 65535), "The link's MTU."),
}
_VLAN = kinds.record(
    lambda **values: _addressed(Vlan(**values)),
    {"id": (kinds.integer(1, 4094), "The tag."), **_ADDRESS_KEYS},
    required=["id"],
)
_GUARD = kinds.record(
    Guard,
    {
        "hop_limit": (kinds.integer(0, 255), "The TTL and hop limit of replies."),
        "refuse_forwarded": (kinds.BOOLEAN, "Refuse what a proxy in the guest passed on."),
    },
)
NIC = kinds.record(
    _nic,
    {
        "mac": (kinds.MAC, "The guest's MAC address. A domain's only NIC needs none."),
        "name": (kinds.GUEST_LINK, "The name that the guest gives the interface."),
        "port": (kinds.PORT, "The OVN logical port, or the Open vSwitch iface-id."),
        "tap": (kinds.TAP, "Its tap device's name, where the launcher chooses one."),
        **_ADDRESS_KEYS,
        "vlans": (kinds.list_of(_VLAN), "Tagged VLANs that the guest sets up on this NIC."),
        "macvtap": (
            Kind(_macvtap, {"anyOf": [_MACVTAP.schema, {"type": ["boolean", "string"]}]}),
            "Makes this a macvtap NIC.",
        ),
        "devname": (kinds.NAME, "The interface's name in the guest, where the hypervisor sets it."),
        "vlan": (kinds.integer(0, 4095), "The VLAN that the guest is told of in 'devices'."),
        "vf_trusted": (kinds.BOOLEAN, "Whether this is a trusted SR-IOV function."),
        **_DEVICE_KEYS,
    },
)
DISK = kinds.record(
    lambda **values: Disk(**_placed(values)),
    {
        "serial": (kinds.NAME, "The serial number that the guest sees."),
        "path": (kinds.NAME, "The device's path in the guest, where the hypervisor sets it."),
        **_DEVICE_KEYS,
    },
)
_INSTANCE = kinds.record(
    dict,
    {
        "id": (kinds.ID, "The instance's UUID. With a new one, cloud-init sets the guest up anew."),
        "guest_instance_id": (kinds.NAME, "The id that the guest is told, if it is not 'id'."),
        "domain": (kinds.NAME, "The libvirt domain's name. Its UUID is the default id."),
        "domain_uuid": (kinds.UUID, "Instead, the domain's UUID, which a rename does not change."),
        "name": (kinds.NAME, "Default: the domain's, the hostname's first label, or the id."),
        "profiles": (_words(kinds.NAME), "They apply after 'default', in this order."),
        "default_profile": (kinds.BOOLEAN, "If false, the profile 'default' does not apply."),
        "project": (kinds.PROJECT, "A port of any other project is refused. Default: default."),
        "hostname": (kinds.NAME, "Default: the name, as a valid host name."),
        "availability_zone": (kinds.NAME, "Default: nova."),
        "public_keys": (kinds.PUBLIC_KEYS, "SSH public keys by name, or a list of them."),
        "public_keys_file": (kinds.PATH, "An authorized_keys file, whose keys are added."),
        "meta": (kinds.META, "Free-form text by key."),
        "user_data": (kinds.USER_DATA, "User data, as text or as !!binary."),
        "user_data_file": (kinds.PATH, "A file of user data, relative to this file's directory."),
        "vendor_data": (kinds.JSON, "The content of vendor_data.json."),
        "vendor_data_file": (kinds.PATH, "A file of vendor data: text, or JSON if named *.json."),
        "report_boot": (kinds.BOOLEAN, "Have cloud-init report the end of its first boot."),
        "guard": (_GUARD, "Tightens the host's [guard] options."),
        "hosts": (_words(kinds.NAME), "Certificate names that may ask for its identity."),
        "nics": (_devices(NIC), "Network interfaces."),
        "disks": (_devices(DISK), "Disks."),
        "format": (_FORMAT, "This format's version."),
        "$schema": (kinds.PATH, "Where an editor finds this schema."),
    },
)
KEYS = list(_INSTANCE.schema["properties"])


def schema() -> dict[str, Any]:
    """Return the JSON Schema, for editors."""
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": f"ovn-metadata instance file, format {FORMAT}",
        **_INSTANCE.schema,
        "anyOf": [{"required": [key]} for key in _IDS],
    }


def read(path: str) -> Instance:
    return parse(encoding.text_of(encoding.read_bytes(path, MAX_FILE_BYTES), path), path)


def parse(text: str, path: str) -> Instance:
    """Return the instance that this file describes by itself, with no profile or domain."""
    return merging.merge([layer(text, path)], path)


class NamedFile(NamedTuple):
    """The checked content of a file that a key such as `user_data_file` names."""

    value: Any
    review: Review


def read_named(key: str, path: str) -> NamedFile:
    """Read and check a named file, or raise InputError. All who name it can share the result."""
    if key == "public_keys_file":
        keys = ssh_keys.in_file(encoding.read_bytes(path, MAX_FILE_BYTES), path)
        return NamedFile(keys, Review("", tuple(review.keys("", keys))))
    content = encoding.read_bytes(path, MAX_USER_DATA_BYTES)
    if key == "user_data_file":
        return NamedFile(content, REVIEWERS["user_data"](content))
    data: Any = encoding.text_of(content, path)
    if is_json(path):
        try:
            data = kinds.json_value(document.parse(data, is_json=True))
        except Fault as fault:
            raise InputError(f"{path}:{fault.line}: {fault}") from None
    return NamedFile(data, REVIEWERS["vendor_data"](data))


def layer(
    text: str,
    path: str,
    role: str = "instance",
    read_named: Callable[[str, str], NamedFile] = read_named,
) -> Layer:
    """Read the keys of an instance, a profile or a domain, or raise InputError with the line."""
    try:
        root = document.parse(text, is_json=role != "domain" and is_json(path))
        entries = root.value if isinstance(root.value, dict) else {}
        lines = {sys.intern(key): node.key_line for key, node in entries.items()}
        if "format" in entries and not entries["format"].is_null:  # before keys that it may add
            _FORMAT.read(entries["format"], "format")
        values = {} if root.is_null else _INSTANCE.read(root, f"the {role}")
        _check_role(role, values, lines)
        warnings = list(review.warnings(values, entries, lines, text))
        reviews = {key: check(values[key]) for key, check in REVIEWERS.items() if key in values}
        for file_key in filter(values.get, _FILE_KEYS):
            key, line = file_key.removesuffix("_file"), lines[file_key]
            if key in values and key != "public_keys":
                raise Fault(line, f"{key} and {file_key} exclude each other; keep one")
            try:
                value, reviews[key] = read_named(file_key, _beside(path, values.pop(file_key)))
            except InputError as error:
                raise Fault(line, f"{file_key}: {error}") from None
            if key == "public_keys":
                value = (*values.get(key, ()), ssh_keys.Listed("", value, line))
            values[key], lines[key] = value, line
    except Fault as fault:
        raise InputError(f"{path}:{fault.line}: {fault}") from None
    for key, each in reviews.items():
        warnings += [(lines[key], f"{key}: {what}") for what in each.warnings]
    warnings.sort(key=lambda each: each[0])
    if role == "profile" and root.is_null:
        warnings.append((1, "is empty, and so gives its instances nothing"))
    found = tuple(f"{path}:{line}: {what}" for line, what in warnings)
    return Layer(path, values, lines, found, reviews)


def _check_role(role: str, values: dict[str, Any], lines: dict[str, int]) -> None:
    """Raise Fault for a key that an instance, a profile or a domain must have, or must not."""
    names_domain = values.get("domain") or values.get("domain_uuid")
    if role == "instance" and not (values.get("id") or names_domain):
        raise Fault(1, f"{'' if lines else 'is empty; '}an instance needs an 'id' or a 'domain'")
    if values.get("domain") and values.get("domain_uuid"):
        raise Fault(lines["domain"], "domain and domain_uuid exclude each other; keep one")
    nics = values.get("nics", ())
    may_have_domain = role == "domain" or names_domain or is_uuid(values.get("id", ""))
    if not all(nic.mac for nic in nics) and (len(nics) > 1 or not may_have_domain):
        raise Fault(lines["nics"], "nics: 'mac' is missing; only a domain's one NIC needs none")
    has_claims = any(map(claims, nics))
    for key in values:
        if role == "profile" and key in _OF_ONE_MACHINE:
            raise Fault(lines[key], f"{key}: is for one machine, and so not for a profile")
        if role == "domain" and (key in _OF_FILES_ALONE or (key == "nics" and has_claims)):
            what = "a NIC's port, tap or macvtap" if key == "nics" else repr(key)
            raise Fault(lines[key], f"a domain cannot give {what}; use an instance file")


def _beside(path: str, name: str) -> str:
    """Return where `name` is: beside the file, or else beside the target of a link to it."""
    name = os.fsdecode(name.encode())  # it is UTF-8 under any locale
    near = os.path.join(os.path.dirname(path), name)
    if os.path.islink(path) and not os.path.lexists(near):
        return os.path.join(os.path.dirname(os.path.realpath(path)), name)
    return near


def claims(nic: Nic) -> list[tuple[str, str]]:
    """Return what identifies a guest by this NIC, and so belongs to it alone."""
    found = {"port": nic.port, "macvtap MAC": nic.mac if nic.macvtap else "", "tap": nic.tap}
    return [claim for claim in found.items() if claim[1]]
