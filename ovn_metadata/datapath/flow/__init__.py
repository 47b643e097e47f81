"""OVN's networks on br-meta, behind one haproxy."""

from typing import Any

from ovn_metadata.datapath import br_meta, on_ovn
from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Any]:
    from ovn_metadata.datapath.flow.driver import FlowDatapath

    return FlowDatapath(
        parts.config, parts.vswitch, parts.shared(br_meta.shared_switch), look_again
    )


DESCRIPTOR = Descriptor(
    on_ovn.networks_here,
    _driver,
    programs=("ovs-ofctl", "ss"),
    databases=("vswitch", "southbound"),
    namespace=br_meta.NAMESPACE,
    replaces=("namespace",),
    checks=br_meta.CHECKS,
)
