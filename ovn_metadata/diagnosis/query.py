"""What an operator may call a guest: its port, tap device, instance, IP or MAC."""

from __future__ import annotations

import contextlib
import ipaddress
from collections.abc import Iterable

from ovn_metadata.agent.report import AttachmentStatus, PortStatus
from ovn_metadata.config import Config
from ovn_metadata.diagnosis import agent
from ovn_metadata.diagnosis.verdicts import Verdict
from ovn_metadata.errors import InputError
from ovn_metadata.model import parse_mac
from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.store.addresses import Addresses
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance, Nic, canonical_id, fold_uuid
from ovn_metadata.store.records import Records

MAX_LENGTH = 1024
MOST_PORTS = 32  # an address such as 10.0.0.5 may be on thousands of networks


def canonical_address(text: str) -> str:
    """Return an IP or MAC as `model` has it, however it was spelt; of other text, nothing."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_interface(text.strip("[]").partition("%")[0]).ip)
    return parse_mac(text)


class Query:
    """The text, and what the instance files, Open vSwitch and the agent have by that name."""

    def __init__(self, config: Config, text: str) -> None:
        self.config, self.text = config, text.strip()
        if not self.text or not self.text.isprintable() or len(self.text) > MAX_LENGTH:
            raise InputError(f"{text[:80]!r} is not a port, an instance, an IP or a MAC")
        self.address = canonical_address(self.text)
        self.ports = {self.text, fold_uuid(self.text)}
        self.instances = {self.text, canonical_id(self.text)}
        self.nics: list[tuple[Instance, Nic]] = []
        self.interfaces: list[Interface] = []
        self.agent = agent.ask(config)
        self.known: list[tuple[AttachmentStatus, PortStatus]] = []  # the agent's ports
        self.obstacles: list[Verdict] = []  # what could not be looked at

    def learn_from_files(self, files: InstanceDirectory) -> None:
        """Also find an instance by an address that commands print: a lease's, or a report's."""
        everyone = files.instances(even_refused=True) if self.address else []
        printed = Addresses(Records(self.config.state.shared), everyone)
        for instance in files.instances():
            nics = [
                nic
                for nic in instance.nics
                if nic.port in self.ports or self.is_among([nic.mac, *nic.addresses])
            ]
            is_named = instance.id in self.instances or instance.name == self.text
            if is_named or (not nics and self.is_among(printed.of(instance))):
                self.instances.add(instance.id)
                nics = list(instance.nics)
            self.nics += [(instance, nic) for nic in nics]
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

    def learn_from_agent(self) -> None:
        for each in [] if isinstance(self.agent, Verdict) else self.agent.attachments:
            self.known += [(each, port) for port in each.ports if self._means(port)]
        self.ports.update(port.name for _, port in self.known)

    def is_among(self, addresses: Iterable[str]) -> bool:
        return bool(self.address) and self.address in map(canonical_address, addresses)

    def _means(self, port: PortStatus) -> bool:
        return (
            port.name in self.ports
            or port.instance in self.instances
            or self.is_among([*port.macs, *port.addresses, *port.disputed])
            or self.is_among(address for _, address in port.keys)
            or any(not nic.port and nic.mac in port.macs for _, nic in self.nics)
        )
