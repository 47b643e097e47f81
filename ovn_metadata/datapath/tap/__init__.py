"""Guests on tap devices: on a Linux bridge, on libvirt's NAT network, or routed."""

from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.descriptor import Descriptor
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.source import Source
from ovn_metadata.model import Attachment


def _source(parts: Parts) -> tuple[Source, None]:
    from ovn_metadata.datapath.redirect import link_types
    from ovn_metadata.datapath.redirect.source import Links
    from ovn_metadata.datapath.tap import source

    return Links(parts, link_types.TAP, source.claim), None


def _driver(parts: Parts, look_again: LookAgain) -> Datapath[Attachment]:
    from ovn_metadata.datapath.tap.driver import TapDatapath

    return TapDatapath(parts.config, parts.drift, look_again)


DESCRIPTOR = Descriptor(_source, _driver, ("nft", "ss"), namespace="ovn-metadata-tap")
