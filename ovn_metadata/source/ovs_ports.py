"""The guests on plain Open vSwitch bridges, from the keys that libvirt and Nova write on them.

An attachment is one ofport of one bridge, with the one port that has it.
"""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Collection, Iterable

from ovn_metadata import model
from ovn_metadata.config import Config
from ovn_metadata.datapath.br_meta.fence import has_guest_keys
from ovn_metadata.datapath.br_meta.plain_bridge import attachment_id
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.host.openflow import HIGHEST_OFPORT
from ovn_metadata.model import Attachment, Port
from ovn_metadata.ovs.vswitch import Interface, Vswitch
from ovn_metadata.source.base import View
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance, fold_uuid

LOG = logging.getLogger(__name__)


def _mac_of(interface: Interface, filed_mac: str) -> str:
    return model.parse_mac(interface.external_ids.get("attached-mac") or filed_mac)


def port_of(
    interface: Interface,
    named_by: Instance | None,
    by_id: Callable[[str], Instance | None],
    *,
    twins: Iterable[Interface] = (),
    rival: str = "",
    not_yet: Callable[[tuple[str, str]], str] = lambda _: "",
) -> Port:
    """Return a guest's port. `named_by` is the instance whose file names its iface-id.

    `twins` are other ports with the same iface-id; `rival` has a claim on its ofport. `not_yet`
    says why a file may yet name a port or an id.
    """
    name = interface.iface_id or interface.name
    instance = named_by.id if named_by else fold_uuid(interface.external_ids.get("vm-id", ""))
    # An Interface row has no project, so only a file can tell it.
    described = named_by or (by_id(instance) if instance else None)
    nics = named_by.nics if named_by else ()
    filed_mac = next((nic.mac for nic in nics if nic.port == fold_uuid(name)), "")
    is_usable = model.is_unicast(mac := _mac_of(interface, filed_mac))
    unsure = (
        "" if described else not_yet(("port", name)) or (instance and not_yet(("id", instance)))
    )
    if unsure:
        refusal = unsure
    elif not instance:
        refusal = "it has no external_ids:vm-id, and no instance file names its iface-id"
    elif not instance.isprintable():
        refusal = "its vm-id holds a control character"
    elif not is_usable:
        refusal = "its external_ids:attached-mac is missing, or is no unicast MAC address"
    elif named_by and mac != filed_mac:
        refusal = (
            f"its attached-mac is {mac}, but {named_by.file} gives that port {filed_mac}; "
            "a clone keeps the original's interfaceid, and needs one of its own"
        )
    elif named_by and any(_mac_of(twin, filed_mac) == mac for twin in twins):
        refusal = "another port has the same iface-id"
    elif rival:
        refusal = f"port {rival!r} asks for its ofport, and may have got it"
    else:
        refusal = ""
    return Port(
        name,
        instance,
        described.project if described else "",
        interface.uuid,
        (mac,) if is_usable else (),
        refusal=refusal,
        is_pending=bool(unsure or rival),
        needs_ofport_check=True,
    )


def rival_of(holder: Interface, claimants: Iterable[Interface]) -> str:
    """Return a port that may be given `holder`'s ofport before the database says so.

    ovs-vswitchd takes an ofport from its holder for one that requests it, unless both do.
    """
    for other in claimants:
        keeps_it = holder.requested_ofport == holder.ofport and other.ofport not in (
            None,
            holder.ofport,
        )
        if other.uuid != holder.uuid and not keeps_it:
            return other.name
    return ""


class Interfaces:
    """The `Source` for `bridge`."""

    def __init__(
        self,
        config: Config,
        vswitch: Vswitch,
        instances: InstanceDirectory,
        wake: Callable[[], None],
    ) -> None:
        self._bridges: Collection[str] = config.flow.bridges
        self._needs_project = config.has_remote_backend
        self._vswitch, self._instances, self._wake = vswitch, instances, wake
        self._lock = threading.Lock()
        # By attachment, and then by row: the interfaces that have that ofport, or request it.
        self._claims: dict[str, dict[str, Interface]] = {}
        self._by_iface_id: dict[str, dict[str, Interface]] = {}  # and then by row
        self._unopened: set[str] = set()  # rows of guests that have no ofport yet
        self._dirty: set[str] = set()
        self._missing: set[str] = set()  # bridges
        self._has_warned = False
        vswitch.subscribe(self._follow)

    def instance_files_changed(self) -> None:
        with self._lock:
            self._dirty.update(self._claims)
        self._wake()

    def poll(self) -> View:
        if not self._vswitch.loaded:
            return View({}, loaded=False, complete=False)
        self._report_missing_bridges()
        with self._lock:
            changed = {attachment: self._attachment(attachment) for attachment in self._dirty}
            self._dirty, expecting = set(), bool(self._unopened)
        self._report_missing_project(filter(None, changed.values()))
        return View(changed, complete=self._vswitch.database.live, expecting=expecting)

    def _attachment(self, attachment: str) -> Attachment | None:
        claimants = self._claims.get(attachment, {}).values()
        holders = [each for each in claimants if _attachment_at(each, each.ofport) == attachment]
        if not (holder := next(filter(has_guest_keys, holders), None)):
            return None
        same_id = self._by_iface_id.get(fold_uuid(holder.iface_id), {}).values()
        named_by = self._instances.by_port(holder.iface_id) if holder.iface_id else None
        domain = self._instances.ask_libvirt and fold_uuid(holder.external_ids.get("vm-id", ""))
        if named_by and domain and domain != named_by.domain_id:
            named_by = None  # the file may be a deleted domain's, and libvirt not heard yet
        port = port_of(
            holder,
            named_by,
            self._instances.get,
            twins=[each for each in same_id if each.uuid != holder.uuid],
            rival=rival_of(holder, claimants),
            not_yet=self._instances.why_pending,
        )
        is_hosts_own = holder.is_internal and not (port.instance or port.is_pending)
        return None if is_hosts_own else Attachment(attachment, (port,))

    def _follow(self, changed: list[tuple[Interface | None, Interface | None]]) -> None:
        with self._lock:
            for before, after in changed:
                if before and before.bridge in self._bridges:
                    self._index(before, is_present=False)
                if after and after.bridge in self._bridges:
                    self._index(after, is_present=True)
        self._wake()

    def _index(self, interface: Interface, *, is_present: bool) -> None:
        row, held = interface.uuid, _attachment_at(interface, interface.ofport)
        for attachment in filter(
            None, {held, _attachment_at(interface, interface.requested_ofport)}
        ):
            _put(self._claims, attachment, row, interface if is_present else None)
            self._dirty.add(attachment)
        if held and (iface_id := fold_uuid(interface.iface_id)):
            _put(self._by_iface_id, iface_id, row, interface if is_present else None)
            twins = self._by_iface_id.get(iface_id, {}).values()
            self._dirty.update(_attachment_at(twin, twin.ofport) for twin in twins)
        if is_present and interface.ofport is None and has_guest_keys(interface):
            self._unopened.add(row)
        else:
            self._unopened.discard(row)

    def _report_missing_bridges(self) -> None:
        missing = {name for name in self._bridges if not self._vswitch.bridge(name)}
        for name in sorted(missing - self._missing):
            LOG.warning("[flow] bridges: Open vSwitch has no bridge %s; waiting for it", name)
        self._missing = missing

    def _report_missing_project(self, attachments: Iterable[Attachment]) -> None:
        if not self._needs_project or self._has_warned:
            return
        for port in (attachment.ports[0] for attachment in attachments):
            if not (port.project or port.refusal or self._has_warned):
                self._has_warned = True
                LOG.warning(
                    "no instance file gives the project of instance %s, on port %r. Nova and "
                    "'ovn-metadata serve' refuse such guests; give this host a file with its id. "
                    "This is said only once",
                    port.instance,
                    port.name,
                )


def _attachment_at(interface: Interface, ofport: int | None) -> str:
    is_usable = ofport is not None and 0 < ofport <= HIGHEST_OFPORT
    return attachment_id(interface.bridge, ofport or 0) if is_usable else ""


def _put(
    index: dict[str, dict[str, Interface]], key: str, row: str, value: Interface | None
) -> None:
    if value is not None:
        index.setdefault(key, {})[row] = value
        return
    index.get(key, {}).pop(row, None)
    if not index.get(key):
        index.pop(key, None)


def make(parts: Parts) -> Interfaces:
    source = Interfaces(parts.config, parts.vswitch, parts.instances, parts.wake)
    parts.instances.subscribe(lambda _: source.instance_files_changed())
    return source
