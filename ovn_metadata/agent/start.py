"""What comes before the service: the config, the locks and the helper."""

from __future__ import annotations

import gc
from collections.abc import Sequence

from oslo_config import cfg

from ovn_metadata.agent import logs, reloading, service
from ovn_metadata.config import reading
from ovn_metadata.errors import Error
from ovn_metadata.host import database_sockets, helper
from ovn_metadata.host.haproxy import haproxies
from ovn_metadata.system import agent_lock, descriptors


def prepare(argv: Sequence[str]) -> service.Agent:
    config = reloading.read(cfg.CONF, argv)  # oslo.privsep reads the global one
    logs.set_up(cfg.CONF)
    host_lock = agent_lock.hold_host()
    try:
        config.state.create()
    except OSError as error:
        raise Error(
            f"[DEFAULT] state_path: cannot use {error.filename}: {error.strerror}"
        ) from None
    agent_lock.hold(config.state.lock)
    (config.state.shared / "guests.jsonl").unlink(missing_ok=True)  # format 1 of the guest table
    descriptors.raise_limit()  # one for each haproxy
    gc.freeze()  # or the collector would write to the pages that a forked helper shares with us
    helper.start(config, reading.flags(cfg.CONF))
    haproxies.hold_ports(config)
    database_sockets.reach_through_helper()
    agent_lock.announce(host_lock, config.state.agent_control)
    return service.Agent(config, argv)
