"""`explain` on the macvtap datapath."""

from types import MappingProxyType

from ovn_metadata.diagnosis.datapath import Diagnosis, not_plugged_in
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.store.instance import Instance, Nic


class MacvtapDiagnosis(Diagnosis):
    libvirt_types = ("direct",)
    next_steps = MappingProxyType({"macvtap link": "bring the link and its lower link up"})

    def unplugged(self, instance: Instance, nic: Nic) -> Verdict | None:
        if not nic.macvtap:
            return None
        if not self.is_on:
            detail = "it is a macvtap NIC, and the agent does not serve those"
            return fault("binding", detail, "add 'macvtap' to [metadata] datapaths")
        return not_plugged_in(instance, nic, f"run 'ovn-metadata macvtap up {instance.id}'")
