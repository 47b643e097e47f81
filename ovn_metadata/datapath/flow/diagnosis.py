"""`explain` on the flow datapath."""

from ovn_metadata.datapath.on_ovn.diagnosis import OvnDiagnosis


class FlowDiagnosis(OvnDiagnosis):
    def next_hops(self) -> tuple[str, ...]:
        return self.config.flow.next_hops


DIAGNOSIS = FlowDiagnosis
