"""The host work of the macvtap datapath, which is all shared."""

from ovn_metadata.datapath.redirect import link_types
from ovn_metadata.datapath.redirect.driver import RedirectDatapath


class MacvtapDatapath(RedirectDatapath):
    link_type = link_types.MACVTAP
