"""OVN's networks on br-meta: a veth pair for each network, and one haproxy for all.

A guest is known by its network and MAC. That is proof because replies go only to that MAC, which
OVN delivers only to the port that owns it.
"""

from __future__ import annotations

import functools
import ipaddress
from collections.abc import Collection, Mapping, Sequence

from ovn_metadata import model
from ovn_metadata.datapath.base import Provisioned, RequestResync
from ovn_metadata.datapath.br_meta import veths
from ovn_metadata.datapath.br_meta.bridge import MARK
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, OvnPort
from ovn_metadata.datapath.br_meta.switch import COMMON, Entries, Groups, MetaSwitch, Nic, Plan
from ovn_metadata.datapath.br_meta.veths import pair_of
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import HostError
from ovn_metadata.host import localports
from ovn_metadata.host.localports import IFINDEX, NEW_VETH, Localports, Plug
from ovn_metadata.model import Finding, Network, Port


def _addresses(network: Network) -> set[str]:
    return {address.ip for port in network.ports for address in port.addresses}


def _free_hops(network: Network, next_hops: Sequence[str]) -> list[str]:
    """Return the configured next hops, less those that are a guest's own address here."""
    taken = _addresses(network) if next_hops else set()
    return [ip for ip in next_hops if ip not in taken]


def plan(network: Network, link: int, next_hops: Sequence[str]) -> Plan:
    """Return a network's NICs and their flows. `link` is the ofport of its veth on br-meta."""
    hops = _free_hops(network, next_hops)
    # OVN answers ARP for the localport's addresses itself, but newer releases only if broadcast.
    own = [ipaddress.ip_interface(cidr) for cidr in network.localport.cidrs if ":" not in cidr]
    subnets = {str(address.ip): address.network for address in own}

    def groups(port: Port, mac: str, key: int) -> Groups:
        ips = tuple(ip for ip, owner in port.addresses if owner == mac and ":" not in ip)
        parsed = list(map(ipaddress.IPv4Address, ips))
        near = [hop for hop, subnet in subnets.items() if any(ip in subnet for ip in parsed)]
        return {BRIDGE: OvnPort(key, link, mac, network.localport.mac, ips, (*near, *hops))}

    nics = [
        Nic(port, mac, functools.partial(groups, port, mac))
        for port in network.ports
        for mac in port.macs
    ]
    return Plan(network, pair_of(network.id).meta_end, nics, {})


class FlowDatapath:
    """The `Datapath` for `flow`."""

    batch_size = 256  # ovs-vswitchd looks at all its ports for each transaction

    def __init__(self, parts: Parts, request_resync: RequestResync) -> None:
        self._next_hops, self._vswitch = parts.config.flow.next_hops, parts.vswitch
        self._switch = parts.shared(MetaSwitch)
        self._served: dict[str, tuple[Network, Entries]] = {}
        self._localports = Localports(parts.vswitch, "flow", request_resync)
        localports.follow(parts.vswitch, MARK, self._localports.drifted)

    def resync(self) -> set[str]:
        found = self._localports.resync() | veths.networks()
        found.update(use for use, _ in self._switch.bridge.links() if model.is_uuid(use))
        return self._switch.resync(model.is_uuid, found)

    def provision(self, attachments: Sequence[Network]) -> Mapping[str, Provisioned | Exception]:
        changes: dict[str, list[str]] = {network.id: [] for network in attachments}
        served = {each: self._served.pop(each) for each in changes.keys() & self._served.keys()}
        intact = changes.keys() & self._localports.trusted
        self._localports.trusted.update(changes)  # first, so that drift meanwhile is not forgotten
        common = self._switch.enter(changes, self._localports.drifted)
        changes[attachments[0].id] += common
        failed, plans = self._plug(attachments, changes), []
        for network in attachments:
            link = self._vswitch.interface(name := pair_of(network.id).meta_end)
            if link and (ofport := link.ofport or 0) > 0 and network.id not in failed:
                is_intact = network.id in intact and not (common or changes[network.id])
                before = served.get(network.id, ()) if is_intact else ()
                plans.append(self._plan(network, ofport, *before))
            else:
                failed.setdefault(network.id, HostError(f"ovs-vswitchd cannot open {name}"))
        results = self._switch.serve(plans, changes)
        for network in attachments:
            if (result := results.get(network.id)) and not result.failure:
                self._served[network.id] = network, result.entries
        return {**failed, **results}

    def _plan(
        self, network: Network, link: int, was: Network | None = None, served: Entries | None = None
    ) -> Plan:
        """Plan for the new ports alone, if they are all that has changed since it was served."""
        added = model.added_ports(was, network)
        if added and _addresses(added).isdisjoint(self._next_hops):
            return plan(added, link, _free_hops(network, self._next_hops))._replace(served=served)
        return plan(network, link, self._next_hops)

    def _plug(
        self, networks: Sequence[Network], changes: dict[str, list[str]]
    ) -> dict[str, Exception]:
        """Make each network's veth pair and its two OVS ports match. Return the failures."""
        failed: dict[str, Exception] = {}
        ovn_ends, meta_ends = [], {}
        for network, made in zip(networks, veths.change_veths(list(changes)), strict=True):
            ovn_end, meta_end, _ = pair_of(network.id)
            if not made:
                failed[network.id] = HostError(
                    f"the link name {ovn_end} or {meta_end} is somebody else's"
                )
                continue
            changes[network.id] += made["changes"]
            ovn_index, meta_index = made["indices"]
            ovn_ends.append((network, ovn_end, ovn_index))
            found = self._vswitch.interface(meta_end)
            is_unmarked = bool(found and found.external_ids.get(MARK) != network.id)
            ids = {MARK: network.id, IFINDEX: str(meta_index)}
            meta_ends[meta_end] = Plug(ids, anew=NEW_VETH in made["changes"] or is_unmarked)
        # br-int goes first: ovn-controller then works on its flows while we work on ours.
        self._localports.plug(ovn_ends, changes)
        for name in self._switch.bridge.plug(meta_ends):
            changes[meta_ends[name].external_ids[MARK]].append(f"port on {BRIDGE}")
        self._vswitch.wait_until_opened(meta_ends)
        return failed

    def ready(self, attachments: Collection[str]) -> set[str]:
        is_listening = self._switch.bridge.is_listening
        return self._localports.with_flows(attachments) if is_listening else set()

    def remove(self, *attachments: str) -> None:
        self._localports.trusted.difference_update(attachments)
        if links := {each: pair_of(each).meta_end for each in attachments if each != COMMON}:
            for network in links:
                self._served.pop(network, None)
            self._switch.release(links)
            ours = [it.name for use, it in self._switch.bridge.links() if use in links]
            self._localports.unplug(links, ours)
            veths.change_veths(remove=list(links))
        self._switch.leave()

    def inspect(self, attachment: Network) -> list[Finding]:
        link = self._switch.bridge.ofport(name := pair_of(attachment.id).meta_end)
        wanted = plan(attachment, link, self._next_hops) if link else None
        findings = self._localports.inspect(attachment.id, attachment.localport.name)
        return findings + self._switch.inspect([name], wanted)
