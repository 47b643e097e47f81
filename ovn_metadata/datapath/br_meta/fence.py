"""Keeps guests' metadata requests off a plain bridge's network, where a stranger could answer.

The fence is a few flows below those that divert known ports. It drops the requests of every port
but those that are known to be no guest's, so it also covers a port that is plugged in while no
agent runs. A dropped request is sent again, and answered once the port is known.
"""

from __future__ import annotations

import contextlib
import itertools

from ovn_metadata.datapath.br_meta import flow_mods, flow_tables
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, COOKIE, FENCE_KEY
from ovn_metadata.datapath.br_meta.switch import WATCH_INTERVAL_S, MetaSwitch
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import DatabaseError, HostError
from ovn_metadata.host import openflow
from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.system import conditions, watcher
from ovn_metadata.system.backoff import Backoff

START_TIMEOUT_S = 3  # for Open vSwitch's database


def has_guest_keys(interface: Interface) -> bool:
    """Whether a port has the external ids by which libvirt and Nova name a guest's."""
    return bool(interface.iface_id or interface.external_ids.get("vm-id"))


def _is_spared(port: Interface) -> bool:
    return port.is_internal or not has_guest_keys(port)


def _query(bridge: str) -> openflow.Query:
    return bridge, COOKIE | FENCE_KEY, 2**64 - 1, 0


class Fences:
    """The fences of all bridges. None is wanted until `start`, so `cleanup` removes them all."""

    def __init__(self, parts: Parts) -> None:
        self._config, self._vswitch = parts.config, parts.vswitch
        self._switch = parts.shared(MetaSwitch)
        self._marker = parts.config.state.private / "bridge-fence"  # for an agent without `bridge`
        self._tasks: dict[str, watcher.Task] = {}  # by bridge
        self._put: dict[str, flow_tables.Fence] = {}
        self._vswitch.subscribe(self._follow)

    def start(self) -> None:
        """Return once the fences are up, so that systemd starts libvirt only then."""
        with contextlib.suppress(OSError):
            self._marker.touch()
        with contextlib.suppress(DatabaseError):
            self._vswitch.database.wait_until_settled(START_TIMEOUT_S)
            self._vswitch.wait_until_loaded()
        for bridge in self._config.flow.bridges:
            self._keep_up(bridge)

    def left_over(self) -> set[str]:
        """Return the bridges that have a fence, and should not."""
        bridges = {port.bridge for port in self._vswitch.interfaces()} - {BRIDGE, *self._tasks}
        found = set(itertools.compress(bridges, openflow.count_flows(list(map(_query, bridges)))))
        if not (found or self._tasks):
            with contextlib.suppress(OSError):
                self._marker.unlink()
        return found

    def remove(self, bridge: str) -> None:
        if self._vswitch.bridge(bridge):
            flow_mods.change_flows(bridge, drop=[FENCE_KEY])

    def _follow(self, changed: list[tuple[Interface | None, Interface | None]]) -> None:
        for port in filter(None, itertools.chain(*changed)):
            if port.bridge in self._tasks and _is_spared(port):
                self._tasks[port.bridge].wake()

    def _keep_up(self, bridge: str) -> None:
        backoff = Backoff(WATCH_INTERVAL_S, 15)

        def check() -> float | None:
            try:
                self._ensure(bridge)
            except Exception as error:  # also a helper that is being replaced
                if backoff.failures:
                    detail = f"{bridge} is not fenced, so a stranger may answer its guests: {error}"
                    conditions.set("fence", detail, bridge)
                return backoff.next_s()
            conditions.clear("fence", bridge)
            backoff.reset()
            return None

        check()
        self._tasks[bridge] = watcher.Task(check)
        self._tasks[bridge].wake()  # for what has changed meanwhile, or has failed

    def _ensure(self, bridge: str) -> None:
        vswitch = self._vswitch
        if not vswitch.bridge(bridge) or (vswitch.has_ovn and bridge == vswitch.integration_bridge):
            return
        ports = [port for port in vswitch.interfaces() if port.bridge == bridge]
        spared = sorted(port.ofport or 0 for port in ports if _is_spared(port))
        fence = flow_tables.Fence(
            FENCE_KEY, tuple(n for n in spared if 0 < n <= openflow.HIGHEST_OFPORT)
        )
        [count] = openflow.count_flows([_query(bridge)])
        if count is None:
            raise HostError("ovs-vswitchd does not answer")
        size, packed = len(flow_tables.render(fence, self._switch.range)), flow_mods.pack([fence])
        if count != size:
            flow_mods.change_flows(bridge, packed)
        elif fence != self._put.get(bridge):
            flow_mods.change_flows(bridge, verify=packed)
        self._put[bridge] = fence
        self._switch.expect(_query(bridge), size, lambda: self._tasks[bridge].wake())
