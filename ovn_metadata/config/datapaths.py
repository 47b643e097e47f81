"""The names in [metadata] datapaths. Each is a pair of a source and a mechanism."""

from typing import NamedTuple


class Pair(NamedTuple):
    source: str  # says who is plugged in: a module of source/
    mechanism: str  # carries a request and proves its origin: a folder of datapath/
    namespace: str = ""  # that of its one haproxy; empty if each network has its own


DATAPATHS = {
    "namespace": Pair("ovn", "namespace"),
    "flow": Pair("ovn", "br_meta", "ovn-metadata-flow"),
    "bridge": Pair("ovs_ports", "br_meta", "ovn-metadata-flow"),
    "macvtap": Pair("links", "redirect", "ovn-metadata-macvtap"),
    "tap": Pair("links", "redirect", "ovn-metadata-tap"),
}
DATABASES = {"ovn": ("vswitch", "southbound"), "ovs_ports": ("vswitch",), "links": ()}  # by source
PROGRAMS = {  # by mechanism, besides haproxy
    "namespace": ("ovs-ofctl",),
    "br_meta": ("ovs-ofctl",),
    "redirect": ("nft",),
}
