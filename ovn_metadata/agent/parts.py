"""Which source feeds which datapath, and the connections that they share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.datapath.base import Datapath, LookAgain
from ovn_metadata.datapath.br_meta import bridge as meta_bridge
from ovn_metadata.datapath.br_meta.switch import MetaSwitch
from ovn_metadata.datapath.flow.driver import FlowDatapath
from ovn_metadata.datapath.macvtap.driver import MacvtapDatapath
from ovn_metadata.datapath.macvtap.source import FirstMacs, Macvtaps
from ovn_metadata.datapath.namespace.driver import NamespaceDatapath
from ovn_metadata.datapath.on_ovn.last_bindings import LastBindings
from ovn_metadata.datapath.on_ovn.source import Southbound
from ovn_metadata.datapath.ovs_bridge import driver
from ovn_metadata.datapath.ovs_bridge.source import Interfaces
from ovn_metadata.datapath.source import Nobody, Publisher, Source
from ovn_metadata.errors import Error
from ovn_metadata.guest_table import Proof
from ovn_metadata.host import drift
from ovn_metadata.ovn.southbound.bindings import Replica
from ovn_metadata.ovn.southbound.chassis import Registration
from ovn_metadata.ovs.database import Database
from ovn_metadata.ovs.vswitch import Vswitch
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.sync.loop import Loop
from ovn_metadata.sync.reconciler import Reconciler


class Parts:
    """Each part is made when a reconciler first asks for it. Nothing runs until `start`."""

    def __init__(self, config: Config, wake: Callable[[], None]) -> None:
        self.config, self.wake = config, wake
        self.databases: dict[str, Database] = {}
        self.drift = drift.Watch()
        self.on_instance_change: list[Callable[[], None]] = []
        self.instances = InstanceDirectory(config.instance_dir, self._instances_changed)
        self._starts: list[Callable[[], object]] = [self.instances.watch, self.drift.start]

    def start(self) -> None:
        for start in [*(database.start for database in self.databases.values()), *self._starts]:
            start()

    def catch_up(self, proof: Proof) -> None:
        """Return once the sources have been told of all that `proof` covers."""
        if proof is Proof.OFPORTS:
            self.vswitch.database.catch_up_with_server()
            return
        for database in self.databases.values():
            database.catch_up()
        if not self.instances.catch_up():
            raise Error("the instance files are still being read")

    def at_start(self, start: Callable[[], None]) -> None:
        self._starts.append(start)

    def _instances_changed(self) -> None:
        for callback in self.on_instance_change:
            callback()

    def instance_of_port(self, port: str) -> tuple[str, str] | None:
        instance = self.instances.by_port(port)
        return (instance.id, instance.project) if instance else None

    @functools.cached_property
    def vswitch(self) -> Vswitch:
        vswitch = Vswitch(self.config.vswitch)
        self.databases["vswitch"] = vswitch.database
        return vswitch

    @functools.cached_property
    def meta_switch(self) -> MetaSwitch:
        return MetaSwitch(self.config, self.vswitch, self.drift)

    def plain_bridges(self) -> tuple[Source, None]:
        source = Interfaces(self.config, self.vswitch, self.instances, self.wake)
        self.on_instance_change.append(source.instance_files_changed)
        return source, None

    def southbound(self) -> tuple[Source, Publisher]:
        def on_change() -> None:
            registration.wake()
            self.wake()

        config, vswitch = self.config, self.vswitch
        replica = Replica(config.southbound, on_change)
        registration = Registration(
            replica.database,
            lambda: (vswitch.system_id, vswitch.integration_bridge),
            config.agent_down_time_s,
            config.publish_networks,
            self.wake,
        )
        source = Southbound(
            replica,
            vswitch,
            LastBindings(config.state.last_bindings),
            self.instance_of_port,
            self.wake,
        )
        self.databases["southbound"] = replica.database
        self.on_instance_change.append(source.instance_files_changed)
        self.at_start(registration.start)
        return source, registration

    def macvtaps(self) -> tuple[Source, None]:
        source = Macvtaps(self.instances, FirstMacs(self.config.state.first_macs), self.wake)
        self.on_instance_change.append(source.instance_files_changed)
        self.at_start(source.start)
        return source, None


DATAPATHS: dict[str, Callable[[Parts, LookAgain], Datapath[Any]]] = {
    "namespace": lambda parts, look_again: NamespaceDatapath(
        parts.config, parts.vswitch, parts.drift, look_again
    ),
    "flow": lambda parts, look_again: FlowDatapath(
        parts.config, parts.vswitch, parts.meta_switch, look_again
    ),
    "bridge": lambda parts, look_again: driver.BridgeDatapath(
        parts.config, parts.vswitch, parts.meta_switch, look_again
    ),
    "macvtap": lambda parts, look_again: MacvtapDatapath(parts.config, parts.drift, look_again),
}

SOURCES: dict[str, Callable[[Parts], tuple[Source, Publisher | None]]] = {
    "namespace": Parts.southbound,
    "flow": Parts.southbound,
    "bridge": Parts.plain_bridges,
    "macvtap": Parts.macvtaps,
}


def retired(config: Config) -> list[str]:
    """Return the datapaths that are not in use, and whose leftovers are to be removed."""
    # Without flow, the ovnmeta-* namespaces may be those of another agent that is still at work.
    names = ["namespace"] if "flow" in config.datapaths else []
    if "macvtap" not in config.datapaths and MacvtapDatapath.has_run(config):
        names.append("macvtap")
    # A host with macvtap alone may have no Open vSwitch to ask.
    if set(config.datapaths) != {"macvtap"} or meta_bridge.has_run(config):
        names += [name for name in ("flow", "bridge") if name not in config.datapaths]
    return names


def add_reconcilers(loop: Loop, parts: Parts) -> None:
    for name in parts.config.datapaths:
        _add_reconciler(loop, parts, name, *SOURCES[name](parts))
    for name in retired(parts.config):
        _add_reconciler(loop, parts, name, Nobody(), None)


def _add_reconciler(
    loop: Loop, parts: Parts, name: str, source: Source, publisher: Publisher | None
) -> None:
    datapath = DATAPATHS[name](parts, lambda attachment: reconciler.look_again(attachment))
    reconciler: Reconciler = Reconciler(
        name, source, datapath, loop.table, loop.wake, publisher=publisher
    )
    loop.reconcilers.append(reconciler)
