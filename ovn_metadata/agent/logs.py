"""Sets up oslo.log."""

from __future__ import annotations

import configparser
from typing import Any

from oslo_log import log
from ovsdbapp.backend.ovs_idl import vlog

import ovn_metadata
from ovn_metadata.errors import InputError

# They announce each start at length; oslo.service even with a warning.
_QUIET = [
    "oslo_service=ERROR",
    "oslo.privsep=WARN",
    "oslo_privsep=WARN",
    "pyroute2=WARN",
    "asyncio=WARN",
]


def register_options(conf: Any) -> None:
    log.register_options(conf)
    log.set_defaults(default_log_levels=[*log.get_default_log_levels(), *_QUIET])


def set_up(conf: Any) -> None:
    """Start logging as the ConfigOpts `conf` says, or change to that."""
    try:
        log.setup(conf, "ovn-metadata-agent", ovn_metadata.__version__, fix_eventlet=False)
    except (OSError, ValueError, configparser.Error, log.LogConfigError) as error:
        raise InputError(f"cannot set up logging: {error}") from None
    verbose = conf.ovn.ovsdb_log_level == "DEBUG"
    vlog.use_python_logger(max_level=vlog.DEBUG if verbose else vlog.ERROR)
    log.getLogger("ovsdbapp").logger.setLevel("DEBUG" if verbose else "ERROR")
