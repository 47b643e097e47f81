"""Makes ports and networks of the text of bindings, with no I/O. Only changed rows are read."""

from __future__ import annotations

import dataclasses
import functools
import ipaddress
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata import model
from ovn_metadata.model import Address, Attachment, Localport, Network, Port, Unservable
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES, Binding, LocalBinding

# The id and project of the instance whose file names a port, or why the port has to wait.
FromFile = tuple[str, str] | str | None


class _Row(NamedTuple):
    local: LocalBinding
    from_file: FromFile
    port: Port | None  # None for a localport


class BindingIndex:
    """The local bindings by network. `from_file` finds the instance of a plain OVN port."""

    def __init__(self, from_file: Callable[[str], FromFile]) -> None:
        self._from_file = from_file
        self._rows: dict[str, _Row] = {}

    def update(self, rows: Mapping[str, LocalBinding | None]) -> dict[str, Attachment | None]:
        """Take in rows that may have changed or gone. Return the attachments of those that did."""
        changed: dict[str, list[_Row]] = {}  # by network
        for uuid, local in rows.items():
            before = self._rows.pop(uuid, None)
            if after := local and self._read(local, before):
                self._rows[uuid] = after
            if after is not before:
                changed |= {row.local.network: [] for row in (before, after) if row}
        for row in self._rows.values() if changed else ():
            if row.local.network in changed:
                changed[row.local.network].append(row)
        return {network: _attachment(network, members) for network, members in changed.items()}

    def _read(self, local: LocalBinding, before: _Row | None) -> _Row:
        binding = local.binding
        filed = local.why_pending or (None if binding.device_id else self._from_file(binding.name))
        if before and before[:2] == (local, filed):
            return before
        port = port_of(binding, local.plug_id, filed) if binding.type in GUEST_TYPES else None
        return _Row(local, filed, port)


def _attachment(network: str, rows: Collection[_Row]) -> Attachment | None:
    claimed = sorted((row.port for row in rows if row.port), key=lambda port: port.name)
    if not (ports := without_disputes(claimed)):
        return None
    datapath, *others = {row.local.binding.datapath for row in rows if row.port}
    if others:
        return Unservable(network, ports, "two logical switches have this id in their name")
    localports = (row.local.binding for row in rows if not row.port)
    return network_of(network, ports, (each for each in localports if each.datapath == datapath))


def port_of(binding: Binding, plug_id: str, from_file: FromFile) -> Port:
    """Return a port with all that it claims."""
    macs: list[str] = []
    addresses: dict[str, Address] = {}
    for entry in binding.macs:
        mac, ips = _parse_entry(binding.dynamic if "dynamic" in entry.split() else entry)
        if mac:
            macs.append(mac)
            for ip in [*ips, model.link_local(mac)]:
                addresses.setdefault(ip, Address(ip, mac))
    not_yet, filed = (from_file, None) if isinstance(from_file, str) else ("", from_file)
    instance, project = (
        (binding.device_id, binding.project) if binding.device_id else (filed or ("", ""))
    )
    return Port(
        binding.name,
        instance,
        project,
        plug_id,
        tuple(dict.fromkeys(macs)),
        tuple(addresses.values()),
        refusal=not_yet or _refusal(binding, macs, instance, project),
        is_pending=bool(not_yet),
        is_unused=bool(binding.parent) and not instance,  # Neutron gives a subport no device id
    )


def _refusal(binding: Binding, macs: Sequence[str], instance: str, project: str) -> str:
    if binding.parent and not instance:
        return "it is a trunk's subport with no instance; the guest asks through the parent port"
    if not macs and any("dynamic" in entry.split() for entry in binding.macs):
        return (
            "its address is 'dynamic', which the southbound does not resolve; "
            "run 'ovn-metadata northbound sync'"
        )
    if not macs:
        return "it has no MAC address of its own, so a neighbour could pose as it"
    if not instance:
        return "it has no neutron:device_id, and no instance file names it"
    if not f"{instance}{project}".isprintable():
        return "its instance or project id holds a control character"
    return ""


def without_disputes(ports: Sequence[Port]) -> tuple[Port, ...]:
    """Return one network's ports, each without the MACs and IPs that another claims too.

    Guessing an owner could leak. A port that a change does not concern stays the same object.
    """
    claims = Counter(mac for port in ports for mac in port.macs)
    claims.update(ip for port in ports for ip, _ in port.addresses)
    if not (shared := frozenset(claim for claim, count in claims.items() if count > 1)):
        return tuple(ports)
    own = (shared.intersection([*port.macs, *dict(port.addresses)]) for port in ports)
    return tuple(
        _without(port, lost) if lost else port for port, lost in zip(ports, own, strict=True)
    )


@functools.lru_cache(maxsize=1024)
def _without(port: Port, shared: frozenset[str]) -> Port:
    lost = [address for address in port.addresses if not shared.isdisjoint(address)]
    macs = tuple(mac for mac in port.macs if mac not in shared)
    # A further MAC that ports share is VRRP's, and nothing to fix: each asks under its own.
    disputed = [ip for ip, mac in lost if mac in macs or not macs]
    return dataclasses.replace(
        port,
        macs=macs,
        addresses=tuple(each for each in port.addresses if each not in lost),
        disputed=(*(() if macs else port.macs), *disputed),
        refusal=port.refusal or ("" if macs else "another port has the same MAC address"),
    )


def _parse_entry(entry: str) -> tuple[str, list[str]]:
    """Split `MAC IP...`. There is no MAC in `unknown`, nor in an entry that OVN would reject."""
    first, *rest = entry.split() or [""]
    if first.count(":") != 5 or not model.is_unicast(mac := model.parse_mac(first)):
        return "", []
    return mac, [str(found.ip) for found in _interfaces(rest)]


def _interfaces(words: Iterable[str]) -> list[ipaddress.IPv4Interface | ipaddress.IPv6Interface]:
    """Return the words that are addresses which a host on the network may have."""
    found = []
    for word in words:
        try:
            interface = ipaddress.ip_interface(word)
        except ValueError:
            continue
        ip = interface.ip
        if not (
            ip.is_multicast
            or ip.is_unspecified
            or ip.is_loopback
            or "%" in word
            or str(ip) in (model.METADATA_IPV4, model.METADATA_IPV6, "255.255.255.255")
            or getattr(ip, "ipv4_mapped", None)
        ):
            found.append(interface)
    return found


def network_of(network: str, ports: tuple[Port, ...], localports: Iterable[Binding]) -> Attachment:
    """Return the network with these local ports, or why it cannot be served."""
    candidates = sorted(
        each for each in localports if each.device_id == model.namespace_of(network)
    )
    if not candidates:
        return Unservable(
            network,
            ports,
            "it has no metadata localport; Neutron creates one, "
            "as does 'ovn-metadata northbound sync'",
        )
    binding = candidates[0]
    mac = next((mac for mac, _ in map(_parse_entry, binding.macs) if mac), None)
    if not mac:
        return Unservable(network, ports, f"its localport {binding.name!r} has no MAC address")
    mtu = int(binding.mtu) if binding.mtu.isdecimal() and len(binding.mtu) < 6 else 0
    cidrs = tuple(map(str, _interfaces(binding.cidrs.split())))
    return Network(
        network, ports, Localport(binding.name, mac, cidrs, mtu if 68 <= mtu <= 65535 else None)
    )
