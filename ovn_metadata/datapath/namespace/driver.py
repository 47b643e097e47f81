"""A namespace, a veth pair and a haproxy for each network.

A guest is known by its network and source address. That is proof because replies to the address
go only to the MAC of the port that owns it.
"""

from __future__ import annotations

import contextlib
import ipaddress
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata import model
from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.namespace import wiring
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.host import namespaces
from ovn_metadata.host.haproxy.haproxies import Haproxies
from ovn_metadata.host.kernel import netns
from ovn_metadata.host.localports import End, Localports
from ovn_metadata.model import Finding, Network

DEFAULT_MTU = 1500


class Owner(NamedTuple):
    """Whose an address is. If any of this changes, its connections end."""

    mac: str
    port: str
    instance: str
    plug_id: str


class Layout(NamedTuple):
    """What a network's namespace is to hold, and the guest table for it."""

    network: Network
    cidrs: frozenset[str]
    owners: dict[str, Owner]  # by IP
    entries: dict[Key, Entry]


def plan(network: Network, earlier: Layout | None = None) -> Layout:
    """Return a network's layout. An `earlier` one only saves work."""
    if earlier and (added := model.added_ports(earlier.network, network)):
        _, cidrs, owners, entries = plan(added)
        return Layout(
            network, earlier.cidrs | cidrs, earlier.owners | owners, earlier.entries | entries
        )
    owners, entries = {}, {}
    for port in network.ports:
        for ip, mac in port.addresses:
            owners[ip] = Owner(mac, port.name, port.instance, port.plug_id)
            entries[Key(network.id, ip)] = Entry(port)
    for port in network.ports:
        for ip in itertools.filterfalse(model.is_mac, port.disputed):
            entries[Key(network.id, ip)] = Entry(port, "two ports claim this address")
    # A routed network has subnets that belong to other hosts' segments.
    subnets = [ipaddress.ip_interface(cidr) for cidr in network.localport.cidrs if ":" not in cidr]
    cidrs = frozenset(
        str(subnet)
        for subnet in subnets
        if any(ipaddress.ip_address(ip) in subnet.network for ip in owners if ":" not in ip)
    )
    return Layout(network, cidrs, owners, entries)


class NamespaceDatapath:
    """The `Datapath` for `namespace`."""

    batch_size = 128  # ovs-vswitchd looks at every port again after each transaction

    def __init__(self, parts: Parts, request_resync: RequestResync) -> None:
        self._drift = parts.drift
        self._built: dict[str, Layout] = {}
        self._localports = Localports(parts.vswitch, "namespace", request_resync)
        self._trusted = self._localports.trusted
        self._haproxies = Haproxies(parts.config, model.network_of, self._namespace_drifted)
        parts.drift.subscribe(self._namespace_drifted)

    def _namespace_drifted(self, namespace: str | None) -> None:
        if (network := namespace and model.network_of(namespace)) or namespace is None:
            self._localports.drifted(network)

    def resync(self) -> set[str]:
        names = {*netns.names(), *self._haproxies.resync()}
        return self._localports.resync().union(filter(None, map(model.network_of, names)))

    def provision(self, attachments: Sequence[Network]) -> Mapping[str, Provisioned | Exception]:
        failed: dict[str, Exception] = {}
        changes: dict[str, list[str]] = {network.id: [] for network in attachments}
        plugs: dict[str, End] = {}

        @contextlib.contextmanager
        def failing(*networks: str) -> Iterator[None]:
            try:
                yield
            except (Error, OSError) as error:
                failed.update(dict.fromkeys(networks, error))
                self._trusted.difference_update(networks)

        for network in attachments:
            with failing(network.id), self._drift.changing(model.namespace_of(network.id)):
                if plug := self._build(network, changes[network.id]):
                    plugs[network.id] = plug
        # The ports go first: ovn-controller then works on them while the haproxies start.
        with failing(*plugs):
            self._localports.plug(plugs.values(), changes)
        for network_id in plugs.keys() - failed.keys():
            with failing(network_id):
                if self._haproxies.start(model.namespace_of(network_id), scope=network_id):
                    changes[network_id].append("haproxy")
        for network_id in changes.keys() - failed.keys():
            with failing(network_id):
                namespace = model.namespace_of(network_id)
                self._haproxies.confirm(namespace)
                self._haproxies.set_guests(namespace, self._built[network_id].owners)
        return {
            network_id: failed.get(network_id) or Provisioned(self._built[network_id].entries, done)
            for network_id, done in changes.items()
        }

    def _build(self, network: Network, changes: list[str]) -> End | None:
        """Make the namespace match. Return its link, unless only the ports have changed."""
        built = self._built.get(network.id)
        layout = plan(network, built)
        before = built.owners if built else {}
        differing = dict(before.items() ^ layout.owners.items())
        lost = [ip for ip in differing if ip in before]
        if (
            built
            and network.id in self._trusted
            and (built.network.localport, built.cidrs) == (network.localport, layout.cidrs)
        ):
            neighbours = {ip: layout.owners[ip].mac for ip in differing if ip in layout.owners}
            wiring.build_namespace(network.id, neighbours, lost)
            self._built[network.id] = layout
            return None
        self._trusted.add(network.id)  # first, so that drift during the work is not forgotten
        localport = network.localport
        settings = (
            localport.mac,
            localport.mtu or DEFAULT_MTU,
            [cidr for cidr in localport.cidrs if cidr in layout.cidrs],
            self._localports.is_taken(wiring.usual_link_name(network.id), localport.name),
        )
        neighbours = {ip: owner.mac for ip, owner in layout.owners.items()}
        made = wiring.build_namespace(network.id, neighbours, lost, settings)
        self._built[network.id] = layout
        changes += made["changes"]
        return network, made["outer"], made["ifindex"]

    def ready(self, attachments: Collection[str]) -> set[str]:
        return self._localports.with_flows(attachments)

    def remove(self, *attachments: str) -> None:
        self._trusted.difference_update(attachments)
        names, unmarked = list(map(model.namespace_of, attachments)), []
        for network, name in zip(attachments, names, strict=True):
            self._drift.forget(name)
            # What Neutron's agent plugged in has no mark; a veth into the namespace proves it ours.
            if not self._built.pop(network, None) and (
                found := namespaces.describe_namespace(name)
            ):
                unmarked.append(found["outer"])
        self._haproxies.stop(*names)
        self._localports.unplug(attachments, unmarked)
        namespaces.remove_namespaces(names)

    def inspect(self, attachment: Network) -> list[Finding]:
        namespace = model.namespace_of(attachment.id)
        found = namespaces.describe_namespace(namespace)
        if not found:
            fault = f"{namespace} is missing, or has no veth pair"
        elif not found["up"] or found["mac"] != attachment.localport.mac:
            fault = f"the veth pair {found['outer']} is down, or lacks the localport's MAC"
        elif model.METADATA_IPV4 not in found["addresses"]:
            fault = f"{namespace} lacks the address {model.METADATA_IPV4}"
        elif any(
            found["neighbours"].get(ip) != owner.mac
            for ip, owner in plan(attachment).owners.items()
            if ":" not in ip
        ):
            fault = f"{namespace} lacks a guest's neighbour entry"
        else:
            fault = ""
        return [
            Finding("namespace", not fault, fault or f"{namespace} has its link and addresses"),
            *self._localports.inspect(attachment.id, attachment.localport.name),
            self._haproxies.inspect(namespace),
        ]
