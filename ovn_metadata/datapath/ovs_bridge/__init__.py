"""Plain Open vSwitch bridges on br-meta, behind one haproxy."""

from ovn_metadata.config import Config
from ovn_metadata.datapath import br_meta
from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.source import Source
from ovn_metadata.errors import InputError
from ovn_metadata.model import Attachment


def _source(parts: Parts) -> tuple[Source, None]:
    from ovn_metadata.datapath.ovs_bridge.source import Interfaces

    source = Interfaces(parts.config, parts.vswitch, parts.instances, parts.wake)
    parts.on_instance_change.append(source.instance_files_changed)
    return source, None


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Attachment]:
    from ovn_metadata.datapath.ovs_bridge.driver import BridgeDatapath

    return BridgeDatapath(
        parts.config, parts.vswitch, parts.shared(br_meta.shared_switch), look_again
    )


def _check_options(config: Config) -> None:
    if not config.flow.bridges:
        raise InputError("[flow] bridges: empty, but the bridge datapath needs at least one")


DESCRIPTOR = Descriptor(
    _source,
    _driver,
    programs=("ovs-ofctl", "ss"),
    databases=("vswitch",),
    namespace=br_meta.NAMESPACE,
    check_options=_check_options,
    checks=br_meta.CHECKS,
)
