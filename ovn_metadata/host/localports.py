"""Our own ports on Open vSwitch's bridges, and among them the networks' localports.

A port is ours if it has a mark: a key in its external ids, whose value says what it is for.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from ovn_metadata.errors import HostError
from ovn_metadata.host import openflow
from ovn_metadata.model import Finding, Network, is_uuid
from ovn_metadata.ovs.vswitch import Interface, Vswitch

IFINDEX = "ovn-metadata:ifindex"  # a link that is made again under its name stays dead in OVS
NEW_VETH = "veth"  # among a network's changes
COUNT_TRIES = 5  # a busy ovs-vswitchd must not make served networks look unserved

End = tuple[Network, str, int]  # with the name and the index of its localport's link


class Plug(NamedTuple):
    external_ids: Mapping[str, str]
    anew: bool = False  # a port of that name is to be replaced, as when its link was just created


def marked(vswitch: Vswitch, mark: str) -> list[tuple[str, Interface]]:
    """Return the ports that have a mark, each after its value."""
    return [(it.external_ids[mark], it) for it in vswitch.interfaces() if mark in it.external_ids]


def follow(vswitch: Vswitch, mark: str, on_drift: Callable[[str], object]) -> None:
    """Call `on_drift` with the mark's value whenever such a port is removed, downed or changed."""

    def is_intact(before: Interface, after: Interface) -> bool:
        return (
            (before.bridge, before.iface_id) == (after.bridge, after.iface_id)
            and before.external_ids[mark] == after.external_ids.get(mark)
            and before.ofport in (None, -1, after.ofport)
            and (before.is_down or not after.is_down)
        )

    def changed(pairs: list[tuple[Interface | None, Interface | None]]) -> None:
        for before, after in pairs:
            if before and mark in before.external_ids and not (after and is_intact(before, after)):
                on_drift(before.external_ids[mark])

    vswitch.subscribe(changed)


def refuse_if_foreign(vswitch: Vswitch, name: str, mark: str) -> None:
    if (found := vswitch.interface(name)) and mark not in found.external_ids:
        raise HostError(f"an Open vSwitch port named {name} exists, and is not ours")


def plug(
    vswitch: Vswitch, bridge: str, plugs: Mapping[str, Plug], *columns: Mapping[str, object]
) -> set[str]:
    """Make ports match, by name, and return those that did not.

    `columns` are those of a new Interface row, and then of its Port row.
    """
    dead, differing = [], {}
    for name, (ids, anew) in plugs.items():
        if found := vswitch.interface(name):
            is_remade = found.external_ids.get(IFINDEX) not in (None, ids.get(IFINDEX))
            if anew or is_remade or found.bridge != bridge or found.ofport == -1:
                dead.append(name)
            elif ids.items() <= found.external_ids.items():
                continue
        differing[name] = ids
    vswitch.unplug(dead, wait=True)
    vswitch.plug(bridge, differing, *columns)
    return set(differing)


class Localports:
    """The ports of the integration bridge whose mark `ovn-metadata:<datapath>` is a network."""

    def __init__(
        self, vswitch: Vswitch, datapath: str, request_resync: Callable[[str | None], None]
    ) -> None:
        self.trusted: set[str] = set()  # nothing has touched these networks since their set-up
        self._vswitch, self._mark = vswitch, f"ovn-metadata:{datapath}"
        self._request_resync = request_resync
        follow(vswitch, self._mark, self.drifted)

    def drifted(self, network: str | None) -> None:
        """Have a network set up again in full; with None, all of them."""
        self.trusted.difference_update(list(self.trusted) if network is None else [network])
        self._request_resync(network)

    def resync(self) -> set[str]:
        """Return the networks that have a port, and trust none."""
        self.trusted.clear()
        self._vswitch.wait_until_loaded()
        return {network for network, _ in marked(self._vswitch, self._mark) if is_uuid(network)}

    def is_taken(self, link: str, localport: str) -> bool:
        """Whether somebody else's OVS port has that name."""
        interface = self._vswitch.interface(link)
        return bool(interface and interface.iface_id != localport)

    def plug(self, links: Iterable[End], changes: Mapping[str, list[str]]) -> None:
        """Make these links their networks' only ports, and add to each network's `changes`."""
        plugs, networks = {}, {}
        for network, name, index in links:
            ids = {"iface-id": network.localport.name, self._mark: network.id, IFINDEX: str(index)}
            plugs[name], networks[name] = Plug(ids, NEW_VETH in changes[network.id]), network.id
        self._vswitch.unplug(self._names(set(networks.values())) - plugs.keys(), wait=True)
        for name in plug(self._vswitch, self._vswitch.integration_bridge, plugs):
            changes[networks[name]].append("OVS port")

    def unplug(self, networks: Collection[str], others: Iterable[str] = ()) -> None:
        """Remove networks' ports, and `others` that the caller has proved to be ours."""
        self._vswitch.unplug({*self._names(networks), *filter(self._vswitch.interface, others)})

    def _names(self, networks: Collection[str]) -> set[str]:
        ports = marked(self._vswitch, self._mark)
        return {port.name for network, port in ports if network in networks}

    def with_flows(self, networks: Collection[str]) -> set[str]:
        """Return the networks whose localport ovn-controller has connected.

        A localport never gets `up` or `ovn-installed`; its flow is the only sign.
        """
        bridge = self._vswitch.integration_bridge
        queries = {
            network: (bridge, 0, 0, ofport)
            for network, port in marked(self._vswitch, self._mark)
            if network in networks and (ofport := port.ofport or 0) > 0
        }
        for _ in range(COUNT_TRIES):
            if None not in (counts := openflow.count_flows(list(queries.values()))):
                return set(itertools.compress(queries, counts))
        raise HostError(f"cannot read the flows of {bridge}; is ovs-vswitchd running?")

    def inspect(self, network: str, localport: str) -> list[Finding]:
        bridge = self._vswitch.integration_bridge
        interface = dict(marked(self._vswitch, self._mark)).get(network)
        if not interface or (interface.bridge, interface.iface_id) != (bridge, localport):
            return [Finding("OVS port", False, f"no port on {bridge} has iface-id {localport}")]
        if not interface.ofport or interface.ofport < 0:
            return [Finding("OVS port", False, f"ovs-vswitchd has not opened {interface.name}")]
        try:
            connected = network in self.with_flows([network])
            detail = f"ovn-controller has {'a' if connected else 'no'} flow for {interface.name}"
        except HostError as error:
            connected, detail = False, str(error)
        return [
            Finding("OVS port", True, f"{interface.name} is port {interface.ofport} of {bridge}"),
            Finding("flows", connected, detail),
        ]
