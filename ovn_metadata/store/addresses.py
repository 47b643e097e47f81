"""The guests' addresses, as commands print them. None is the host's or another guest's.

A file, an OVN port or a lease of libvirt's confirms an address. On a tap, the address that a boot
report came from is only the guest's claim.
"""

from __future__ import annotations

import contextlib
import ipaddress
import json
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from ovn_metadata.errors import Error
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.records import Boot, Records

LEASES = Path("/var/lib/libvirt/dnsmasq")  # where libvirt's own NSS module reads them


class Addresses:
    """The boot reports and addresses of these instances, which must be all that there are."""

    def __init__(self, records: Records, instances: Sequence[Instance]) -> None:
        self.boots: dict[str, Boot] = {}  # by instance id
        self.problems: dict[str, str] = {}  # why a report cannot be read
        for instance in instances:
            try:
                if boot := records.boot(instance):
                    self.boots[instance.id] = boot
            except Error as error:
                self.problems[instance.id] = str(error)
        self._leases, self._of_host = _leases(), _host_addresses()
        # A stopped domain holds no address. Of a guest that is not libvirt's, we cannot tell.
        active = [each for each in instances if each.is_running or not each.domain_id]
        active = [each for each in active if each.domain_id or not each.refusal]
        self._active = {each.id for each in active}
        self._holders = Counter(address for each in active for address in self._given(each))
        self._claimants = Counter(self.boots[id].address for id in self._active & self.boots.keys())

    def _given(self, instance: Instance) -> list[str]:
        """Return an instance's confirmed addresses, shared ones too; the reported one first."""
        typed = [each for nic in instance.nics for each in nic.addresses]
        typed += [each for nic in instance.nics for vlan in nic.vlans for each in vlan.addresses]
        found = [address.partition("/")[0] for address in typed]
        found += [address for nic in instance.nics for address in self._leases.get(nic.mac, ())]
        if (boot := self.boots.get(instance.id)) and (boot.is_confirmed or boot.address in found):
            found.insert(0, boot.address)
        return list(filter(_is_usable, dict.fromkeys(found)))

    def confirmed(self, instance: Instance) -> list[str]:
        """Return the addresses that its file, its port or libvirt's lease gives an instance."""
        own = instance.id in self._active
        given = self._given(instance)
        return [each for each in given if each not in self._of_host and self._holders[each] == own]

    def of(self, instance: Instance) -> list[str]:
        """Return the confirmed addresses, or with none, the one that the guest reported from."""
        boot = self.boots.get(instance.id)
        if (found := self.confirmed(instance)) or not (boot and _is_usable(boot.address)):
            return found
        is_taken = (
            boot.address in self._of_host
            or self._holders[boot.address]
            or self._claimants[boot.address] > (instance.id in self._active)
            or self._active.intersection(boot.shared_with)
        )
        return [] if is_taken else [boot.address]


def _is_usable(address: str) -> bool:
    """Return whether ssh can be given this. A link-local address lacks its interface."""
    return bool(address) and not ipaddress.ip_address(address).is_link_local


def _leases() -> dict[str, list[str]]:
    """Return what libvirt's DHCP servers have leased to each MAC, the newest first."""
    leases = []
    for path in LEASES.glob("*.status"):
        with contextlib.suppress(OSError, ValueError):  # it is empty until the first lease
            leases += json.loads(path.read_bytes())
    found = defaultdict(list)
    for lease in sorted(leases, key=lambda each: -each.get("expiry-time", 0)):
        if not 0 < lease.get("expiry-time", 0) < time.time():  # 0 is for ever
            found[lease.get("mac-address", "")].append(lease.get("ip-address", ""))
    return {mac: addresses for mac, addresses in found.items() if mac}


def _host_addresses() -> set[str]:
    import pyroute2  # slow to import, and most commands do not need it

    with pyroute2.IPRoute() as kernel:
        return {each.get("local") or each.get("address") for each in kernel.get_addr()}
