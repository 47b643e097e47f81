"""br-meta itself, its ports, and the listener behind it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

from ovn_metadata.config import Config
from ovn_metadata.datapath.br_meta import listener
from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.datapath.br_meta.flow_tables import BRIDGE, LISTENER_OFPORT
from ovn_metadata.datapath.br_meta.listener import NAMESPACE, OUTER
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import HostError, InputError
from ovn_metadata.host import checks, localports, namespaces
from ovn_metadata.host.haproxy.haproxies import Haproxies
from ovn_metadata.host.kernel import netns
from ovn_metadata.host.localports import Plug
from ovn_metadata.model import Finding
from ovn_metadata.ovs.vswitch import Interface

SCOPE = "flow"
MARK = "ovn-metadata:meta"  # on br-meta and its ports. On a link, its value says where that leads.
_LISTENER = "listener"  # that value on the listener's port

# Open vSwitch forwards nothing between two protected ports, even if it is given a NORMAL flow.
_PROTECTED = {"protected": True}
# A NORMAL flow neither floods to a trunk of a VLAN that nobody has, nor takes frames from it.
NOT_SWITCHED = {"vlan_mode": "trunk", "trunks": [4095]}


def check_options(config: Config) -> None:
    """Raise InputError if an option in [flow] is unusable."""
    MetaRange(config.flow)
    for name in config.flow.bridges:
        try:
            checks.bridge(name)
        except HostError as error:
            raise InputError(f"[flow] bridges: {error}") from None
        if name == BRIDGE:
            raise InputError(
                f"[flow] bridges: {BRIDGE} is the agent's own; name the guests' bridge"
            )


class MetaBridge:
    """Builds and removes br-meta, in one thread at a time. `on_drift` means: call `build`."""

    def __init__(self, parts: Parts, on_drift: Callable[[], None]) -> None:
        self.is_trusted = False  # nothing has touched it since it was built
        self._config, self._vswitch, self._drift = parts.config, parts.vswitch, parts.drift
        self._on_drift = on_drift
        self._haproxies = Haproxies(parts.config, NAMESPACE.__eq__, self._drifted)
        parts.drift.subscribe(self._drifted)
        localports.follow(parts.vswitch, MARK, self._drifted)
        parts.vswitch.subscribe(self._check_bridge)

    def links(self) -> list[tuple[str, Interface]]:
        """Return our ports on it, but for the listener's, each after its network or bridge."""
        return [pair for pair in localports.marked(self._vswitch, MARK) if pair[1].name != OUTER]

    @property
    def exists(self) -> bool:
        found = self._vswitch.bridge(BRIDGE)
        return bool(found and MARK in found.external_ids)

    @property
    def is_listening(self) -> bool:
        return self._haproxies.is_running(NAMESPACE) and bool(self.ofport(OUTER))

    def ofport(self, name: str) -> int:
        """Return the ofport of a port of any bridge; 0 unless it is open and up."""
        port = self._vswitch.interface(name)
        return max(port.ofport or 0, 0) if port and not port.is_down else 0

    def resync(self) -> bool:
        """Return whether any of it is on the host."""
        self.is_trusted = False
        return bool(self._haproxies.resync()) or NAMESPACE in netns.names() or self.exists

    def build(self, labels: Mapping[str, str]) -> list[str]:
        """Make it match, and return what did not. `labels` are for the listener's port."""
        if self.is_trusted:
            return []
        changes = self._build_bridge()
        self.is_trusted = True  # before the work, so that drift during it is not forgotten
        try:
            with self._drift.changing(NAMESPACE):
                made = listener.build_listener()
            changes += made["changes"]
            if self._haproxies.start(NAMESPACE, scope=SCOPE):
                changes.append("haproxy")
            changes += self._plug_listener(made["ifindex"], labels)
            self._haproxies.confirm(NAMESPACE)
        except Exception:
            self.is_trusted = False
            self._haproxies.confirm(NAMESPACE)  # or one that was started would be lost sight of
            raise
        return changes

    def _datapath_type(self) -> str:
        """Return br-meta's type. A patch pair joins only bridges of one; a veth pair joins any."""
        plain = self._config.flow.bridges if "bridge" in self._config.datapaths else ()
        for name in [*plain, self._vswitch.integration_bridge, BRIDGE]:
            if found := self._vswitch.bridge(name):
                return found.datapath_type
        raise HostError(f"Open vSwitch has no bridge {self._vswitch.integration_bridge}")

    def _bridge_is_right(self) -> bool:
        found = self._vswitch.bridge(BRIDGE)
        return bool(found and found.is_secure and found.datapath_type == self._datapath_type())

    def _build_bridge(self) -> list[str]:
        if self._vswitch.bridge(BRIDGE) and not self.exists:
            raise HostError(
                f"a bridge named {BRIDGE} exists, and is not ours; "
                f"if nothing uses it, run 'ovs-vsctl del-br {BRIDGE}'"
            )
        if self._bridge_is_right():
            return []
        self._vswitch.put_secure_bridge(BRIDGE, self._datapath_type(), {MARK: "bridge"})
        return [BRIDGE]

    def _plug_listener(self, ifindex: int, labels: Mapping[str, str]) -> list[str]:
        localports.refuse_if_foreign(self._vswitch, OUTER, MARK)
        found = self._vswitch.interface(OUTER)
        ids = {**labels, MARK: _LISTENER, localports.IFINDEX: str(ifindex)}
        plugs = {OUTER: Plug(ids, anew=bool(found and found.requested_ofport != LISTENER_OFPORT))}
        columns = {"ofport_request": LISTENER_OFPORT}
        differed = localports.plug(self._vswitch, BRIDGE, plugs, columns, NOT_SWITCHED)
        self._vswitch.wait_until_opened([OUTER])
        if not (port := self._vswitch.interface(OUTER)) or port.ofport != LISTENER_OFPORT:
            raise HostError(f"ovs-vswitchd has not made {OUTER} port {LISTENER_OFPORT} of {BRIDGE}")
        return [f"OVS port {name}" for name in differed]

    def plug(self, links: Mapping[str, Plug], **columns: object) -> set[str]:
        """Make links match, each with `MARK` among its ids. Return those that did not."""
        return localports.plug(self._vswitch, BRIDGE, links, columns, _PROTECTED)

    def steps_to_remove(self) -> list[Callable[[], None]]:
        """Return the steps of a teardown. `build` repairs whatever the first few leave."""
        self.is_trusted = False
        self._drift.forget(NAMESPACE)
        return [
            lambda: self._haproxies.stop(NAMESPACE),
            lambda: self._vswitch.delete_bridge(BRIDGE) if self.exists else None,
            lambda: namespaces.remove_namespaces([NAMESPACE]),
        ]

    def inspect_ports(self, hop: str, names: Collection[str]) -> Finding:
        for name in names:
            if not self.ofport(name):
                return Finding(hop, False, f"{name} is not an open port of Open vSwitch")
        ports = filter(None, map(self._vswitch.interface, names))
        places = (f"{port.name} is port {port.ofport} of {port.bridge}" for port in ports)
        return Finding(hop, True, "; ".join(places))

    def inspect_listener(self) -> list[Finding]:
        fault = listener.build_listener(dry_run=True)["fault"]
        return [
            self.inspect_ports("listener's port", [OUTER]),
            Finding("namespace", not fault, fault or f"{NAMESPACE} has its link and routes"),
            self._haproxies.inspect(NAMESPACE),
        ]

    def _drifted(self, where: str | None = None) -> None:
        """`where` is a namespace or the mark of a port; None is anywhere."""
        if where in (None, NAMESPACE, _LISTENER):
            self.is_trusted = False
            self._on_drift()

    def _check_bridge(self, _: object) -> None:
        if self.is_trusted and not self._bridge_is_right():
            self._drifted()
