"""The kernel's links of one type, and the instances that they belong to. Each is an attachment.

libvirt's word on a link goes first; failing that, the datapath asks the instance files. A change
to a link, an instance or a domain has only the links that it concerns looked at again.
"""

from __future__ import annotations

import queue
import re
import threading
import time
from collections.abc import Callable, Iterable

from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.redirect import link_events, link_types
from ovn_metadata.datapath.redirect.link_types import LIBVIRT_SETTLES_S, LinkType
from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.model import Attachment
from ovn_metadata.source.base import View
from ovn_metadata.source.links import macvtaps, plan, taps
from ovn_metadata.source.links.first_macs import FirstMacs
from ovn_metadata.source.links.plan import Claim
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance

# Whose the instance files say that a link is, if anyone's. It is told if it was served before.
Claimant = Callable[[InstanceDirectory, Link, bool], Claim | None]

_NAMED_BY_LIBVIRT = re.compile(r"(vnet|macvtap)\d+")
_UNANSWERED = "no instance"  # a key; no link's name has a space


def _ending(mac: str) -> str:
    """A tap shares the last five octets with its guest."""
    return mac[3:]


class Links:
    def __init__(self, parts: Parts, link_type: LinkType, claimant: Claimant) -> None:
        self._kind, self._claimant, self._wake = link_type.kind, claimant, parts.wake
        self._directory, self._libvirt = parts.instances, parts.libvirt
        macs_file = parts.config.state.private / f"{link_type.datapath}-macs.json"
        self._first_macs, self._look_only = FirstMacs(macs_file), parts.look_only
        self._events = link_events.Listener(link_events.LINKS, parts.wake)
        self._is_loaded = False
        self._links: dict[int, Link] = {}
        self._attachments: dict[int, Attachment] = {}
        self._settling: dict[int, float] = {}  # until when libvirt may be at work on a new link
        # A key is a link's name, its MAC's ending, its instance's id, or _UNANSWERED.
        self._keys: dict[int, set[str]] = {}
        self._by_key: dict[str, set[int]] = {}
        self._stale: queue.SimpleQueue[int | str] = queue.SimpleQueue()  # links, and keys
        self._directory.subscribe(self._instances_changed)
        if self._libvirt:
            self._libvirt.subscribe(self._look_at)
        parts.at_start.append(self._events.start)

    def _instances_changed(self, instances: list[Instance]) -> None:
        nics = [nic for instance in instances for nic in instance.nics]
        names = [*(instance.id for instance in instances), *(nic.tap for nic in nics)]
        self._look_at([_UNANSWERED, *names, *(_ending(nic.mac) for nic in nics)])

    def _look_at(self, links_or_keys: Iterable[int | str]) -> None:
        for each in links_or_keys:
            self._stale.put(each)
        self._wake()

    def poll(self) -> View:
        """This reads the kernel's events itself, so that it is never behind them."""
        if self._libvirt and not self._libvirt.has_answered:
            return View({}, loaded=False, complete=False, expecting=True)
        self._read_links()
        now = time.monotonic()
        stale = {index for index, until in self._settling.items() if until <= now}
        for index in stale:
            del self._settling[index]
        while not self._stale.empty():
            each = self._stale.get()
            stale |= self._by_key.get(each, set()) if isinstance(each, str) else {each}
        changed = {}
        for index in stale:
            attachment = self._identify(self._links[index]) if index in self._links else None
            if attachment != self._attachments.pop(index, None):
                changed[link_types.attachment_id(index)] = attachment
            if attachment:
                self._attachments[index] = attachment
            self._index(index)
        if not self._look_only:
            self._first_macs.save()
        return View(changed)

    def _read_links(self) -> None:
        if (events := self._events.take()) is None or not self._is_loaded:
            with netlink.Socket() as route:
                present = {link.ifindex: link for link in route.links()}
            for index in {*self._links, *self._first_macs.by_index, *present}:
                self._put(index, present.get(index))
        else:
            for kind, body in events:
                link = netlink.parse_link(body)
                self._put(link.ifindex, link if kind == netlink.NEW_LINK else None)
        self._is_loaded = True

    def _put(self, index: int, link: Link | None) -> None:
        old, new = self._links.pop(index, None), link if link and link.kind == self._kind else None
        if new:
            self._links[index] = new
        else:
            self._first_macs.by_index.pop(index, None)
            self._settling.pop(index, None)
        if old == new:
            return
        self._index(index)
        self._stale.put(index)
        for each in filter(None, [old, new]):
            self._stale.put(_ending(each.mac))
        was_open = old and old.kind == "tun" and old.has_carrier
        if self._libvirt and was_open and not (new and new.has_carrier):
            self._libvirt.invalidate(index)  # a tap that outlives its guest may pass to another
        if new and not old and self._is_loaded and _NAMED_BY_LIBVIRT.fullmatch(new.name):
            self._settling[index] = time.monotonic() + LIBVIRT_SETTLES_S
            threading.Timer(LIBVIRT_SETTLES_S, self._wake).start()

    def _index(self, index: int) -> None:
        for key in self._keys.pop(index, ()):
            self._by_key[key].remove(index)
            if not self._by_key[key]:
                del self._by_key[key]
        if link := self._links.get(index):
            port = self._attachments[index].ports[0] if index in self._attachments else None
            owner = port.instance if port and not port.refusal else _UNANSWERED
            self._keys[index] = {link.name, _ending(link.mac), owner}
            for key in self._keys[index]:
                self._by_key.setdefault(key, set()).add(index)

    def _identify(self, link: Link) -> Attachment | None:
        namesakes = (self._links[each] for each in self._by_key[_ending(link.mac)])
        claims = {
            each: claim
            for each in namesakes
            if each.mac == link.mac and (claim := self._claim(each))
        }
        if link not in claims or (link.ifindex in self._settling and not self._libvirt):
            return None
        attachment = plan.attachment(link, claims, self._first_macs.by_index.get(link.ifindex))
        if link.up and not attachment.ports[0].refusal:  # else it may not have its MAC yet
            self._first_macs.by_index.setdefault(link.ifindex, link.mac)
        return attachment

    def _claim(self, link: Link) -> Claim | None:
        directory, first_mac = self._directory, self._first_macs.by_index.get(link.ifindex)
        if self._libvirt and (owner := self._libvirt.owners.get(link.ifindex)):
            mac = link.mac if link.mode else owner.mac  # a macvtap follows a trusted guest's MAC
            if instance := directory.by_domain(owner.uuid):
                return Claim(instance, mac)
            why_pending = (
                directory.why_pending(("id", owner.uuid)) or f"domain {owner.uuid} has just gone"
            )
            return Claim(None, mac, why_pending, is_pending=True)
        if claim := self._claimant(directory, link, first_mac == link.mac):
            return claim
        mac = link.mac
        if link.kind == "tun":  # its MAC is not its guest's; libvirt's own start with 52
            before = self._attachments.get(link.ifindex)
            mac = before.ports[0].macs[0] if before else f"52:{_ending(link.mac)}"
        # A file that cannot be read must not leave a guest at the mercy of its network.
        if problems := directory.problems():
            why = directory.why_pending
            why_pending = why(("mac", mac)) or why(("tap", link.name))
            if why_pending or first_mac:
                return Claim(None, mac, why_pending or problems[0], is_pending=True, rank=())
        if link.instance or first_mac not in (None, link.mac):
            refusal = f"no valid instance file has a NIC with MAC {mac}"
            return Claim(None, mac, refusal, bool(directory.why_pending(("mac", mac))), rank=())
        return None


def make(name: str, parts: Parts) -> Links:
    if name == "tap":
        return Links(parts, link_types.TAP, taps.claim)
    return Links(parts, link_types.MACVTAP, macvtaps.claim)
