"""A namespace, a veth pair and a haproxy for each network."""

from typing import Any

from ovn_metadata.datapath import on_ovn
from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Any]:
    from ovn_metadata.datapath.namespace.driver import NamespaceDatapath

    return NamespaceDatapath(parts.config, parts.vswitch, parts.drift, look_again)


DESCRIPTOR = Descriptor(
    on_ovn.networks_here, _driver, programs=("ovs-ofctl", "ss"), databases=("vswitch", "southbound")
)
