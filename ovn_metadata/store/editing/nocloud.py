"""Reads a NoCloud seed, a folder or an ISO, as the keys of an instance file."""

from __future__ import annotations

import contextlib
import io
import ipaddress
import os
import re
from collections.abc import Iterator
from typing import Any

import pycdlib

from ovn_metadata.errors import InputError
from ovn_metadata.model import parse_mac
from ovn_metadata.store.editing import draft, edit
from ovn_metadata.store.format import document, encoding, instance_file, kinds
from ovn_metadata.store.instance import is_ipv6

MAX_BYTES = instance_file.MAX_FILE_BYTES // 2  # of a file that is copied into an instance file

_FILES = ("meta-data", "user-data", "vendor-data", "network-config")
_TRUE = ("true", "yes", "on", "y", "1")
# Settings that say only what a guest does anyway.
_DEFAULTS = {"control": "auto", "wakeonlan": "false", "scope": "global", "type": "unicast"}
_HARMLESS = ("optional", "renderer", "on-link", "onlink", "broadcast", "dsmode")


def read(path: str) -> tuple[str, dict[str, Any]]:
    """Return the seed's instance id and keys, or raise InputError naming all that would be lost."""
    files = _files_in_folder(path) if os.path.isdir(path) else _files_in_iso(path)
    if "meta-data" not in files:
        raise InputError(f"{path}: holds no file named meta-data, so it is not a NoCloud seed")
    meta, network = (_Settings.parse(files, name, path) for name in ["meta-data", "network-config"])
    id = meta.text("instance-id") or "nocloud"  # cloud-init's default
    values: dict[str, Any] = {
        "hostname": next(filter(None, [meta.text("local-hostname"), meta.text("hostname")]), ""),
        "availability_zone": meta.text("availability-zone") or meta.text("availability_zone"),
        "public_keys": list(_public_keys(meta.data.pop("public-keys", None))),
        "meta": {  # cloud-init does nothing with these, but a template may read them
            key: meta.text(key)
            for key, value in list(meta.data.items())
            if isinstance(value, str)
            and key not in ("network-interfaces", "seedfrom", *_HARMLESS)
            and not any(f"meta_data.{key}".encode() in content for content in files.values())
        },
        "nics": _nics(network),
        "user_data": files.get("user-data"),
        "vendor_data": files.get("vendor-data"),
    }
    lost = [*meta.unused(), *network.unused()]
    try:
        files.get("vendor-data", b"").decode()
    except UnicodeDecodeError:
        lost.append("vendor-data, which is not UTF-8 text")
    if lost:
        raise InputError(
            f"{path}: an instance file cannot carry {'; '.join(lost)}. Nothing was written: "
            "remove these from a copy of the seed, or set them in the user data"
        )
    for nic in values["nics"]:
        try:
            edit.device_from("nic", nic)
        except InputError as error:
            raise InputError(f"{path}: network-config: {error}") from None
    return id, values


def is_usable_id(id: str) -> bool:
    """Return whether `id: ID` gives the guest exactly this id."""
    with contextlib.suppress(document.Fault):
        return bool(kinds.ID.read(document.Node(id, 1, 0, 0, "quoted"), "id") == id)
    return False


def _files_in_folder(path: str) -> dict[str, bytes]:
    found = {name: os.path.join(path, name) for name in _FILES}
    for name in os.listdir(path):
        meant = name.lower().partition(".")[0].replace("_", "-")
        if meant in found and not os.path.lexists(found[meant]):
            raise InputError(f"{path}: cloud-init does not read {name}; rename it to {meant}")
    return {
        name: encoding.read_bytes(file, MAX_BYTES)
        for name, file in found.items()
        if os.path.lexists(file)
    }


def _files_in_iso(path: str) -> dict[str, bytes]:
    iso, files = pycdlib.PyCdlib(), {}
    try:
        iso.open(path)
        kind = "rr" if iso.has_rock_ridge() else "joliet" if iso.has_joliet() else "iso"
        for name in next(iso.walk(**{f"{kind}_path": "/"}))[2]:
            where: Any = {f"{kind}_path": f"/{name}"}
            if (plain := name.lower().partition(";")[0].rstrip(".")) in _FILES:
                if iso.get_record(**where).get_data_length() > MAX_BYTES:
                    raise InputError(f"{path}: {plain} is over the limit of {MAX_BYTES} bytes")
                iso.get_file_from_iso_fp(content := io.BytesIO(), **where)
                files[plain] = content.getvalue()
        iso.close()
    except InputError:
        raise
    except OSError as error:
        raise InputError(encoding.unreadable(path, error)) from None
    except Exception:  # pycdlib raises many kinds on a damaged image
        raise InputError(
            f"{path}: neither a folder nor an ISO image; copy its files into a folder"
        ) from None
    return files


class _Settings:
    """A mapping from which settings are taken. What stays in it could not be carried."""

    def __init__(self, data: Any, where: str) -> None:
        if data and not isinstance(data, dict):
            raise InputError(f"{where}: expected lines of 'key: value'")
        self.data: dict[str, Any] = data or {}
        self.where = where
        self._parts: list[_Settings] = []
        self._refused: list[str] = []

    @classmethod
    def parse(cls, files: dict[str, bytes], name: str, seed: str) -> _Settings:
        text = encoding.text_of(files.get(name, b""), f"{seed}/{name}")
        try:
            return cls(draft.data_of(document.parse(text)), name)
        except document.Fault as fault:
            raise InputError(f"{seed}/{name}:{fault.line}: {fault}") from None

    def text(self, key: str) -> str:
        return self.data.pop(key) if isinstance(self.data.get(key), str) else ""

    def number(self, key: str) -> int | str:
        text = self.text(key)
        return int(text) if re.fullmatch("[1-9][0-9]{0,9}", text) else text

    def flag(self, key: str) -> bool:
        return self.text(key).lower() in _TRUE

    def words(self, key: str) -> list[str]:
        value = self.data.get(key)
        items: list[Any] = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            return []
        del self.data[key]
        return " ".join(items).replace(",", " ").split()

    def part(self, key: str) -> _Settings:
        self._parts.append(_Settings(self.data.pop(key, None), f"{self.where} {key}"))
        return self._parts[-1]

    def parts(self, key: str) -> list[_Settings]:
        if not isinstance(self.data.get(key), list):
            return []
        items = enumerate(self.data.pop(key))
        found = [_Settings(item, f"{self.where} {key}[{index}]") for index, item in items]
        self._parts += found
        return found

    def refuse(self, what: str) -> None:
        self._refused.append(f"{self.where}: {what}")

    def unused(self) -> Iterator[str]:
        yield from self._refused
        for key, value in self.data.items():
            is_set = value or key == "link-local"  # whose empty list turns something off
            if is_set and key not in _HARMLESS and _DEFAULTS.get(key) != str(value).lower():
                yield f"{self.where}: {key}"
        for part in self._parts:
            yield from part.unused()


def _public_keys(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from filter(str.strip, [value.strip()])
    elif value:
        for each in value.values() if isinstance(value, dict) else value:
            yield from _public_keys(each)


class _Link:
    """A NIC or a VLAN of the seed, as keys of an instance file."""

    def __init__(self, source: _Settings, **keys: Any) -> None:
        self.source, self.keys = source, {**keys, "mtu": source.number("mtu"), "dhcp": False}

    def add(self, key: str, values: list[Any]) -> None:
        there = self.keys.setdefault(key, [])
        there += [value for value in values if value and value not in there]

    def add_route(self, to: str, via: str, metric: int | str) -> None:
        with contextlib.suppress(ValueError):
            to = str(ipaddress.ip_network(to, strict=False))
        route = {"to": to, "via": via or ("::" if is_ipv6(to) else "0.0.0.0"), "metric": metric}
        self.add("routes", [{key: value for key, value in route.items() if value}])

    def entry(self) -> dict[str, Any]:
        """Return the keys to write, without those that say what is the default."""
        versions = {is_ipv6(address) for address in self.keys.get("addresses", [])}
        if self.keys["dhcp"] and False in versions:
            self.source.refuse("DHCP beside a static IPv4 address")
        if any(is_ipv6(route["via"]) not in versions for route in self.keys.get("routes", [])):
            self.source.refuse("routes without a static address")
        is_implied = self.keys["dhcp"] != bool(versions or self.keys.get("dhcp6"))
        keys = {**self.keys, "dhcp": None if is_implied and versions else self.keys["dhcp"]}
        return {
            key: value for key, value in keys.items() if value or (key, value) == ("dhcp", False)
        }


def _nics(config: _Settings) -> list[dict[str, Any]]:
    config = config.part("network") if "network" in config.data else config
    version = config.text("version")
    if version not in ("1", "2"):
        if version or config.data:
            config.refuse("anything but version 1 or 2")
        return []
    nics, vlans = _version_1(config) if version == "1" else _version_2(config)
    for parent, vlan in vlans:
        if parent in nics:
            nics[parent].add("vlans", [vlan.entry()])
        else:
            vlan.source.refuse(f"a VLAN on {parent!r}, which is not a NIC of the seed")
    for nic in nics.values():
        if not nic.keys["mac"] and len(nics) > 1:
            nic.source.refuse("one of several NICs without a MAC address")
    return [nic.entry() for nic in nics.values()]


def _nic(source: _Settings, mac: str, name: str) -> _Link:
    """Return a NIC. With no MAC, its name only says which of the guest's is meant."""
    return _Link(source, mac=parse_mac(mac) or mac, name=name if mac else "")


def _version_1(config: _Settings) -> tuple[dict[str, _Link], list[tuple[str, _Link]]]:
    """Return the NICs by name, and each VLAN with its parent's name, as `_version_2` does."""
    nics, vlans, links, shared = {}, [], {}, []
    for item in config.parts("config"):
        type, name = item.text("type"), item.text("name")
        if type == "physical":
            link = nics[name] = _nic(item, item.text("mac_address"), name)
        elif type == "vlan":
            link = _Link(item, id=item.number("vlan_id"))
            vlans.append((parent := item.text("vlan_link"), link))
            if name != f"{parent}.{link.keys['id']}":
                item.refuse(f"the VLAN's name {name!r}")
        elif type in ("nameserver", "route"):
            shared.append((type, item))
            continue
        else:
            item.data.clear()
            item.refuse(f"type {type!r}")
            continue
        links[name] = link
        for subnet in item.parts("subnets"):
            _subnet(link, subnet)
    for type, item in shared:
        if type == "nameserver" and links:
            only, dns, search = item.text("interface"), item.words("address"), item.words("search")
            for name, link in links.items():
                if name == only or (not only and (link.keys.get("addresses") or link.keys["dhcp"])):
                    link.add("dns", dns)
                    link.add("search", search)
        elif type == "route" and (near := _link_to(item.data.get("gateway"), links)):
            _route(near, item)
    return nics, vlans


def _link_to(gateway: Any, links: dict[str, _Link]) -> _Link | None:
    for link in links.values():
        for address in link.keys.get("addresses", []):
            with contextlib.suppress(ValueError):
                if ipaddress.ip_address(gateway) in ipaddress.ip_interface(address).network:
                    return link
    return None


def _with_prefix(address: str, source: _Settings) -> str:
    """Return an address or a network with a prefix length, which defaults as in cloud-init."""
    default = "0" if address in ("0.0.0.0", "::") else "64" if is_ipv6(address) else "24"
    mask = next(filter(None, [source.text("prefix"), source.text("netmask"), default]))
    if is_ipv6(mask):
        with contextlib.suppress(ValueError):
            mask = str(int(ipaddress.ip_address(mask)).bit_count())
    return address if "/" in address or address == "default" else f"{address}/{mask}"


def _subnet(link: _Link, subnet: _Settings) -> None:
    type = subnet.text("type")
    if type in ("dhcp", "dhcp4"):
        link.keys["dhcp"] = True
    elif type in ("dhcp6", "ipv6_dhcpv6-stateful"):
        link.keys["dhcp6"] = True
    elif type in ("static", "static6"):
        address, _ = subnet.text("address"), subnet.text("network")
        link.add("addresses", [_with_prefix(address, subnet)])
        link.add("gateway", [subnet.text("gateway")])
    elif type != "manual":
        subnet.refuse(f"type {type!r}")
    link.add("dns", subnet.words("dns_nameservers"))
    link.add("search", subnet.words("dns_search"))
    for route in subnet.parts("routes"):
        _route(link, route)


def _route(link: _Link, route: _Settings) -> None:
    to = _with_prefix(route.text("network") or route.text("destination"), route)
    link.add_route(to, route.text("gateway"), route.number("metric"))


def _version_2(config: _Settings) -> tuple[dict[str, _Link], list[tuple[str, _Link]]]:
    nics, vlans = {}, []
    for kind in ["ethernets", "vlans"]:
        group = config.part(kind)
        for name in [name for name in group.data if name != "renderer"]:
            item = group.part(name)
            if kind == "ethernets":
                match = item.part("match")
                match.text("name"), match.text("driver")  # the MAC says which, or there is one NIC
                mac = match.text("macaddress")
                link = nics[name] = _nic(item, mac, "")
                link.keys["name"] = item.text("set-name")
            else:
                link = _Link(item, id=item.number("id"))
                vlans.append((parent := item.text("link"), link))
                if name != f"{parent}.{link.keys['id']}":
                    item.refuse(f"the VLAN's name {name!r}")
            link.keys.update(dhcp=item.flag("dhcp4"), dhcp6=item.flag("dhcp6"))
            link.add("addresses", [_with_prefix(each, item) for each in item.words("addresses")])
            link.add("gateway", [item.text("gateway4"), item.text("gateway6")])
            servers = item.part("nameservers")
            link.add("dns", servers.words("addresses"))
            link.add("search", servers.words("search"))
            for route in item.parts("routes"):
                if not route.data.get("via"):
                    route.text("scope")
                link.add_route(route.text("to"), route.text("via"), route.number("metric"))
    return nics, vlans
