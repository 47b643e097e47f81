"""A namespace, a veth pair and a haproxy for each network."""

from ovn_metadata.datapath import on_ovn
from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.model import Network


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Network]:
    from ovn_metadata.datapath.namespace.driver import NamespaceDatapath

    return NamespaceDatapath(parts.config, parts.vswitch, parts.drift, look_again)


DESCRIPTOR = Descriptor(
    on_ovn.networks_here, _driver, programs=("ovs-ofctl", "ss"), databases=("vswitch", "southbound")
)
