"""What a file may say, but a guest will ignore or choke on. No warning quotes a secret."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Iterator, Mapping
from typing import Any

from ovn_metadata.model import is_unicast
from ovn_metadata.store.format import devices, kinds, ssh_keys
from ovn_metadata.store.format.document import Node, quote
from ovn_metadata.store.format.merging import MAX_HOSTNAME_BYTES
from ovn_metadata.store.instance import Disk, Link, Nic, is_ipv6, uses_dhcp4

Warnings = Iterator[tuple[int, str]]  # each with its line

_LABEL = r"(?!-)[A-Za-z0-9-]{1,63}(?<!-)"
_HOSTNAME = re.compile(rf"{_LABEL}(\.{_LABEL})*")
_DSMODES = ("local", "net", "pass", "disabled")
_CLOUD_CONFIG_KEYS = re.compile(  # the common ones
    r"apt|bootcmd|ca_certs|chpasswd|disable_root|disk_setup|final_message|fqdn|fs_setup|growpart"
    r"|keyboard|locale|manage_etc_hosts|mounts|ntp|packages?(_\w+)?|password|phone_home|power_state"
    r"|resolv_conf|runcmd|snap|ssh_\w+|swap|timezone|users|write_files|yum_repos"
)


def is_hostname(text: str) -> bool:
    return bool(_HOSTNAME.fullmatch(text))


def warnings(
    values: Mapping[str, Any], nodes: Mapping[str, Node], lines: Mapping[str, int], text: str
) -> Warnings:
    """Yield the warnings about one file's keys. `user_data` reviews what is in its data."""
    if (name := values.get("hostname")) and not is_hostname(name):
        fix = "use letters, digits and '-', up to 63 between dots"
        yield lines["hostname"], f"hostname: {quote(name)} is not one; {fix}"
    elif name and len(name) > MAX_HOSTNAME_BYTES:
        fix = "leave out the domain"
        yield lines["hostname"], f"hostname: Linux takes at most {MAX_HOSTNAME_BYTES} bytes; {fix}"
    if values.get("meta", {}).get("dsmode", "net") not in _DSMODES:
        what = f"cloud-init reads 'dsmode' as one of {', '.join(_DSMODES)}; choose another key"
        yield lines["meta"], f"meta: {what}"
    for key in ["user_data", "vendor_data"]:
        if (node := nodes.get(key)) and node.key and _lacks_bar(node, text[node.key.end :][:200]):
            yield lines[key], f"{key}: cloud-init wants text here; write '{key}: |'"
    for listed in values.get("public_keys", ()):
        yield from (
            (listed.line, f"public_keys: {what}") for what in keys(listed.name, listed.keys)
        )
    listed = [key for key in ["nics", "disks"] if key in values]
    items = [item for key in listed for item in kinds.items_of(nodes[key])]
    yield from _devices([device for key in listed for device in values[key]], items)


def _lacks_bar(node: Node, after_key: str) -> bool:
    """Return whether text for cloud-init was taken for a comment, or for YAML of our own."""
    if isinstance(node.value, dict):
        if "cloud-init" in node.value:
            return False
        if any(map(_CLOUD_CONFIG_KEYS.fullmatch, node.value)):
            return True
    elif not node.is_null:
        return False
    return bool(re.match(r":( *\n)* +#(cloud-config|!|include)", after_key))


def keys(name: str, texts: tuple[str, ...]) -> Iterator[str]:
    """Yield what is wrong with the public keys under one name."""
    if not texts:
        yield "there is no key here, only comments or SSH certificates"
    if "=" in name or "/" in name:
        yield f"the name {quote(name)} breaks the EC2 listing; leave out '=' and '/'"
    for number, key in enumerate(texts, 1):
        which = f"key {number}" if len(texts) > 1 else "this"
        if key.endswith((".pub", "authorized_keys")) and not ssh_keys.KEY.search(key):
            yield f"{which} looks like a path; name a file with 'public_keys_file'"
        elif len(re.findall(r"[ \t]AAAA[B-Ia-z][A-Za-z0-9+/]{30}", key)) > 1:
            fix = "put each on a line of its own (in YAML, below '|' and not '>')"
            yield f"{which} has several keys on one line, and only the first counts; {fix}"
        elif not (ssh_keys.checked(key) or key.startswith("-----BEGIN CERTIFICATE")):
            yield f"{which} is not a whole public key; copy its .pub file again, as one line"


def _devices(listed: list[Nic | Disk], nodes: list[Node]) -> Warnings:
    by_slot: dict[tuple[str, ...], str] = {}
    macs: dict[str, bool] = {}  # whether each is configured; a VF beside its virtio NIC is not
    for device, node in zip(listed, nodes, strict=True):
        label, slot = devices.label(device), devices.slot(device)
        if slot in by_slot:
            yield node.line, f"{label} has the address of {by_slot[slot]}; correct one"
        elif slot:
            by_slot[slot] = label
        if isinstance(device, Disk):
            if device.tags and not (device.serial or device.address or device.path):
                yield node.line, "a guest cannot find this disk by its tag; give it a serial"
            continue
        if device.mac in macs and (device.addresses or device.port) and macs[device.mac]:
            yield node.line, f"{label} is listed twice, and cloud-init tells NICs apart by MAC"
        elif device.mac and not is_unicast(device.mac):
            yield node.line, f"{label} has a multicast MAC, which no NIC has; copy the guest's"
        macs[device.mac] = macs.get(device.mac) or bool(device.addresses or device.port)
        yield from _link(device, node, label)
        assert isinstance(node.value, dict)
        for index, vlan in enumerate(device.vlans):
            inner = kinds.items_of(node.value["vlans"])[index]
            yield from _link(vlan, inner, f"VLAN {vlan.id} on {label}")
            if vlan.mtu and vlan.mtu > (device.mtu or 1500):
                yield inner.line, f"VLAN {vlan.id} has a larger MTU than {label}; raise the NIC's"


def _link(link: Link, node: Node, label: str) -> Warnings:
    """Yield the warnings about a link's addresses, routes, name servers and MTU."""
    assert isinstance(node.value, dict)
    lines = {key: each.line for key, each in node.value.items() if not each.is_null}
    hops = [*(("gateway", via) for via in link.gateway), *(("routes", r.via) for r in link.routes)]
    static = [each for each in link.addresses if "/" in each]
    interfaces = [ipaddress.ip_interface(each) for each in static] if hops else []
    on_link = [route.to for route in link.routes if route.via in ("0.0.0.0", "::")]
    for key, via in hops:
        hop = ipaddress.ip_address(via)
        subnets = [each.network for each in interfaces if each.version == hop.version]
        if not subnets:
            what = "no address with a prefix length in that IP version; add one"
            yield lines[key], f"{label} is not told of its route via {via}, as it has {what}"
        elif not (
            hop.is_link_local
            or hop.is_unspecified
            or any(hop in each or each.num_addresses == 1 for each in subnets)
            or any(hop in ipaddress.ip_network(each) for each in on_link)
        ):
            fix = f"check the prefix length, or confirm it with the route {{to: {via}}}"
            yield lines[key], f"{via} is outside every subnet of {label}; {fix}"
    if link.dhcp and not uses_dhcp4(link):
        yield lines["dhcp"], f"{label} has a static IPv4 address, so uses no DHCP; remove 'dhcp'"
    for key in ["dns"] if link.dns else ["search"] if link.search else []:
        if not (uses_dhcp4(link) or link.dhcp6 or link.addresses):
            yield lines[key], f"{label} is unconfigured; put its {key!r} on another link"
        elif not static:
            what = f"cloud-init gives netplan no {key!r} for a link with DHCP alone"
            yield lines[key], f"{what}; on Ubuntu and Debian, have the DHCP server send it"
    if link.mtu and link.mtu < 1280 and any(map(is_ipv6, link.addresses)):
        yield lines["mtu"], f"{label} has an IPv6 address, which needs an MTU of at least 1280"
