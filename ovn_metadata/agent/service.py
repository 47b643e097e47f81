"""The oslo.service service."""

from __future__ import annotations

import logging
import os
import signal
import time
from collections.abc import Callable
from typing import Any

from oslo_service import backend

import ovn_metadata
from ovn_metadata import guest_table
from ovn_metadata.agent import parts, report
from ovn_metadata.agent.proxy_process import ProxyProcess
from ovn_metadata.config import Config
from ovn_metadata.errors import Error
from ovn_metadata.proxy.settings import Settings
from ovn_metadata.sync.loop import Loop
from ovn_metadata.sync.reconciler import Reconciler
from ovn_metadata.system import control, threads, unix_socket

backend.init_backend(backend.BackendType.THREADING)  # or the next import would ask for eventlet

from oslo_service import service, systemd  # noqa: E402

LOG = logging.getLogger(__name__)


class Agent(service.ServiceBase):  # type: ignore[misc]
    """`reload` reads the config files again, applies their log options, and returns the rest."""

    def __init__(self, config: Config, reload: Callable[[], Config]) -> None:
        self.config, self._reload = config, reload
        self.metrics = None
        if config.metrics_listen:
            from ovn_metadata.agent.metrics import Metrics  # prometheus_client is slow to import

            self.metrics = Metrics(config.metrics_listen, config.state, self.status)
        self.loop = Loop(guest_table.Writer())
        self.proxy = ProxyProcess(config, Settings.of(config), self.loop.table.descriptors)
        self.parts = parts.Parts(config, self.loop.wake)
        parts.add_reconcilers(self.loop, self.parts)
        self.northbound = None
        if config.manage_northbound:
            from ovn_metadata.ovn.northbound import watch

            self.northbound = watch.Watcher(config.northbound)
        self._control = unix_socket.listen(config.state.agent_control, 0o600)

    def run(self, conf: Any) -> None:
        """Run in this process until a signal ends it."""
        service.launch(conf, self, restart_method="mutate", no_fork=True)

    def start(self) -> None:
        LOG.info(
            "ovn-metadata-agent %s starts: datapaths %s, backend %s",
            ovn_metadata.__version__,
            ",".join(self.config.datapaths),
            self.config.backend,
        )
        threads.end_process_on_failure()
        # oslo.service's own handler would end the agent over a typing error in the config file.
        signal.signal(signal.SIGHUP, lambda *_: self.reset())
        self.proxy.start()
        self.parts.start()
        if self.northbound:
            self.northbound.start()
        if self.metrics:
            for reconciler in self._reconcilers_in_use():
                reconciler.on_served = self.metrics.served_timer(reconciler.name)
            self.metrics.start()
        control.serve(self._control, {"status": self.status, "inspect": self.inspect})
        self.loop.start(self.parts.catch_up)
        systemd.notify_once()  # older versions of oslo.service leave that out without a fork

    def wait(self) -> None:
        while True:
            time.sleep(1)
            self.proxy.repair_sockets()
            self.proxy.ping()

    def stop(self, graceful: bool = True) -> None:
        """Remove nothing: haproxy holds the requests until the next agent's proxy is there."""
        LOG.info("stopping; the host stays as it is")
        self.proxy.stop()

    def reset(self) -> None:
        try:
            self.proxy.reconfigure(Settings.of(self._reload()))
            LOG.info("reloaded the log options, the secret, Nova's address and the rate limits")
        except Error as error:
            LOG.error("keeping the configuration as it was: %s", error)
        for reconciler in self.loop.reconcilers:
            reconciler.look_again()

    def _reconcilers_in_use(self) -> list[Reconciler]:
        return [
            reconciler
            for reconciler in self.loop.reconcilers
            if reconciler.name in self.config.datapaths
        ]

    def status(self) -> dict[str, Any]:
        connections = {
            name: {
                "remote": str(database.remote),
                "connected": database.live,
                "problem": database.problem,
            }
            for name, database in self.parts.databases.items()
        }
        northbound = self.northbound.status() if self.northbound else None
        if northbound:
            connections["northbound"] = {
                "remote": str(self.config.northbound),
                "connected": northbound["connected"],
                "problem": "" if northbound["connected"] else "not connected",
            }
        with self.loop.lock:
            attachments = [
                attachment
                for reconciler in self.loop.reconcilers
                for attachment in report.attachments(reconciler)
            ]
            in_use = self._reconcilers_in_use()
            return {
                "version": ovn_metadata.__version__,
                "pid": os.getpid(),
                "datapaths": self.config.datapaths,
                "connections": connections,
                "loaded": all(reconciler.view.loaded for reconciler in in_use),
                "northbound": northbound,
                "proxy": {"pid": self.proxy.pid, "restarts": self.proxy.restarts},
                "repairs": {reconciler.name: reconciler.repairs for reconciler in in_use},
                "sites": attachments,
            }

    def inspect(self, datapath: str, attachment: str) -> list[dict[str, Any]]:
        with self.loop.lock:
            found = [
                (reconciler.datapath, progress.wanted)
                for reconciler in self.loop.reconcilers
                if reconciler.name == datapath
                and (progress := reconciler.attachments.get(attachment))
                and progress.wanted
            ]
        return [finding._asdict() for owner, wanted in found for finding in owner.inspect(wanted)]
