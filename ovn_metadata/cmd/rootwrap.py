"""ovn-metadata-rootwrap: oslo.rootwrap, under a name of ours for the sudoers line.

That line ends in `*`, which many releases of sudo-rs take literally. So the agent passes just that,
and sends the arguments that it stands for on standard input, each ended by a NUL.
"""

import os
import sys

from oslo_rootwrap import cmd

MAX_ARGUMENTS_BYTES = 65536


def main() -> None:
    if sys.argv[3:] == ["*"]:
        sys.argv[3:] = os.fsdecode(sys.stdin.buffer.read(MAX_ARGUMENTS_BYTES)).split("\0")[:-1]
    cmd.main()
