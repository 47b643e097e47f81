"""ovn-metadata-agent: the service, in the foreground."""

from __future__ import annotations

import gc
import sys
from collections.abc import Sequence
from typing import Any

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight, service
from ovn_metadata.config import Config, reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.host import haproxy, helper
from ovn_metadata.system import agent_lock, descriptors


def _configure(conf: Any, argv: Sequence[str]) -> Config:
    logs.register_options(conf)
    config = reading.build(reading.parse(conf, argv))
    preflight.check(config)
    logs.set_up(conf)
    return config


def _prepare(argv: Sequence[str]) -> service.Agent:
    config = _configure(cfg.CONF, argv)  # oslo.privsep reads the global one
    try:
        config.state.create()
    except OSError as error:
        raise InputError(
            f"[DEFAULT] state_path: cannot use {error.filename}: {error.strerror}"
        ) from None
    agent_lock.hold(config.state.lock)
    descriptors.raise_limit()  # one for each haproxy
    gc.freeze()  # or the collector would write to the pages that a forked helper shares with us
    helper.start(config, reading.flags(cfg.CONF))
    haproxy.hold_ports(config)
    return service.Agent(config, reload=lambda: _configure(cfg.ConfigOpts(), argv))


def main(argv: Sequence[str] | None = None) -> int:
    try:
        agent = _prepare(sys.argv[1:] if argv is None else argv)
    except (Error, OSError) as error:
        print(f"ovn-metadata-agent: {error}", file=sys.stderr)
        return InputError.exit_status
    agent.run(cfg.CONF)
    return 0


if __name__ == "__main__":
    sys.exit(main())
