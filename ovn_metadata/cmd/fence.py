"""Keep the taps that libvirt makes from asking the network for metadata, with no agent.

The agent does this as it starts. The unit runs this command if the agent fails, so that a mistake
in the config leaves no autostarted guest to a stranger. It therefore reads no config, and acts only
if an agent with the state in /var/lib/ovn-metadata has served taps. 'cleanup' undoes it.
"""

from __future__ import annotations

import argparse

from ovn_metadata.datapath.redirect import fence, link_types
from ovn_metadata.installation import layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(args: argparse.Namespace) -> int:
    if (marker := layout.STATE / "ovn-metadata/tap-fence").is_file():
        fence.load(link_types.TAP, fence.remembered(marker))
    return 0
