"""Sets up oslo.log."""

from __future__ import annotations

import logging
import socket
import struct
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from oslo_config import cfg
from oslo_log import log
from ovsdbapp.backend.ovs_idl import vlog

import ovn_metadata
from ovn_metadata.agent import log_queue
from ovn_metadata.config import ini, reading, spelling
from ovn_metadata.errors import Error, InputError
from ovn_metadata.system import compat

LOG = logging.getLogger(__name__)

JOURNAL_SOCKET = "/run/systemd/journal/socket"

# They announce each start at length; oslo.service even with a warning.
_QUIET = {
    "oslo_service": logging.ERROR,
    **dict.fromkeys(["oslo.privsep", "oslo_privsep", "pyroute2", "asyncio"], logging.WARNING),
}


def register_options(conf: Any) -> None:
    log.register_options(conf)


def check_options(conf: Any) -> None:
    """Treat oslo.log's options as ours: an empty one is unset, and a bad one names its line."""
    for option in (each for each in compat.log_options() if each.dest in conf):
        try:
            conf[option.dest]
        except (cfg.Error, ValueError):
            conf.set_override(option.dest, reading.value_of(conf, "DEFAULT", option))


def log_file(conf: Any) -> Path | None:
    if conf.log_file or conf.log_dir:
        return Path(conf.log_dir or "", conf.log_file or "ovn-metadata-agent.log").absolute()
    return None


def set_up(conf: Any) -> None:
    """Start logging as the ConfigOpts `conf` says, or change to that. Then log its misspellings."""
    check_options(conf)
    compat.log_to_journal_with(SimpleNamespace(send=_send_to_journal))
    before = [(each, [*each.handlers], each.level, each.propagate) for each in log_queue.loggers()]
    for name, level in _QUIET.items():  # first, so that default_log_levels can say otherwise
        logging.getLogger(name).setLevel(level)
    try:
        log.setup(conf, "ovn-metadata-agent", ovn_metadata.__version__, fix_eventlet=False)
    except Exception as error:  # a log config is evaluated, so it can raise anything
        for logger, its_handlers, level, propagates in before:
            logger.handlers, logger.propagate = its_handlers, propagates
            logger.setLevel(level)
        may_pass = isinstance(error, OSError)  # such as a directory that is not there yet
        raise (Error if may_pass else InputError)(f"cannot set up logging: {error}") from None
    # A log config that was written for Neutron's agent may drop all but that one's lines.
    for ours in map(logging.getLogger, [ovn_metadata.__name__, "oslo.privsep"]):
        ours.parent = logging.root if ours.handlers else logging.getLogger("neutron")
    verbose = conf.ovn.ovsdb_log_level == "DEBUG"
    vlog.use_python_logger(max_level=vlog.DEBUG if verbose else vlog.ERROR)
    log.getLogger("ovsdbapp").logger.setLevel("DEBUG" if verbose else "ERROR")
    for mistake in spelling.review(ini.assignments(conf)):
        if not mistake.is_harmless:
            LOG.warning("%s; %s", mistake.detail, mistake.advice)


def _send_to_journal(message: str, **fields: object) -> None:
    """Send one entry in journald's native protocol; without journald, to standard error."""
    datagram = b"".join(_journal_field(*each) for each in {"MESSAGE": message, **fields}.items())
    try:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journald:
            journald.sendto(datagram, JOURNAL_SOCKET)
    except OSError:
        print(message, file=sys.stderr, flush=True)


def _journal_field(name: str, value: object) -> bytes:
    """Encode a field with its length, so that a newline in it is just text."""
    text = str(value).encode(errors="backslashreplace")
    return b"%s\n%s%s\n" % (name.encode(), struct.pack("<Q", len(text)), text)
