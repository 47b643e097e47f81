"""The guests on plain Open vSwitch bridges, from the keys that libvirt and Nova write on them.

An attachment is one ofport of one bridge, with the one port that has it.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from ovn_metadata import model
from ovn_metadata.datapath.br_meta.fence import has_guest_keys
from ovn_metadata.datapath.br_meta.plain_bridge import attachment_id
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.host.openflow import HIGHEST_OFPORT
from ovn_metadata.model import Attachment, Port
from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.source.base import View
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
    has_asked = holder.requested_ofport == holder.ofport
    for other in claimants:
        keeps_it = has_asked and other.ofport not in (None, holder.ofport)
        if other.uuid != holder.uuid and not keeps_it:
            return other.name
    return ""


class _Holder(NamedTuple):
    """The guest's interface that has an ofport, with all else in the database that bears on it."""

    interface: Interface
    twins: list[Interface]
    rival: str


def _holders(interfaces: Iterable[Interface]) -> dict[str, _Holder]:
    """Return each guest's interface that has an ofport, by attachment."""
    holding: dict[str, Interface] = {}
    by_iface_id: dict[str, list[Interface]] = defaultdict(list)
    requests: dict[tuple[str, int | None], list[Interface]] = defaultdict(list)
    for each in interfaces:
        requests[each.bridge, each.requested_ofport].append(each)
        if 0 < (ofport := each.ofport or 0) <= HIGHEST_OFPORT and has_guest_keys(each):
            holding[attachment_id(each.bridge, ofport)] = each
            by_iface_id[fold_uuid(each.iface_id)].append(each)
    return {
        attachment: _Holder(
            each,
            [it for it in by_iface_id[fold_uuid(each.iface_id)] if it.iface_id and it is not each],
            rival_of(each, requests.get((each.bridge, each.ofport), ())),
        )
        for attachment, each in holding.items()
    }


class Interfaces:
    """The `Source` for `bridge`."""

    def __init__(self, parts: Parts) -> None:
        self._bridges = parts.config.flow.bridges
        self._needs_project = parts.config.has_remote_backend
        self._vswitch, self._instances, self._wake = parts.vswitch, parts.instances, parts.wake
        self._holders: dict[str, _Holder] = {}
        self._missing: set[str] = set()  # bridges
        self._is_outdated = self._have_files_changed = self._is_expecting = self._is_live = False
        self._vswitch.subscribe(self._ports_changed)
        self._instances.subscribe(self._files_changed)

    def _ports_changed(self, changed: Collection[object]) -> None:
        if changed:
            self._is_outdated = True
        if changed or self._is_live != self._vswitch.database.live:  # and not for each barrier
            self._wake()

    def _files_changed(self, _: object) -> None:
        self._is_outdated = self._have_files_changed = True
        self._wake()

    def poll(self) -> View:
        if not self._vswitch.loaded:
            return View({}, loaded=False, complete=False)
        self._is_live = self._vswitch.database.live
        self._report_missing_bridges()
        changed = self._look_again() if self._is_outdated else {}
        self._report_missing_project(filter(None, changed.values()))
        return View(changed, complete=self._is_live, expecting=self._is_expecting)

    def _look_again(self) -> dict[str, Attachment | None]:
        """Return the attachments that may have changed."""
        self._is_outdated = False  # before reading, so that a change meanwhile is not lost
        if is_all := self._have_files_changed:
            self._have_files_changed = False
        ours = [each for each in self._vswitch.interfaces() if each.bridge in self._bridges]
        self._is_expecting = any(each.ofport is None and has_guest_keys(each) for each in ours)
        before, self._holders = self._holders, _holders(ours)
        return dict.fromkeys(before.keys() - self._holders) | {
            attachment: self._attachment(attachment, *holder)
            for attachment, holder in self._holders.items()
            if is_all or holder != before.get(attachment)
        }

    def _attachment(
        self, attachment: str, holder: Interface, twins: list[Interface], rival: str
    ) -> Attachment | None:
        files = self._instances
        named_by = files.by_port(holder.iface_id) if holder.iface_id else None
        domain = files.ask_libvirt and fold_uuid(holder.external_ids.get("vm-id", ""))
        if named_by and domain and domain != named_by.domain_id:
            named_by = None  # the file may be a deleted domain's, and libvirt not heard yet
        port = port_of(
            holder, named_by, files.get, twins=twins, rival=rival, not_yet=files.why_pending
        )
        is_hosts_own = holder.is_internal and not (port.instance or port.is_pending)
        return None if is_hosts_own else Attachment(attachment, (port,))

    def _report_missing_bridges(self) -> None:
        missing = {name for name in self._bridges if not self._vswitch.bridge(name)}
        for name in sorted(missing - self._missing):
            LOG.warning("[flow] bridges: Open vSwitch has no bridge %s; waiting for it", name)
        self._missing = missing

    def _report_missing_project(self, attachments: Iterable[Attachment]) -> None:
        for port in (attachment.ports[0] for attachment in attachments):
            if self._needs_project and not (port.project or port.refusal):
                self._needs_project = False
                LOG.warning(
                    "no instance file gives the project of instance %s, on port %r. Nova and "
                    "'ovn-metadata serve' refuse such guests; give this host a file with its id. "
                    "This is said only once",
                    port.instance,
                    port.name,
                )
