"""The kernel's links of one type, and the instances that they belong to. Each is an attachment.

What libvirt says of a link goes first, and then what the instance files say. A change
to a link, an instance or a domain has only the links that it concerns looked at again.
"""

from __future__ import annotations

import collections
import contextlib
import math
import queue
import re
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.redirect import link_types
from ovn_metadata.datapath.redirect.link_types import LIBVIRT_SETTLES_S
from ovn_metadata.host.kernel import netlink
from ovn_metadata.host.kernel.links import Link
from ovn_metadata.model import Attachment
from ovn_metadata.source.base import View
from ovn_metadata.source.links import plan
from ovn_metadata.source.links.plan import Claim
from ovn_metadata.store.instance import Instance
from ovn_metadata.system import watcher
from ovn_metadata.system.boot_state import BootState

# The ages between which the guest of a link that libvirt made is kept waiting for an owner.
WAITS_FROM_S, WAITS_UNTIL_S = 1, 120

_UNANSWERED = "no instance"  # a key; no link's name has a space


def _ending(mac: str) -> str:
    """A tap shares the last five octets with its guest."""
    return mac[3:]


def _is_named_by_libvirt(link: Link) -> bool:
    return bool(re.fullmatch(r"(vnet|macvtap)\d+", link.name))


class _Served(NamedTuple):
    """What a link was last served with."""

    guest_mac: str = ""
    has_lease: bool = False


def _parse_state(fields: dict[str, Any], _: object) -> tuple[dict[int, str], dict[int, _Served]]:
    """Version 1 stored the MACs of served links, and nothing else."""
    served = fields.get("served", dict.fromkeys(fields["macs"], ()))
    return (
        {int(index): str(mac) for index, mac in fields["macs"].items()},
        {int(index): _Served(*each) for index, each in served.items()},
    )


class Links:
    """The source of the tap or the macvtap datapath."""

    def __init__(self, name: str, parts: Parts) -> None:
        self._kind, self._wake = link_types.named(name).kind, parts.wake
        self._directory, self._libvirt = parts.instances, parts.libvirt
        self._has_ovs, self._answers_dhcp = parts.config.uses("vswitch"), parts.config.answer_dhcp
        self._state = BootState(parts.config.state.private / f"{name}-macs.json")
        self._first_macs, self._served = self._state.load(_parse_state) or ({}, {})
        self._saved: object = None
        self._events, self._listener = netlink.Events(), watcher.Task(self._on_events)
        self._is_loaded = self._had_libvirt = False
        self._links: dict[int, Link] = {}
        self._attachments: dict[int, Attachment] = {}
        self._new_since: dict[int, float] = {}  # when a link appeared, or first came up
        self._undecided: set[int] = set()  # links that are new or wait, and so change with time
        self._timer = watcher.Task(lambda: self._invalidate(self._undecided.copy()))
        # What to identify again: links by index, name, MAC ending or instance, or _UNANSWERED.
        self._stale: queue.SimpleQueue[int | str] = queue.SimpleQueue()
        parts.at_start.append(self._read_links)  # a link made once we are ready must count as new
        self._directory.subscribe(self._instances_changed)
        if self._libvirt:
            self._libvirt.subscribe(self._invalidate)

    def _instances_changed(self, instances: list[Instance]) -> None:
        nics = [nic for instance in instances for nic in instance.nics]
        names = [*(instance.id for instance in instances), *(nic.tap for nic in nics)]
        self._invalidate([_UNANSWERED, *names, *(_ending(nic.mac) for nic in nics)])

    def _invalidate(self, links_or_keys: Iterable[int | str]) -> None:
        for each in links_or_keys:
            self._stale.put(each)
        self._wake()

    def _on_events(self) -> None:
        self._listener.unfollow(self._events.fileno())  # until `poll` has taken them
        self._wake()

    def poll(self) -> View:
        """Return what changed. This takes the kernel's events itself, so it is never behind."""
        has_libvirt = not self._libvirt or self._libvirt.has_answered
        self._read_links()
        keys = {self._stale.get() for _ in range(self._stale.qsize())}
        keys.update(() if has_libvirt == self._had_libvirt else self._links)
        self._had_libvirt = has_libvirt
        changed = self._update(keys) if keys else {}
        return View(changed, loaded=has_libvirt, complete=has_libvirt, expecting=not has_libvirt)

    def _update(self, keys: set[int | str]) -> dict[str, Attachment | None]:
        changed, by_mac = dict[str, Attachment | None](), collections.defaultdict(list)
        stale = {key for key in keys if isinstance(key, int)}
        for index, link in self._links.items():
            by_mac[link.mac].append(link)
            port = self._attachments[index].ports[0] if index in self._attachments else None
            owner = port.instance if port and not port.refusal else _UNANSWERED
            if not keys.isdisjoint([link.name, _ending(link.mac), owner]):
                stale.add(index)
        self._undecided -= stale
        for index in stale:
            found = self._links.get(index)
            attachment = self._identify(found, by_mac[found.mac]) if found else None
            if attachment != self._attachments.pop(index, None):
                changed[link_types.attachment_id(index)] = attachment
            if attachment:
                self._attachments[index] = attachment
        if self._undecided:
            self._timer.wake(LIBVIRT_SETTLES_S)
        if self._saved != (self._first_macs, self._served):
            self._saved = dict(self._first_macs), dict(self._served)
            self._state.save(macs=self._first_macs, served=self._served)
        return changed

    def _read_links(self) -> None:
        if (events := self._events.take()) is None or not self._is_loaded:
            with netlink.Socket() as route:
                present = {link.ifindex: link for link in route.links()}
            events = [
                (0, at, present.get(at)) for at in {*self._links, *self._first_macs, *present}
            ]
        for _, index, link in events:
            self._put(index, link)
        self._is_loaded = True
        self._listener.follow(self._events.fileno())

    def _put(self, index: int, link: Link | None) -> None:
        old = self._links.pop(index, None)
        is_of_kind = link and link.kind == self._kind and link.mac  # a VPN's tun has no MAC
        new = link if is_of_kind else None
        if new:
            self._links[index] = new
        else:
            self._first_macs.pop(index, None)
            self._served.pop(index, None)
            self._new_since.pop(index, None)
        if old == new:
            return
        self._stale.put(index)
        for each in filter(None, [old, new]):
            self._stale.put(_ending(each.mac))
        was_open = old and old.kind == "tun" and old.has_carrier
        if self._libvirt and was_open and not (new and new.has_carrier):
            self._libvirt.invalidate(index)  # a tap that outlives its guest may pass to another
        if new and self._is_loaded and not (old and old.up) and index not in self._first_macs:
            self._new_since[index] = time.monotonic()

    def _age_s(self, link: Link) -> float:
        return time.monotonic() - self._new_since.get(link.ifindex, -math.inf)

    def _identify(self, link: Link, namesakes: list[Link]) -> Attachment | None:
        if self._age_s(link) < WAITS_FROM_S and link.ifindex not in self._served:
            self._undecided.add(link.ifindex)
        is_settled = self._age_s(link) >= LIBVIRT_SETTLES_S
        if link.up and is_settled:  # until then, whoever made it may yet give it its MAC
            self._first_macs.setdefault(link.ifindex, link.mac)
        if not (is_settled or self._libvirt) and _is_named_by_libvirt(link):
            return self._attachments.get(link.ifindex)
        claims = {
            each: claim for each in namesakes if (claim := self._claim(each) or self._wait(each))
        }
        if link not in claims:
            return None
        had_lease = self._served.get(link.ifindex, _Served()).has_lease
        attachment = plan.attachment(link, claims, self._first_macs, self._answers_dhcp, had_lease)
        if link.up and not (port := attachment.ports[0]).refusal:
            self._first_macs.setdefault(link.ifindex, link.mac)
            has_lease = isinstance(attachment, link_types.GuestLink) and bool(attachment.lease)
            self._served[link.ifindex] = _Served(port.macs[0], has_lease)
        return attachment

    def _guest_mac(self, link: Link) -> str:
        """Guess the guest's MAC. A tap's differs in the first octet, which is 52 by default."""
        if link.kind != "tun":
            return link.mac
        if known := self._served.get(link.ifindex, _Served()).guest_mac:
            return known
        with contextlib.suppress(OSError):  # the bridge's table: 16 bytes each, a MAC first
            table = Path("/sys/class/net", link.name, "master/brforward").read_bytes()
            for mac in (table[at : at + 6].hex(":") for at in range(0, len(table), 16)):
                if plan.tap_mac(mac) == link.mac:
                    return mac
        return f"52:{_ending(link.mac)}"

    def _claim(self, link: Link) -> Claim | None:
        """Return whose a link is, or why its guest gets no answer. None: it is not ours."""
        directory, was_served = self._directory, link.ifindex in self._served
        if not self._had_libvirt:
            return None
        if self._libvirt and (owner := self._libvirt.owners.get(link.ifindex)):
            mac = link.mac if link.mode else owner.mac  # a macvtap follows a trusted guest's MAC
            if instance := directory.by_domain(owner.uuid):
                return Claim(instance, mac)
            cause = directory.why_pending(("id", owner.uuid)) or f"domain {owner.uuid} has gone"
            return Claim(None, mac, cause, is_pending=True)
        is_tap = link.kind == "tun"
        if claim := (
            plan.claim_tap(directory, link)
            if is_tap
            else plan.claim_macvtap(directory, link, was_served)
        ):
            return claim
        # Whatever becomes of its file, a guest stays ours until it lets go of its link.
        is_ours = bool(link.instance) or (was_served and (link.has_carrier or not is_tap))
        mac, named_only = self._guest_mac(link), not (is_ours or self._is_guests(link))
        causes = [
            directory.why_pending(claim, named_only=named_only)
            for claim in [("mac", mac), ("tap", link.name)]
        ]
        if cause := next(filter(None, [*causes, *(directory.problems() if is_ours else ())]), ""):
            return Claim(None, mac, cause, is_pending=True, rank=())
        refusal = f"no valid instance file has a NIC with MAC {mac}"
        return Claim(None, mac, refusal, rank=()) if is_ours else None

    def _is_guests(self, link: Link) -> bool:
        """Return whether a link that nobody claims looks like one of a guest that we serve."""
        if link.kind != "tun":
            return True
        if not link.mac.startswith(("fe", "fa")):
            return False
        if not link.master:  # routed, or a port of Open vSwitch's userspace datapath
            return not self._has_ovs
        with netlink.Socket() as route:
            return bool((master := route.link(link.master)) and master.kind == "bridge")

    def _wait(self, link: Link) -> Claim | None:
        """Keep the guest of a link waiting, if libvirt or a file may be about to claim it."""
        age_s = self._age_s(link)
        if self._had_libvirt:
            is_due = age_s < WAITS_UNTIL_S and _is_named_by_libvirt(link)
        else:
            is_due = link.up
        # One that was served before we started is wired already, and to its guest's real MAC.
        if age_s < WAITS_FROM_S or link.ifindex in self._served or not is_due:
            return None
        cause = "libvirt has not said whose it is" if self._libvirt else "no instance file has it"
        if not self._is_guests(link):
            return None
        self._undecided.add(link.ifindex)
        return Claim(None, self._guest_mac(link), cause, True)
