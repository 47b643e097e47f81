"""Gathers the bindings that count here into networks. A change costs work for its rows alone."""

from __future__ import annotations

import collections
import dataclasses
import operator
from collections.abc import Callable, Mapping

from ovn_metadata.model import Attachment, Port, Unservable
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES, Binding
from ovn_metadata.source.ovn import networks
from ovn_metadata.source.ovn.last_bindings import LocalBinding

# The id and project of the instance whose file names a port, or why the port has to wait.
FromFile = tuple[str, str] | str | None


class Claims:
    """One network's ports, each without the MACs and IPs that another claims too.

    Guessing an owner could leak. A port that a change does not concern stays the same object.
    """

    def __init__(self) -> None:
        self._claimed: dict[str, Port] = {}  # by row
        self._owned: dict[str, Port] = {}
        self._claimants: dict[str, set[str]] = {}  # rows, by MAC or IP

    def put(self, row: str, port: Port | None) -> None:
        before = _claims(self._claimed.pop(row, None))
        self._owned.pop(row, None)
        concerned = set()
        if port:
            self._claimed[row] = port
            concerned.add(row)
        for claim in before ^ _claims(port):
            rivals = self._claimants.pop(claim, set()) - {row}
            if len(rivals) == 1:  # a dispute begins or ends
                concerned |= rivals
            if claimants := rivals if claim in before else rivals | {row}:
                self._claimants[claim] = claimants
        for each in concerned:
            claimed = self._claimed[each]
            shared = {claim for claim in _claims(claimed) if len(self._claimants[claim]) > 1}
            self._owned[each] = _without(claimed, shared) if shared else claimed

    def ports(self) -> tuple[Port, ...]:
        return tuple(sorted(self._owned.values(), key=operator.attrgetter("name")))


def _claims(port: Port | None) -> set[str]:
    return {*port.macs, *(ip for ip, _ in port.addresses)} if port else set()


def _without(port: Port, shared: set[str]) -> Port:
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


class _Members:
    """The rows of one network."""

    def __init__(self) -> None:
        self.claims = Claims()
        self.localports: dict[str, Binding] = {}
        self.guests_by_datapath: collections.Counter[str] = collections.Counter()

    def add(self, row: str, present: LocalBinding, from_file: FromFile) -> None:
        binding = present.binding
        if binding.type in GUEST_TYPES:
            self.claims.put(row, networks.port_of(binding, present.plug_id, from_file))
            self.guests_by_datapath[binding.datapath] += 1
        else:
            self.localports[row] = binding

    def remove(self, row: str, present: LocalBinding) -> None:
        if not self.localports.pop(row, None):
            self.claims.put(row, None)
            self.guests_by_datapath -= collections.Counter([present.binding.datapath])

    def attachment(self, network: str) -> Attachment | None:
        ports, datapaths = self.claims.ports(), self.guests_by_datapath
        if not ports:
            return None
        if len(datapaths) > 1:
            return Unservable(network, ports, "two logical switches have this id in their name")
        localports = [each for each in self.localports.values() if each.datapath in datapaths]
        return networks.network_of(network, ports, localports)


class BindingIndex:
    """The local bindings by network. `from_file` finds the instance of a plain OVN port."""

    def __init__(self, from_file: Callable[[str], FromFile]) -> None:
        self._from_file = from_file
        self._rows: dict[str, tuple[LocalBinding, FromFile]] = {}
        self._networks: dict[str, _Members] = collections.defaultdict(_Members)

    def update(self, rows: Mapping[str, LocalBinding | None]) -> dict[str, Attachment | None]:
        """Take in rows that may have changed or gone. Return the attachments of those that did."""
        changed = set()
        for row, present in rows.items():
            before, after = self._rows.get(row), present and (present, self._instance(present))
            if before == after:
                continue
            if before:
                changed.add(before[0].network)
                self._networks[before[0].network].remove(row, self._rows.pop(row)[0])
            if after:
                changed.add(after[0].network)
                self._networks[after[0].network].add(row, *after)
                self._rows[row] = after
        attachments = {network: self._networks[network].attachment(network) for network in changed}
        for network, attachment in attachments.items():
            if not attachment and not self._networks[network].localports:
                del self._networks[network]
        return attachments

    def _instance(self, present: LocalBinding) -> FromFile:
        binding = present.binding
        return present.why_pending or (None if binding.device_id else self._from_file(binding.name))
