"""The oslo.service service."""

from __future__ import annotations

import logging
import threading
from collections.abc import Sequence

from oslo_config import cfg
from oslo_service import backend

import ovn_metadata
from ovn_metadata import guest_table
from ovn_metadata.agent import datapaths, heartbeat, report
from ovn_metadata.agent.helper_process import HelperProcess
from ovn_metadata.agent.identity_socket import IdentitySocket
from ovn_metadata.agent.log_queue import LogQueue
from ovn_metadata.agent.proxy_process import ProxyProcess
from ovn_metadata.agent.reloading import Reloader
from ovn_metadata.agent.service_manager import ServiceManager
from ovn_metadata.config import Config
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.host.haproxy import haproxies
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.source import guards
from ovn_metadata.sync.loop import Loop
from ovn_metadata.system import conditions, control, threads, unix_socket

backend.init_backend(backend.BackendType.THREADING)  # or the next import would ask for eventlet

from oslo_service import loopingcall, service, systemd  # noqa: E402

LOG = logging.getLogger(__name__)


class Agent(service.ServiceBase):  # type: ignore[misc]
    def __init__(self, config: Config, argv: Sequence[str]) -> None:
        threads.end_process_on_failure()
        self.config, self.log, self.service_manager = config, LogQueue(), ServiceManager()
        self.log.take_over()
        self.helper = HelperProcess()
        self.metrics = None
        if config.metrics_listen:
            from ovn_metadata.agent.metrics import Metrics  # prometheus_client is slow to import

            self.metrics = Metrics(
                config.metrics_listen, config.state, lambda: self.reporter.status()
            )
        self.loop = Loop(guest_table.Writer())
        self.proxy = ProxyProcess(config, Settings.of(config), self.loop.table.descriptors)
        self._identity = IdentitySocket(config, self.loop.table)
        self.parts = Parts(config, self.loop.wake)
        datapaths.add_reconcilers(self.loop, self.parts)
        self.northbound = None
        if config.manage_northbound:
            from ovn_metadata.ovn.northbound import watch

            self.northbound = watch.Watcher(config.northbound)
        self.reporter: report.Reporter = report.Reporter(
            self.loop, self.parts, self.proxy, self.helper, self.log, self.northbound
        )
        self._control = unix_socket.listen(config.state.agent_control, 0o600)
        self._reloader = Reloader(config, argv, self.log, self._apply, self._resync)

    def run(self) -> None:
        """Run in this process until a signal ends it."""
        service.launch(cfg.CONF, self, no_fork=True)

    def start(self) -> None:
        LOG.info(
            "ovn-metadata-agent %s starts: datapaths %s, backend %s",
            ovn_metadata.__version__,
            ",".join(self.config.datapaths),
            self.config.backend,
        )
        self._identity.ensure()
        self.proxy.start()
        self.parts.start()
        if self.northbound:
            self.northbound.start()
        if self.metrics:
            for reconciler in self.reporter.in_use():
                reconciler.on_served = self.metrics.served_timer(reconciler.name)
            self.metrics.start()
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
        threading.Thread(target=self._reloader.follow_signals, name="reload", daemon=True).start()
        systemd.notify_once()  # older versions of oslo.service leave that out without a fork

    def wait(self) -> None:
        timer = loopingcall.FixedIntervalLoopingCall(self._supervise).start(heartbeat.PERIOD_S)
        threading.Thread(target=timer.wait, name="timer", daemon=True).start()  # for its failure
        threads.handle_signals()

    def stop(self, graceful: bool = True) -> None:
        """Remove nothing: haproxy holds the requests until the next agent's proxy is there."""
        LOG.info("stopping; the host stays as it is")
        self.proxy.stop()
        self.log.flush()

    def reset(self) -> None:
        self._reloader.reload()

    def _apply(self, config: Config, settings: Settings) -> None:
        self.parts.shared(guards.hop_limits).for_all = config.guard.hop_limit
        self._identity.reconfigure(config)
        self._identity.ensure()
        self.proxy.reconfigure(settings)

    def _resync(self) -> None:
        for reconciler in self.loop.reconcilers:
            reconciler.request_resync()

    def _supervise(self) -> None:
        self.helper.supervise()
        self.proxy.supervise()
        self._identity.ensure()
        self.log.look()
        if self.service_manager and not self.loop.has_stalled():
            troubles = [condition["detail"] for condition in conditions.status()]
            self.service_manager.still_alive("; ".join([self.loop.table.summary(), *troubles]))
