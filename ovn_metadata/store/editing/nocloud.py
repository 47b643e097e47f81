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
from ovn_metadata.store.format import document, encoding, instance_file
from ovn_metadata.store.instance import is_ipv6

MAX_BYTES = instance_file.MAX_FILE_BYTES // 2  # of a file that is copied into an instance file

_FILES = ("meta-data", "user-data", "vendor-data", "network-config")
_TRUE = ("true", "yes", "on", "y", "1")
# Settings that say only what a guest does anyway.
_DEFAULTS = {"control": "auto", "wakeonlan": "false", "scope": "global", "type": "unicast"}
_HARMLESS = ("optional", "renderer", "on-link", "onlink", "broadcast", "dsmode")


def read(path: str) -> edit.Keys:
    """Return the seed's keys, or raise InputError naming all that would be lost."""
    files = _files_in_folder(path) if os.path.isdir(path) else _files_in_iso(path)
    if "meta-data" not in files:
        raise InputError(f"{path}: holds no file named meta-data, so it is not a NoCloud seed")
    meta, network = (_Settings.parse(files, name, path) for name in ["meta-data", "network-config"])
    keys: edit.Keys = {
        "id": meta.text("instance-id") or "nocloud",  # cloud-init's default
        "hostname": meta.text("local-hostname", "hostname"),
        "availability_zone": meta.text("availability-zone", "availability_zone"),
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
    for nic in keys["nics"]:
        try:
            edit.read_as(instance_file.NIC, nic, "nic")
        except InputError as error:
            raise InputError(f"{path}: network-config: {error}") from None
    return keys


def _files_in_folder(path: str) -> dict[str, bytes]:
    names = os.listdir(path)
    for name in names:
        meant = name.lower().partition(".")[0].replace("_", "-")
        if meant in _FILES and meant not in names:
            raise InputError(f"{path}: cloud-init does not read {name}; rename it to {meant}")
    found = (name for name in _FILES if name in names)
    return {name: encoding.read_bytes(os.path.join(path, name), MAX_BYTES) for name in found}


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
        cause = "neither a folder nor an ISO image"
        raise InputError(f"{path}: {cause}; copy its files into a folder") from None
    return files


class _Settings:
    """A mapping from which settings are taken. What stays in it could not be carried."""

    def __init__(self, data: Any, where: str) -> None:
        if data and not isinstance(data, dict):
            raise InputError(f"{where}: expected lines of 'key: value'")
        self.data: dict[str, Any] = data or {}
        self.where = where
        self._parts: list[_Settings] = []

    @classmethod
    def parse(cls, files: dict[str, bytes], name: str, seed: str) -> _Settings:
        text = encoding.text_of(files.get(name, b""), f"{seed}/{name}")
        try:
            return cls(draft.data_of(document.parse(text)), name)
        except document.Fault as fault:
            raise InputError(f"{seed}/{name}:{fault.line}: {fault}") from None

    def text(self, *keys: str) -> str:
        """Take all of these keys, and return the first one's text."""
        found = [self.data.pop(key) for key in keys if isinstance(self.data.get(key), str)]
        return next(filter(None, found), "")

    def number(self, key: str) -> int | str:
        text = self.text(key)
        return int(text) if re.fullmatch("[1-9][0-9]{0,9}", text) else text

    def words(self, key: str) -> list[str]:
        if isinstance(items := self.data.get(key), list):
            with contextlib.suppress(TypeError):  # an item is no text
                self.data[key] = " ".join(items)
        return self.text(key).replace(",", " ").split()

    def part(self, key: str) -> _Settings:
        self._parts.append(_Settings(self.data.pop(key, None), f"{self.where} {key}"))
        return self._parts[-1]

    def parts(self, key: str) -> list[_Settings]:
        items = enumerate(self.data.pop(key) if isinstance(self.data.get(key), list) else [])
        found = [_Settings(item, f"{self.where} {key}[{index}]") for index, item in items]
        self._parts += found
        return found

    def refuse(self, what: str) -> None:
        self.data = {what: True, **self.data}  # as a setting that nothing takes

    def unused(self) -> Iterator[str]:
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

    def __init__(self, source: _Settings, name: str, parent: str | None, /, **keys: Any) -> None:
        """`parent` is the name of a VLAN's NIC."""
        self.source, self.name, self.parent = source, name, parent
        self.keys = {**keys, "mtu": source.number("mtu"), "dhcp": False}
        if parent is not None and name != f"{parent}.{keys['id']}":
            source.refuse(f"the VLAN's name {name!r}")

    def add(self, key: str, values: list[Any]) -> None:
        there = self.keys.setdefault(key, [])
        there += [value for value in values if value and value not in there]

    def reaches(self, gateway: Any) -> bool:
        with contextlib.suppress(ValueError):
            ours = map(ipaddress.ip_interface, self.keys.get("addresses", []))
            return any(ipaddress.ip_address(gateway) in each.network for each in ours)
        return False

    def add_route(self, to: str, via: str, metric: int | str) -> None:
        with contextlib.suppress(ValueError):
            to = str(ipaddress.ip_network(to, strict=False))
        route = {"to": to, "via": via or ("::" if is_ipv6(to) else "0.0.0.0"), "metric": metric}
        self.add("routes", [{key: value for key, value in route.items() if value}])

    def entry(self) -> edit.Keys:
        """Return the keys to write, without those that say what is the default."""
        versions = {is_ipv6(address) for address in self.keys.get("addresses", [])}
        if self.keys["dhcp"] and False in versions:
            self.source.refuse("DHCP beside a static IPv4 address")
        if any(is_ipv6(route["via"]) not in versions for route in self.keys.get("routes", [])):
            self.source.refuse("routes without a static address")
        return {key: it for key, it in self.keys.items() if it or (key == "dhcp" and not versions)}


def _nics(config: _Settings) -> list[edit.Keys]:
    config = config.part("network") if "network" in config.data else config
    if (version := config.text("version")) not in ("1", "2"):
        if version or config.data:
            config.refuse("anything but version 1 or 2")
        return []
    links = _version_1(config) if version == "1" else list(_version_2(config))
    nics = [link for link in links if link.parent is None]
    for link in links:
        if parent := next((nic for nic in nics if nic.name == link.parent), None):
            parent.add("vlans", [link.entry()])
        elif link not in nics:
            link.source.refuse(f"a VLAN on {link.parent!r}, which is not a NIC of the seed")
        elif not link.keys["mac"] and len(nics) > 1:
            link.source.refuse("one of several NICs without a MAC address")
    return [nic.entry() for nic in nics]


def _version_1(config: _Settings) -> list[_Link]:
    items = [(item.text("type"), item.text("name"), item) for item in config.parts("config")]
    links: list[_Link] = []
    # Name servers and routes come last, as they apply to links that are listed after them too.
    for type, name, item in sorted(items, key=lambda each: each[0] in ("nameserver", "route")):
        if type == "physical":
            mac = item.text("mac_address")  # with none, the name only says which NIC is meant
            links.append(_Link(item, name, None, mac=parse_mac(mac) or mac, name=mac and name))
        elif type == "vlan":
            links.append(_Link(item, name, item.text("vlan_link"), id=item.number("vlan_id")))
        elif type == "nameserver" and links:
            only, dns, search = item.text("interface"), item.words("address"), item.words("search")
            for link in links:
                if link.name == only if only else link.keys.get("addresses") or link.keys["dhcp"]:
                    link.add("dns", dns)
                    link.add("search", search)
        elif type == "route":
            for link in [each for each in links if each.reaches(item.data.get("gateway"))][:1]:
                _route(link, item)
        elif type != "nameserver":
            item.data.clear()
            item.refuse(f"type {type!r}")
        for subnet in item.parts("subnets") if type in ("physical", "vlan") else []:
            _subnet(links[-1], subnet)
    return links


def _with_prefix(address: str, source: _Settings) -> str:
    """Return an address or a network with a prefix length, which defaults as in cloud-init."""
    default = "0" if address in ("0.0.0.0", "::") else "64" if is_ipv6(address) else "24"
    mask = source.text("prefix", "netmask") or default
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
        subnet.text("network")  # which follows from the address
        link.add("addresses", [_with_prefix(subnet.text("address"), subnet)])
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


def _version_2(config: _Settings) -> Iterator[_Link]:
    for kind in ["ethernets", "vlans"]:
        group = config.part(kind)
        for name in [name for name in group.data if name != "renderer"]:
            item = group.part(name)
            if kind == "ethernets":
                match = item.part("match")
                match.text("name", "driver")  # the MAC says which, or there is one NIC
                mac, new_name = match.text("macaddress"), item.text("set-name")
                link = _Link(item, name, None, mac=parse_mac(mac) or mac, name=new_name)
            else:
                link = _Link(item, name, item.text("link"), id=item.number("id"))
            link.keys["dhcp"] = item.text("dhcp4").lower() in _TRUE
            link.keys["dhcp6"] = item.text("dhcp6").lower() in _TRUE
            link.add("addresses", [_with_prefix(each, item) for each in item.words("addresses")])
            link.add("gateway", [item.text("gateway4"), item.text("gateway6")])
            servers = item.part("nameservers")
            link.add("dns", servers.words("addresses"))
            link.add("search", servers.words("search"))
            for route in item.parts("routes"):
                if not route.data.get("via"):
                    route.text("scope")
                link.add_route(route.text("to"), route.text("via"), route.number("metric"))
            yield link
