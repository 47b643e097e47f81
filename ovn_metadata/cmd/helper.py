"""ovn-metadata-helper: the privileged helper, which the agent starts through sudo and rootwrap.

It is oslo.privsep's own program, but reads config files as the agent does. A file that it cannot
parse is not quoted, for the caller may not be allowed to read it.
"""

from __future__ import annotations

import sys

from oslo_config import cfg
from oslo_log import log
from oslo_privsep import daemon

from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.host import helper

# Its log goes to the agent. Root must not create the agent's log file, nor follow a link there.
_NO_LOG_OF_ITS_OWN = {
    **dict.fromkeys(["log_file", "log_dir", "log_config_append"]),
    **dict.fromkeys(["use_journal", "use_syslog", "publish_errors"], False),
}


def main() -> int:
    log.register_options(cfg.CONF)
    for name, value in _NO_LOG_OF_ITS_OWN.items():
        cfg.CONF.set_override(name, value)
    cfg.CONF.set_default("thread_pool_size", 8, helper.SECTION)  # some calls wait
    try:
        with reading.one_line_errors():
            daemon.helper_main()
    except Error as error:
        print(f"ovn-metadata-helper: {error}", file=sys.stderr)
        return error.exit_status
    return 0


if __name__ == "__main__":
    sys.exit(main())
