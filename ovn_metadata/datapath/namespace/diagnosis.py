"""`explain` on the namespace datapath."""

from ovn_metadata.datapath.on_ovn.diagnosis import OvnDiagnosis

DIAGNOSIS = OvnDiagnosis
