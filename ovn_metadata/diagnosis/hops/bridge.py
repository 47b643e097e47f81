"""`explain` on the bridge datapath."""

from ovn_metadata.diagnosis.datapath import Diagnosis
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.ovs.vswitch import Interface


class BridgeDiagnosis(Diagnosis):
    libvirt_types = ("openvswitch",)

    def stray(self, interface: Interface) -> Verdict:
        where = f"{interface.name} is on bridge {interface.bridge}"
        if not self.is_on or interface.bridge not in self.config.flow.bridges:
            return fault(
                "binding",
                f"{where}, which the agent does not serve",
                "add the bridge to [flow] bridges, and 'bridge' to [metadata] datapaths",
            )
        return fault(
            "binding",
            f"{where}, but is not taken for a guest's port",
            "check that its device exists, and its external_ids iface-id, attached-mac and vm-id",
        )
