"""Plugs links of ours into the integration bridge as networks' localports."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.errors import HostError
from ovn_metadata.host import openflow
from ovn_metadata.model import Finding, is_uuid
from ovn_metadata.ovs.vswitch import Interface, Vswitch

IFINDEX = "ovn-metadata:ifindex"
COUNT_TRIES = 5  # a busy ovs-vswitchd must not make served networks look unserved


class Plug(NamedTuple):
    link: str
    ifindex: int
    localport: str
    is_new: bool  # the link was just created


class Localports:
    """The OVS ports that have a network's id under the key `ovn-metadata:<datapath>`."""

    def __init__(self, vswitch: Vswitch, datapath: str, on_drift: Callable[[str], None]) -> None:
        self._vswitch, self._mark, self._on_drift = vswitch, f"ovn-metadata:{datapath}", on_drift
        self._links: dict[str, frozenset[str]] = {}  # by network
        self._with_flows: dict[str, tuple[str, int | None]] = {}  # by network: row and ofport
        vswitch.subscribe(self._follow)

    def resync(self) -> set[str]:
        """Return the networks that have a port."""
        self._vswitch.wait_until_loaded()
        self._with_flows.clear()
        return {
            network
            for interface in self._vswitch.interfaces()
            if is_uuid(network := interface.external_ids.get(self._mark, ""))
        }

    def is_taken(self, link: str, localport: str) -> bool:
        """Whether somebody else's OVS port has that name."""
        interface = self._vswitch.interface(link)
        return bool(interface and interface.iface_id != localport)

    def plug(self, plugs: Mapping[str, Plug]) -> set[str]:
        """Make each network's port match, and return the networks whose port did not."""
        bridge = self._vswitch.integration_bridge
        dead: set[str] = set()
        wanted = {}
        for network, plug in plugs.items():
            ids = {"iface-id": plug.localport, self._mark: network, IFINDEX: str(plug.ifindex)}
            dead |= self._links.get(network, frozenset()) - {plug.link}
            found = self._vswitch.interface(plug.link)
            if found and (plug.is_new or is_dead(found, bridge, plug.ifindex)):
                dead.add(plug.link)
            elif found and ids.items() <= found.external_ids.items():
                continue
            wanted[network] = ids
            self._with_flows.pop(network, None)
        self._vswitch.unplug(dead, wait=True)
        self._vswitch.plug(bridge, {plugs[network].link: ids for network, ids in wanted.items()})
        return set(wanted)

    def unplug(self, networks: Collection[str], unmarked: Iterable[str] = ()) -> None:
        """Remove networks' ports. `unmarked` are links that the caller has proved to be ours."""
        names = set(filter(self._vswitch.interface, unmarked))
        for network in networks:
            self._with_flows.pop(network, None)
            names.update(self._links.get(network, ()))
        self._vswitch.unplug(names)

    def with_flows(self, networks: Collection[str]) -> set[str]:
        """Return the networks whose localport ovn-controller has connected.

        A localport never gets `up` or `ovn-installed`; its flow is the only sign.
        """
        current = {
            network: (interface.uuid, interface.ofport)
            for network in networks
            if (interface := self._interface(network)) and (interface.ofport or 0) > 0
        }
        unknown = [each for each in current if self._with_flows.get(each) != current[each]]
        counts = self._count_flows([current[network][1] or 0 for network in unknown])
        for network in itertools.compress(unknown, counts):
            self._with_flows[network] = current[network]
        return {network for network in current if self._with_flows.get(network) == current[network]}

    def _count_flows(self, ofports: Sequence[int]) -> Sequence[int]:
        """Return the number of flows that take packets from each port."""
        bridge, queries = self._vswitch.integration_bridge, [(0, 0, port) for port in ofports]
        for _ in range(COUNT_TRIES):
            if (counts := openflow.count_flows(bridge, queries) if queries else ()) is not None:
                return counts
        raise HostError(f"cannot read the flows of {bridge}; is ovs-vswitchd running?")

    def inspect(self, network: str, localport: str) -> list[Finding]:
        bridge, interface = self._vswitch.integration_bridge, self._interface(network)
        if not interface or (interface.bridge, interface.iface_id) != (bridge, localport):
            return [Finding("OVS port", False, f"no port on {bridge} has iface-id {localport}")]
        if not interface.ofport or interface.ofport < 0:
            return [Finding("OVS port", False, f"ovs-vswitchd has not opened {interface.name}")]
        try:
            connected = any(self._count_flows([interface.ofport]))
            detail = f"ovn-controller has {'a' if connected else 'no'} flow for {interface.name}"
        except HostError as error:
            connected, detail = False, str(error)
        return [
            Finding("OVS port", True, f"{interface.name} is port {interface.ofport} of {bridge}"),
            Finding("flows", connected, detail),
        ]

    def _interface(self, network: str) -> Interface | None:
        return next(filter(None, map(self._vswitch.interface, self._links.get(network, ()))), None)

    def _follow(self, changed: list[tuple[Interface | None, Interface | None]]) -> None:
        for before, _ in changed:
            if before and (network := before.external_ids.get(self._mark)):
                if remaining := self._links.get(network, frozenset()) - {before.name}:
                    self._links[network] = remaining
                else:
                    self._links.pop(network, None)
        for before, after in changed:
            if after and (network := after.external_ids.get(self._mark)):
                self._links[network] = self._links.get(network, frozenset()) | {after.name}
            if (
                before
                and (network := before.external_ids.get(self._mark))
                and not (after and is_intact(before, after, self._mark))
            ):
                self._on_drift(network)


def is_dead(port: Interface, bridge: str, ifindex: int) -> bool:
    """Whether a port must be plugged in anew. A link made again under its name stays dead."""
    return (
        port.bridge != bridge
        or port.ofport == -1
        or port.external_ids.get(IFINDEX, str(ifindex)) != str(ifindex)
    )


def is_intact(before: Interface, after: Interface, mark: str) -> bool:
    """Whether a change leaves a port of ours working. One that never opened counts as intact."""
    if after.is_down and not before.is_down:
        return False
    return (before.bridge, before.iface_id, before.external_ids[mark]) == (
        after.bridge,
        after.iface_id,
        after.external_ids.get(mark),
    ) and (before.ofport in (None, -1) or before.ofport == after.ofport)
