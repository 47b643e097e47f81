"""The host work of the tap datapath, which is all shared."""

from ovn_metadata.datapath.redirect import link_types
from ovn_metadata.datapath.redirect.driver import RedirectDatapath


class TapDatapath(RedirectDatapath):
    link_type = link_types.TAP
