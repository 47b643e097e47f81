"""Guests on macvtap links, and the life of those links."""

from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.source import Source
from ovn_metadata.model import Attachment


def _source(parts: Parts) -> tuple[Source, None]:
    from ovn_metadata.datapath.macvtap.source import FirstMacs, Macvtaps

    source = Macvtaps(parts.instances, FirstMacs(parts.config.state.first_macs), parts.wake)
    parts.on_instance_change.append(source.instance_files_changed)
    parts.at_start.append(source.start)
    return source, None


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Attachment]:
    from ovn_metadata.datapath.macvtap.driver import MacvtapDatapath

    return MacvtapDatapath(parts.config, parts.drift, look_again)


DESCRIPTOR = Descriptor(_source, _driver, ("nft", "ss", "tc"), namespace="ovn-metadata-macvtap")
