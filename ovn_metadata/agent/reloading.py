"""Reads the config files again. A reload takes effect whole, or is refused and changes nothing."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight
from ovn_metadata.agent.log_queue import LogQueue
from ovn_metadata.config import Config, options, reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.system import conditions, watcher

LOG = logging.getLogger(__name__)

TLS_CHECK_S = 2


def read(conf: Any, argv: Sequence[str]) -> Config:
    """Parse the files into the ConfigOpts `conf`, and return them as a config that can work."""
    logs.register_options(conf)
    config = reading.build(reading.parse(conf, argv))
    try:
        preflight.check(config)
    except Error as error:
        raise InputError(error) from None
    return config


class Reloader:
    """Holds the config that is in force. `apply` raises Error before it changes anything."""

    def __init__(
        self, config: Config, argv: Sequence[str], log: LogQueue, apply: Callable[[Config], None]
    ) -> None:
        self.config = config
        self._argv, self._log, self._apply = argv, log, apply
        self._fixed = _fixed_options(cfg.CONF)
        self._lock = threading.Lock()
        self._tls_stamps = _tls_stamps(config)
        self._tls_follower = watcher.Task(self._follow_tls_files)
        self._tls_follower.wake(TLS_CHECK_S)

    def reload(self) -> None:
        with self._lock:
            try:
                self._reload()
            except (Error, OSError) as error:
                conditions.set("reload_refused", f"the last reload was refused: {error}")
                raise Error(error) from None
        conditions.clear("reload_refused")
        self._tls_follower.wake()
        LOG.info("reloaded the configuration")

    def _reload(self) -> None:
        config = read(conf := cfg.ConfigOpts(), self._argv)
        fixed = _fixed_options(conf)
        if changed := [name for name, value in fixed.items() if value != self._fixed[name]]:
            raise InputError(f"{', '.join(changed)}: a change takes a restart")
        if not self._log.flush():  # closing it would block every thread that logs
            raise Error("the log cannot be written")
        try:
            logs.set_up(conf)
        finally:
            self._log.take_over()
        self._apply(config)
        self.config = config

    def _follow_tls_files(self) -> float | None:
        """Apply replaced files of Nova's and the issuer's connections, once they match."""
        stamps = _tls_stamps(self.config)
        with self._lock:
            try:
                if stamps != self._tls_stamps:
                    preflight.check_backend_files(self.config)
                    preflight.check_identity_files(self.config)
                    self._apply(self.config)
                    LOG.info("applied the TLS files as they now are")
                self._tls_stamps = stamps
                conditions.clear("tls_files")
            except (Error, OSError) as error:
                conditions.set("tls_files", f"keeping the earlier TLS files: {error}")
        return TLS_CHECK_S if stamps or self._tls_stamps else None


def _fixed_options(conf: Any) -> dict[str, object]:
    return {
        f"[{section}] {option.dest}": reading.value_of(conf, section, option)
        for section, members in options.SECTIONS.items()
        for option in members
        if not option.mutable
    }


def _tls_stamps(config: Config) -> dict[str, object]:
    stamps: dict[str, object] = {}
    for option, path in config.tls_files().items():
        if not option.startswith("[ovn]"):  # the OVSDB library reads those at each connection
            stamps[path] = None
            with contextlib.suppress(OSError):
                stamps[path] = (found := os.stat(path)).st_ino, found.st_ctime_ns
    return stamps
