"""`explain` on the tap datapath."""

from types import MappingProxyType

from ovn_metadata.diagnosis.datapath import Diagnosis, not_plugged_in
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.host.kernel import netlink
from ovn_metadata.source.links.plan import tap_mac
from ovn_metadata.store.instance import Instance, Nic


class TapDiagnosis(Diagnosis):
    libvirt_types = ("network", "bridge", "ethernet")
    next_steps = MappingProxyType({"tap link": "bring the tap up, and start the guest on it"})

    def unplugged(self, instance: Instance, nic: Nic) -> Verdict | None:
        if nic.port or nic.macvtap:
            return None
        with netlink.Socket() as route:
            taps = [link for link in route.links() if link.kind == "tun"]
        fitting = [
            tap.name
            for tap in taps
            if (tap.name == nic.tap if nic.tap else tap.mac == tap_mac(nic.mac))
        ]
        if not self.is_on and (fitting or nic.tap):
            detail = f"it is on the tap {[*fitting, nic.tap][0]}, and the agent does not serve taps"
            return fault("binding", detail, "add 'tap' to [metadata] datapaths")
        if not self.is_on:
            return None
        if nic.tap:
            step = f"start the guest, on a tap named {nic.tap}"
        elif self.config.libvirt_uri:
            step = "give the file a 'domain', or the NIC a 'tap' if libvirt does not run the guest"
        else:
            step = f"start the guest; its tap needs the MAC {tap_mac(nic.mac)}, or the NIC a 'tap'"
        return not_plugged_in(instance, nic, step)
