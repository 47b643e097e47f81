"""ovn-metadata-helper: the privileged helper, which the agent starts through sudo and rootwrap.

It is oslo.privsep's own program, which is given no config file: that could name a log file for
root to write, or further capabilities to keep.
"""

from __future__ import annotations

import os
import sys

from oslo_config import cfg
from oslo_privsep import daemon

from ovn_metadata.config import selection
from ovn_metadata.errors import Error
from ovn_metadata.host import helper, helper_config, registration


def main() -> int:
    # oslo.privsep ends the command with its own two flags.
    config_flags, sys.argv[1:] = sys.argv[1:-4], sys.argv[-4:]
    caller = int(os.environ.get("SUDO_UID", 0))
    try:
        if config_flags:
            helper.adopt(helper_config.read(selection.named(config_flags), caller))
        else:  # it replaces a helper that has ended
            helper.adopt(registration.registered_settings(caller))
    except Error as error:
        print(f"ovn-metadata-helper: {error}", file=sys.stderr)
        return error.exit_status
    cfg.CONF.set_default("thread_pool_size", 16, helper.SECTION)  # some calls wait
    daemon.helper_main()
    return 0


if __name__ == "__main__":
    sys.exit(main())
