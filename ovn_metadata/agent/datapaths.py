"""Makes the source and the driver of each datapath. What is off is not imported."""

from __future__ import annotations

from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.config.datapaths import DATABASES, DATAPATHS
from ovn_metadata.datapath.base import Datapath, RequestResync
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.host import processes
from ovn_metadata.host.kernel import netns
from ovn_metadata.source import guards
from ovn_metadata.source.base import Nobody, Publisher, Source
from ovn_metadata.sync.loop import Loop
from ovn_metadata.sync.reconciler import Reconciler


def source(name: str, parts: Parts) -> tuple[Source, Publisher | None]:
    match DATAPATHS[name].source:
        case "ovn":
            from ovn_metadata.source import ovn

            return ovn.make(parts)
        case "ovs_ports":
            from ovn_metadata.source import ovs_ports

            return ovs_ports.Interfaces(parts), None
        case _:
            from ovn_metadata.source.links import source

            return source.Links(name, parts), None


def driver(name: str, parts: Parts, request_resync: RequestResync) -> Datapath[Any]:
    match DATAPATHS[name]:
        case (_, "namespace", _):
            from ovn_metadata.datapath.namespace import driver as namespace

            return namespace.NamespaceDatapath(parts, request_resync)
        case ("ovn", "br_meta", _):
            from ovn_metadata.datapath.br_meta import flow

            return flow.FlowDatapath(parts, request_resync)
        case (_, "br_meta", _):
            from ovn_metadata.datapath.br_meta import plain_bridge

            return plain_bridge.BridgeDatapath(parts, request_resync)
        case _:
            from ovn_metadata.datapath.redirect import driver as redirect

            return redirect.RedirectDatapath(name, parts, request_resync)


def retired(config: Config, *, thorough: bool = False) -> list[str]:
    """Return the datapaths that are off, and may have left something that is to be removed.

    `thorough` adds those that show no sign of it, but may have rows in a database that is in use.
    """

    def has_left_something(name: str) -> bool:
        source, _, namespace = DATAPATHS[name]
        if (config.state.private / f"{name}-fence").exists():
            return True
        if not namespace:  # these may be another agent's, unless we serve its networks
            return "flow" in config.datapaths
        if (config.state.shared / processes.haproxy_config_file(namespace)).exists():
            return True
        # The state may have been lost. But a host need not have a database that is not in use.
        return any(map(config.uses, DATABASES[source])) and (thorough or namespace in netns.names())

    return [name for name in DATAPATHS if name not in config.datapaths and has_left_something(name)]


def add_reconcilers(loop: Loop, parts: Parts) -> None:
    """Give the loop a reconciler for each datapath that is in use, or has left something."""

    def add(name: str, wanted: Source, publisher: Publisher | None) -> None:
        plain = driver(name, parts, lambda changed: reconciler.request_resync(changed))
        guarded = guards.GuardedDriver(plain, DATAPATHS[name].namespace, parts)
        reconciler: Reconciler = Reconciler(
            name, wanted, guarded, loop.table, loop.wake, publisher=publisher
        )
        loop.reconcilers.append(reconciler)

    for name in parts.config.datapaths:
        wanted, publisher = source(name, parts)
        add(name, guards.GuardedSource(wanted, parts), publisher)
    for name in retired(parts.config):
        add(name, Nobody(), None)
