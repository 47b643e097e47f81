"""What an operator may call a guest: its port, tap device, instance, IP or MAC."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Iterable

from ovn_metadata.agent.report import PortStatus
from ovn_metadata.errors import InputError
from ovn_metadata.model import parse_mac
from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.store.instance import Instance, Nic, canonical_id, fold_uuid

MAX_LENGTH = 1024


def canonical_address(text: str) -> str:
    """Return an IP or MAC as `model` has it, however it was spelt; of other text, nothing."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_interface(text.strip("[]").partition("%")[0]).ip)
    return parse_mac(text)


class Query:
    """The text, and the other names that instance files and Open vSwitch have for it."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        if not self.text or not self.text.isprintable() or len(self.text) > MAX_LENGTH:
            raise InputError(f"{text[:80]!r} is not a port, an instance, an IP or a MAC")
        self.address = canonical_address(self.text)
        self.ports = {self.text, fold_uuid(self.text)}
        self.instances = {self.text, canonical_id(self.text)}
        self.nics: list[tuple[Instance, Nic]] = []
        self.interfaces: list[Interface] = []

    def learn_from_files(self, instances: Iterable[Instance]) -> None:
        for instance in instances:
            if is_meant := instance.id in self.instances or instance.name == self.text:
                self.instances.add(instance.id)
            for nic in instance.nics:
                if is_meant or nic.port in self.ports or self.is_among([nic.mac, *nic.addresses]):
                    self.nics.append((instance, nic))
        self.ports.update(nic.port for _, nic in self.nics if nic.port)

    def learn_from_vswitch(self, interfaces: Iterable[Interface]) -> None:
        portless = {nic.mac for _, nic in self.nics if not nic.port and not nic.macvtap}
        for interface in interfaces:
            mac = parse_mac(interface.external_ids.get("attached-mac", ""))
            if (
                self.text == interface.name
                or interface.iface_id in self.ports
                or interface.external_ids.get("vm-id") in self.instances
                or mac in portless
                or self.is_among([mac])
            ):
                self.interfaces.append(interface)
        self.ports.update(each.iface_id or each.name for each in self.interfaces)

    def is_among(self, addresses: Iterable[str]) -> bool:
        return bool(self.address) and self.address in map(canonical_address, addresses)

    def means(self, port: PortStatus) -> bool:
        return (
            port.name in self.ports
            or port.instance in self.instances
            or self.is_among([*port.macs, *port.addresses, *port.disputed])
            or self.is_among(address for _, address in port.keys)
            or any(not nic.port and nic.mac in port.macs for _, nic in self.nics)
        )
