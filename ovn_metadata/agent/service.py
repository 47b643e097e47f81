"""The agent, as an oslo.service service: its start, its periodic work, its reload and its stop."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import socket
from collections.abc import Sequence
from typing import NoReturn

from oslo_config import cfg
from oslo_service import backend

import ovn_metadata
from ovn_metadata import guest_table
from ovn_metadata.agent import datapaths, logs, reloading, report
from ovn_metadata.agent.agent_socket import AgentSocket
from ovn_metadata.agent.helper_process import HelperProcess
from ovn_metadata.agent.log_queue import LogQueue
from ovn_metadata.agent.proxy_process import ProxyProcess
from ovn_metadata.config import Config, reading
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import Error
from ovn_metadata.host import database_sockets, helper
from ovn_metadata.host.haproxy import haproxies
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.source import guards
from ovn_metadata.sync.loop import Loop
from ovn_metadata.system import (
    agent_lock,
    conditions,
    confinement,
    control,
    threads,
    unix_socket,
    watcher,
)

backend.init_backend(backend.BackendType.THREADING)  # or the next import would ask for eventlet

from oslo_service import service, systemd  # noqa: E402

LOG = logging.getLogger(__name__)

CHECK_EVERY_S = 2


def prepare(argv: Sequence[str]) -> Agent:
    """Read the config, take the lock and start the helper, all before the first thread."""
    config = reloading.read(cfg.CONF, argv)  # oslo.privsep reads the global one
    logs.set_up(cfg.CONF)
    try:
        config.state.create()
    except OSError as error:
        raise Error(
            f"[DEFAULT] state_path: cannot use {error.filename}: {error.strerror}"
        ) from None
    with contextlib.suppress(PermissionError):  # the helper can tell
        agent_lock.check_host()
    agent_lock.hold(config.state.lock)
    confinement.raise_descriptor_limit()  # one for each haproxy
    gc.freeze()  # or the collector would write to the pages that a forked helper shares with us
    helper.start(config, reading.flags(cfg.CONF))
    return Agent(config, argv)


class Agent(service.Service):  # type: ignore[misc]
    def __init__(self, config: Config, argv: Sequence[str]) -> None:
        super().__init__()
        threads.end_process_on_failure()
        self.config = config
        self._notify_socket = os.environ.get("NOTIFY_SOCKET", "")  # oslo.service will unset it
        self.helper = HelperProcess(config)
        haproxies.hold_ports(config)
        database_sockets.reach_through_helper()
        self.log = LogQueue()
        self.log.take_over()
        self.loop = Loop(guest_table.Writer())
        self.proxy = ProxyProcess(config, Settings.of(config), self.loop.table.descriptors)
        self.parts = Parts(config, self.loop.wake)
        self._socket = AgentSocket(self.parts, self.loop.table)
        datapaths.add_reconcilers(self.loop, self.parts)
        self._publishers = [each.publisher for each in self.loop.reconcilers if each.publisher]
        self.northbound = None
        if config.manage_northbound:
            from ovn_metadata.ovn.northbound import watch

            self.northbound = watch.Watcher(config.northbound)
        self.reporter = report.Reporter(
            self.loop, self.parts, self.proxy, self.helper, self.log, self.northbound
        )
        self._control = unix_socket.listen(config.state.agent_control, 0o600)
        self._reloader = reloading.Reloader(config, argv, self.log, self._apply)

    def run(self) -> None:
        """Run until a signal, at which oslo.service calls `stop` and ends the process."""
        threads.group = self.tg
        try:
            service.launch(cfg.CONF, self, no_fork=True)
        except Exception as error:
            threads.end_process(error)

    def start(self) -> None:
        LOG.info(
            "ovn-metadata-agent %s starts: datapaths %s, backend %s",
            ovn_metadata.__version__,
            ",".join(self.config.datapaths),
            self.config.backend,
        )
        self._socket.ensure()
        self.proxy.start()
        self.parts.start()
        if self.northbound:
            self.northbound.start()
        if self.config.metrics_listen:
            from ovn_metadata.agent.metrics import Metrics  # prometheus_client is slow to import

            metrics = Metrics(self.reporter.snapshot, lambda: self._reloader.config)
            for reconciler in self.reporter.in_use():
                reconciler.on_served = metrics.served_timer(reconciler.name)
            threads.start("metrics", metrics.serve, self.config.metrics_listen)
        control.serve(
            self._control,
            {
                "status": self.reporter.status,
                "inspect": self.reporter.inspect,
                "reload": self.reset,
                "silent": haproxies.silent,
            },
        )
        self.loop.start(self.parts.catch_up)
        systemd.notify_once()
        self.tg.add_timer_args(CHECK_EVERY_S, self._check)

    def wait(self) -> NoReturn:
        # oslo.service's own handler would end the agent over a typing error in a config file.
        reloader = watcher.Task(self._reload_at_signal)
        signal.signal(signal.SIGHUP, lambda *_: reloader.wake())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])
        threads.handle_signals()

    def stop(self, graceful: bool = True) -> None:
        """Remove nothing: haproxy holds the requests until the next agent's proxy is there."""
        LOG.info("stopping; the host stays as it is")
        self.proxy.stop()
        for publisher in self._publishers:
            publisher.report_stop()
        self.log.flush()
        self.helper.stop()

    def reset(self) -> None:
        """Reload the config, and resync even if that is refused."""
        try:
            self._reloader.reload()
        finally:
            for reconciler in self.loop.reconcilers:
                reconciler.request_resync()

    def _reload_at_signal(self) -> None:
        try:
            self.reset()
        except Error as error:
            LOG.error("keeping the configuration as it was: %s", error)

    def _apply(self, config: Config) -> None:
        settings = Settings.of(config)
        self._socket.reconfigure(config)
        self._socket.ensure()
        self.parts.shared(guards.hop_limits).configure(config)
        self.proxy.reconfigure(settings)

    def _check(self) -> None:
        """Tell the southbound and systemd how the agent is."""
        try:
            self._socket.ensure()
            self.log.check()
            is_stalled = self.loop.has_stalled()
            problems = {*conditions.kinds(), *self.proxy.conditions}
            if is_stalled:
                problems.add("loop_stalled")
            if any(reconciler.is_failing() for reconciler in self.loop.reconcilers):
                problems.add("guests_not_served")
            for publisher in self._publishers:
                publisher.report(tuple(sorted(problems)))
            if self._notify_socket and not is_stalled:
                self._feed_watchdog()
        except Exception as error:  # oslo.service would just stop the timer
            threads.end_process(error)

    def _feed_watchdog(self) -> None:
        """oslo.service can tell systemd only that the service is ready."""
        details = [self.loop.table.summary(), *(each["detail"] for each in conditions.status())]
        message = f"WATCHDOG=1\nSTATUS={' '.join('; '.join(details).split())}"
        address = self._notify_socket
        address = f"\0{address[1:]}" if address.startswith("@") else address
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as end:
            end.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, address)
