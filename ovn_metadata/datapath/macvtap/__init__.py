"""Guests on macvtap links, and the life of those links."""

from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.source import Source
from ovn_metadata.model import Attachment


def _source(parts: Parts) -> tuple[Source, None]:
    from ovn_metadata.datapath.macvtap import source
    from ovn_metadata.datapath.redirect import link_types
    from ovn_metadata.datapath.redirect.source import Links

    return Links(parts, link_types.MACVTAP, source.claim), None


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Attachment]:
    from ovn_metadata.datapath.macvtap.driver import MacvtapDatapath

    return MacvtapDatapath(parts.config, parts.drift, look_again)


DESCRIPTOR = Descriptor(_source, _driver, ("nft", "ss"), namespace="ovn-metadata-macvtap")
