"""What the sources and drivers of one agent share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ovn_metadata.config import Config
from ovn_metadata.guest_table import Barrier

if TYPE_CHECKING:
    from ovn_metadata.host.drift import Watch
    from ovn_metadata.libvirt.following import Follower
    from ovn_metadata.ovs.database import Database
    from ovn_metadata.ovs.port_probe import PortProbe
    from ovn_metadata.ovs.vswitch import Vswitch
    from ovn_metadata.store.directory.instances import InstanceDirectory

T = TypeVar("T")


class Parts:
    """The shared parts, each imported and made when first asked for. Nothing runs until `start`."""

    def __init__(self, config: Config, wake: Callable[[], None]) -> None:
        self.config, self.wake = config, wake
        self.databases: dict[str, Database] = {}
        self.at_start: list[Callable[[], object]] = []
        self.libvirt: Follower | None = None  # it comes with `instances`
        self._shared: dict[object, Any] = {}

    def start(self) -> None:
        for start in [*(database.start for database in self.databases.values()), *self.at_start]:
            start()

    def catch_up(self, barrier: Barrier) -> None:
        """Return once the sources have been told of all that `barrier` covers."""
        if barrier is Barrier.OFPORTS:
            self._port_probe.catch_up()
            return
        for database in self.databases.values():
            database.catch_up()
        self.instances.catch_up()

    def shared(self, make: Callable[[Parts], T]) -> T:
        """Return `make(self)`, which is called once however many datapaths ask."""
        if make not in self._shared:
            self._shared[make] = make(self)
        return cast(T, self._shared[make])

    @functools.cached_property
    def instances(self) -> InstanceDirectory:
        from ovn_metadata.store.directory.instances import InstanceDirectory

        instances = InstanceDirectory(self.config.instance_dir)
        self.at_start.append(instances.start)
        if self.config.libvirt_uri:
            from ovn_metadata.libvirt.following import Follower
            from ovn_metadata.store.records import Records

            records = Records(self.config.state.shared)
            self.libvirt = Follower(self.config.libvirt_uri, instances, records)
            self.at_start.append(self.libvirt.start)
        return instances

    @functools.cached_property
    def drift(self) -> Watch:
        from ovn_metadata.host.drift import Watch

        watch = Watch()
        self.at_start.append(watch.start)
        return watch

    @functools.cached_property
    def vswitch(self) -> Vswitch:
        from ovn_metadata.ovs.vswitch import Vswitch

        vswitch = Vswitch(self.config.vswitch)
        self.databases["vswitch"] = vswitch.database
        return vswitch

    @functools.cached_property
    def _port_probe(self) -> PortProbe:
        from ovn_metadata.ovs.port_probe import PortProbe

        return PortProbe(self.vswitch.database)
