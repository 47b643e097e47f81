"""The kernel's macvtap links, and the instances that they belong to. Each link is an attachment."""

from __future__ import annotations

import collections
import json
import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.datapath.redirect import link_events
from ovn_metadata.datapath.source import View
from ovn_metadata.errors import Error
from ovn_metadata.host import links, rtnetlink
from ovn_metadata.host.links import Link
from ovn_metadata.model import Attachment, Port, Unservable, macvtap_attachment_id
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance
from ovn_metadata.system import files

LOG = logging.getLogger(__name__)

RETRY_S = 1
FORMAT = 1


class Claim(NamedTuple):
    """What the instance files say of one MAC."""

    instance: Instance | None = None
    doubt: str = ""  # why they name no instance, though they may mean to


def claims(directory: InstanceDirectory, macs: Iterable[str]) -> dict[str, Claim]:
    found = {}
    for mac in macs:
        if instance := directory.by_mac(mac):
            found[mac] = Claim(instance)
        elif claimants := directory.claimants(("macvtap MAC", mac)):
            found[mac] = Claim(doubt=f"its instance file is refused: {' and '.join(claimants[:3])}")
        else:
            found[mac] = Claim()
    # A file need not say how a NIC is attached if another program, such as libvirt, does that.
    if unclaimed := {mac for mac, claim in found.items() if claim == Claim()}:
        for instance in directory.instances():
            for mac in unclaimed & {nic.mac for nic in instance.nics if not nic.port}:
                found[mac] = (
                    Claim(instance)
                    if found[mac] == Claim()
                    else Claim(doubt=f"several instance files have a NIC with MAC {mac}")
                )
    return found


def plan(
    macvtaps: Iterable[Link],
    claims: Mapping[str, Claim],
    first_macs: Mapping[int, str],
    *,
    files_are_sound: bool,
) -> dict[str, Attachment]:
    """Return the attachments. `first_macs` has the MAC by which each link was first identified."""
    macvtaps = list(macvtaps)
    # A link's rank says how well it is proven to be its MAC's owner.
    ranks = {
        link: (bool(link.instance), first_macs.get(link.ifindex) == link.mac, link.up)
        for link in macvtaps
    }
    by_mac = collections.defaultdict(list)
    for link in macvtaps:
        by_mac[link.mac].append(link)
    attachments: dict[str, Attachment] = {}
    for link in macvtaps:
        claim, first_mac = claims[link.mac], first_macs.get(link.ifindex, link.mac)
        # A file that cannot be read must not leave a guest at the mercy of its network.
        is_kept = link.ifindex in first_macs and (not files_are_sound or first_mac != link.mac)
        if claim == Claim() and not link.instance and not is_kept:
            continue
        rivals = [
            other for other in by_mac[link.mac] if other != link and ranks[other] >= ranks[link]
        ]
        attachment = _attachment(link, claim, _refusal(link, claim, first_mac, rivals))
        attachments[attachment.id] = attachment
    return attachments


def _refusal(link: Link, claim: Claim, first_mac: str, rivals: list[Link]) -> str:
    if first_mac != link.mac:  # libvirt lets a trusted guest do that
        return f"its MAC has changed from {first_mac} to {link.mac}"
    if not claim.instance:
        return claim.doubt or f"no valid instance file has a NIC with MAC {link.mac}"
    if link.instance not in ("", claim.instance.id):
        return f"it was made for instance {link.instance}, but its MAC is now {claim.instance.id}'s"
    return f"{rivals[0].name} has the same MAC" if rivals else ""


def _attachment(link: Link, claim: Claim, refusal: str) -> Attachment:
    owner = None if refusal else claim.instance
    port = Port(
        link.name,
        owner.id if owner else link.instance,
        owner.project if owner else "",
        plug_id=str(link.ifindex),
        macs=(link.mac,),
        refusal=refusal,
    )
    attachment_id = macvtap_attachment_id(link.ifindex)
    if link.mode == "source":  # there, a frame from the wire can look like one of our replies
        return Unservable(
            attachment_id, (port,), f"{link.name} is in source mode, which is not served"
        )
    return Attachment(attachment_id, (port,))


class FirstMacs:
    """The MAC by which each link was first identified, on disk until the host reboots."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self.by_index: dict[int, str] = {}
        try:
            stored = json.loads(path.read_bytes())
            if (stored["format"], stored["boot"]) == (FORMAT, self._boot):
                self.by_index = {int(index): str(mac) for index, mac in stored["macs"].items()}
        except FileNotFoundError:
            pass
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            LOG.warning("ignoring %s: %r", path, error)

    def update(self, by_index: dict[int, str]) -> None:
        if by_index != self.by_index:
            self.by_index = by_index
            stored = {"format": FORMAT, "boot": self._boot, "macs": by_index}
            try:
                files.replace(self._path, json.dumps(stored).encode(), 0o600)
            except OSError as error:
                LOG.warning("cannot write %s: %s", self._path, error)


class Macvtaps:
    """Follows the links in a thread, for reading them waits for the kernel's lock."""

    def __init__(
        self, directory: InstanceDirectory, first_macs: FirstMacs, wake: Callable[[], None]
    ) -> None:
        self._directory, self._first_macs, self._wake = directory, first_macs, wake
        self._news = threading.Condition()
        self._touched: set[int | None] = {None}  # None: any link may have changed
        self._links: dict[int, Link] | None = None
        self._is_stale = False
        self._attachments: dict[str, Attachment] = {}

    def start(self) -> None:
        link_events.listen(link_events.LINKS, self._on_event)
        threading.Thread(target=self._follow, name="macvtaps", daemon=True).start()

    def instance_files_changed(self) -> None:
        self._is_stale = True
        self._wake()

    def poll(self) -> View:
        with self._news:
            macvtaps, is_stale, self._is_stale = self._links, self._is_stale, False
        if macvtaps is None:
            return View({}, loaded=False, complete=False)
        if not is_stale:
            return View({})
        before, self._attachments = self._attachments, self._identify(macvtaps)
        return View(
            {
                attachment_id: self._attachments.get(attachment_id)
                for attachment_id in {*before, *self._attachments}
                if before.get(attachment_id) != self._attachments.get(attachment_id)
            }
        )

    def _identify(self, macvtaps: Mapping[int, Link]) -> dict[str, Attachment]:
        recorded = self._first_macs.by_index
        first = {index: mac for index, mac in recorded.items() if index in macvtaps}
        found = claims(self._directory, {link.mac for link in macvtaps.values()})
        are_sound = not self._directory.problems()
        attachments = plan(macvtaps.values(), found, first, files_are_sound=are_sound)
        # A link that is not up yet may not have been given its MAC yet.
        self._first_macs.update(
            {
                index: link.mac
                for index, link in macvtaps.items()
                if link.up
                and (attachment := attachments.get(macvtap_attachment_id(index)))
                and not attachment.ports[0].refusal
            }
            | first
        )
        return attachments

    def _on_event(self, event: link_events.Event | None) -> None:
        if not event or event.may_be_macvtap or event.ifindex in (self._links or ()):
            with self._news:
                self._touched.add(event.ifindex if event else None)
                self._news.notify()

    def _follow(self) -> None:
        while True:
            with self._news:
                self._news.wait_for(lambda: self._touched)
                touched, self._touched = self._touched, set()
            try:
                macvtaps = self._read(touched)
            except (Error, OSError) as error:
                LOG.warning("%s; trying again", error)
                self._on_event(None)
                time.sleep(RETRY_S)
                continue
            with self._news:
                self._links, self._is_stale = macvtaps, True
            self._wake()

    def _read(self, touched: set[int | None]) -> dict[int, Link]:
        with rtnetlink.session("list the macvtap links") as route:
            if None in touched or self._links is None:
                return {link.ifindex: link for link in links.of_kind(route, "macvtap")}
            now = (links.get(route, index) for index in filter(None, touched))
            return {
                **{index: link for index, link in self._links.items() if index not in touched},
                **{link.ifindex: link for link in now if link and link.kind == "macvtap"},
            }
