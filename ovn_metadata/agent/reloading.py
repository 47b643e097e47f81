"""Reading the config files again. A reload takes effect whole, or changes nothing."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from oslo_config import cfg

from ovn_metadata.agent import logs, preflight
from ovn_metadata.agent.log_queue import LogQueue
from ovn_metadata.config import Config, reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.system import conditions

LOG = logging.getLogger(__name__)


def read(conf: Any, argv: Sequence[str]) -> Config:
    logs.register_options(conf)
    config = reading.build(reading.parse(conf, argv))
    try:
        preflight.check(config)
    except Error as error:
        raise InputError(error) from None
    return config


class Reloader:
    def __init__(
        self,
        config: Config,
        argv: Sequence[str],
        log: LogQueue,
        apply: Callable[[Config, Settings], None],
        resync: Callable[[], None],
    ) -> None:
        self._backend, self._argv, self._log = config.backend, argv, log
        self._apply, self._resync = apply, resync
        self._lock = threading.Lock()

    def follow_signals(self) -> NoReturn:
        """oslo.service's own handler would end the agent over a typing error in a config file."""
        while True:
            signal.sigwait([signal.SIGHUP])
            try:
                self.reload()
            except Error as error:
                LOG.error("keeping the configuration as it was: %s", error)

    def reload(self) -> None:
        with self._lock:
            try:
                self._reload()
            except (Error, OSError) as error:
                conditions.set("reload_refused", f"the last reload was refused: {error}")
                raise Error(error) from None
            finally:
                self._resync()
        conditions.clear("reload_refused")
        LOG.info("reloaded the log options, the secret, the servers' addresses, guards and limits")

    def _reload(self) -> None:
        config = read(conf := cfg.ConfigOpts(), self._argv)
        if config.backend != self._backend:  # the running one's options, such as TLS, may be gone
            raise InputError(f"[metadata] backend: a change to {config.backend} takes a restart")
        settings = Settings.of(config)
        if not self._log.flush():  # closing it would block every thread that logs
            raise Error("the log cannot be written")
        try:
            logs.set_up(conf)
        finally:
            self._log.take_over()
        self._apply(config, settings)
