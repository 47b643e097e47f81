"""The fence: nftables tables on the host that drop what guests' links send for us.

That is metadata traffic, and the DHCP of a NIC that has a static address.

It sees only what no tc filter has redirected: the frames of a link that is new, that belongs to
nobody, or whose qdiscs were just deleted. It knows a guest by libvirt's name for a tap, or by a
name or MAC of an instance, so it covers links that are made while no agent runs.

nftables sees what a macvtap sends before tc does, so a macvtap is fenced on its lower link.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import re
import socket
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ovn_metadata.datapath.parts import Parts
from ovn_metadata.datapath.redirect import link_types, nft
from ovn_metadata.datapath.redirect.link_types import TAP, LinkType, Wired
from ovn_metadata.dhcp import lease
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import netlink
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6, is_mac
from ovn_metadata.store.instance import Instance
from ovn_metadata.system import conditions, files, watcher

FORMAT = 1  # of the file that `remembered` reads
COALESCE_S, REFRESH_S, RETRY_S = 0.1, 1, 5  # after a change of instances, of links, and a failure

# cloud-init's Ec2 source also asks at the second. We do not answer there, and nor may another.
_IPV6 = f"{{ {METADATA_IPV6}, fd00:ec2::254 }}"
_TO_METADATA = [
    ("ip", f"ip daddr {METADATA_IPV4}"),
    ("ip6", f"ip6 daddr {_IPV6}"),
    ("arp", f"arp daddr ip {METADATA_IPV4}"),
]
_FROM_METADATA = [(kind, match.replace("daddr", "saddr")) for kind, match in _TO_METADATA]
_DROP_DHCP = "ether saddr @leased ether type ip ip protocol udp udp sport 68 udp dport 67 drop"
_QEMU = "52:54:00"  # how the MACs that libvirt chooses begin
_PRIORITY = -450  # before connection tracking, NAT and any firewall

_is_link_name = re.compile(r"[\w.+@-]{1,15}", re.ASCII).fullmatch  # one that nft reads as it is


class Guests(NamedTuple):
    """The guests that the fence covers, beside those that it knows by libvirt's names and MACs."""

    is_complete: bool = False  # or the fence also keeps the guests that it has
    links: Collection[str] = ()  # taps, or the lower links of macvtaps
    macs: Collection[str] = ()
    host_macs: Collection[str] = ()  # spared: the host may be a QEMU guest itself
    leased: Collection[str] = ()  # the MACs whose DHCP is ours to answer


def remembered(path: Path) -> Guests:
    """Return the guests that an agent last knew, even before the host's reboot.

    They count until the files are read and libvirt answers, which it does only after its autostart.
    """
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        if (saved := json.loads(path.read_bytes()))["format"] == FORMAT:
            macs, leased = (list(filter(is_mac, saved[key])) for key in ("macs", "leased"))
            return Guests(False, list(filter(_is_link_name, saved["links"])), macs, (), leased)
    return Guests()


class Fence:
    """In the agent: keeps a datapath's fence up to date with the instances and the wired links."""

    def __init__(self, link_type: LinkType, parts: Parts, wired: dict[str, Wired]) -> None:
        self._link_type, self._parts, self._name = link_type, parts, link_type.datapath
        self._is_wanted = False
        # It also tells `cleanup`, and an agent without this datapath, to look for the fence.
        self._marker = parts.config.state.private / f"{self._name}-fence"
        self._wired = wired  # the driver's, by attachment
        self._lowers: set[int] = set()  # every link that has had a guest's macvtap
        self._loaded: Guests | None = None
        self._last, self._digest = Guests(), ""
        self._task, self._saver = watcher.Task(self._update), watcher.Task(self._save)

    def start(self) -> None:
        """Return once it is up, so that systemd starts libvirt only then."""
        self._is_wanted = True
        self._last = remembered(self._marker)
        with contextlib.suppress(OSError):
            self._marker.touch()
        self._update()
        for each in filter(None, [self._parts.instances, self._parts.libvirt]):
            each.subscribe(lambda _: self._task.wake(COALESCE_S))
        self._task.wake()

    def refresh(self) -> None:
        self._task.wake(REFRESH_S)

    def verify(self, digest: str) -> None:
        """Load it again if the kernel's differs, as after a reload of the host's firewall."""
        if digest != self._digest:
            self._loaded = None
            self._task.wake()

    def is_left_over(self, digest: str) -> bool:
        return not self._is_wanted and bool(digest or self._marker.exists())

    def remove(self) -> None:
        set_fence(self._name, None)
        self._marker.unlink(missing_ok=True)

    def _update(self) -> float | None:
        if not self._is_wanted or (guests := self._guests()) == self._loaded:
            return None
        try:
            self._digest, self._loaded = set_fence(self._name, guests), guests
        except Exception as error:  # also a helper that is being replaced
            detail = f"a new {self._name} link is not fenced, so a stranger may answer it: {error}"
            conditions.set("fence", detail, self._name)
            return RETRY_S
        conditions.clear("fence", self._name)
        if guests.is_complete:
            self._last = guests
            self._saver.wake()
        return None

    def _save(self) -> float | None:
        content = json.dumps({"format": FORMAT, **self._last._asdict()})
        with contextlib.suppress(OSError):
            files.replace(self._marker, content.encode())
            return None
        return RETRY_S

    def _guests(self) -> Guests:
        parts, wired = self._parts, self._wired.copy().values()
        last = Guests() if (is_complete := parts.instances.is_loaded) else self._last
        instances = parts.instances.instances(even_refused=True)
        nics = [nic for each in instances for nic in each.nics if nic.mac and not nic.port]
        macs, names, host_macs = set(last.macs), set(last.links), set[str]()
        macs |= {each.attachment.ports[0].macs[0] for each in wired}
        if self._link_type is TAP:
            macs |= {nic.mac for nic in nics if not nic.macvtap}
            names |= {nic.tap for nic in nics}
        else:
            macs |= {nic.mac for nic in nics if not nic.tap}
            self._lowers |= {each.link.lower for each in wired if not each.link.lower_is_elsewhere}
            names |= {nic.macvtap.link for nic in nics if nic.macvtap}
            names |= parts.libvirt.lowers if parts.libvirt else set()
            names.add(parts.config.macvtap.default_link)
            with netlink.Socket() as route:
                present = route.links()
            names = {at.name for at in present if at.ifindex in self._lowers or at.name in names}
            # In passthru mode the lower link has the guest's MAC.
            host_macs = {
                each.mac for each in present if each.mac in macs or each.mac.startswith(_QEMU)
            } - {each.mac for each in present if each.kind == "macvtap"}
        leased = self._leased(instances, last.leased) if parts.config.answer_dhcp else set()
        links = sorted(filter(_is_link_name, names))
        return Guests(is_complete, links, sorted(macs), sorted(host_macs), sorted(leased))

    def _leased(self, instances: Iterable[Instance], known: Iterable[str]) -> set[str]:
        """Return the MACs with a static address, less those that a link without one has too."""
        leased = set(known) | {
            nic.mac
            for each in instances
            for nic in each.nics
            if nic.mac and not nic.port and lease.static_address(nic)
            # A deleted domain's file does not count, for its MAC may be another's by now.
            if each.domain_id or nic.tap or nic.macvtap or not self._parts.libvirt
        }
        for wired, _, _ in self._wired.copy().values():
            if not (wired.lease or wired.ports[0].is_pending):
                leased.discard(wired.ports[0].macs[0])
        return leased


@privileged
def set_fence(datapath: str, guests: Sequence[Any] | None) -> str:
    """Load the fence for these `Guests`, or with None remove it. Return its digest."""
    link_type = link_types.named(datapath)
    if guests is None:
        tables = [f"table {family} {link_type.namespace}" for family in link_type.families]
        nft.run(f"{verb} {table}" for table in tables for verb in ("add", "delete"))
    else:
        load(link_type, Guests(*guests))
    return digest(link_type)


def digest(link_type: LinkType) -> str:
    """Return a digest of the rules as the kernel has them; empty if there are none."""
    with netlink.Nftables() as kernel:
        tables = [kernel.rules(family, link_type.namespace) for family in link_type.families]
    content = b"".join(rule for rules in tables for _, rule in rules)
    return hashlib.sha256(content).hexdigest() if content else ""


def load(link_type: LinkType, guests: Guests) -> None:
    """Make or update the tables, in one transaction."""
    if not all(map(_is_link_name, guests.links)):
        raise HostError("that is not a link's name")
    lines: list[str] = []
    for family in link_type.families:
        table = f"{family} {link_type.namespace}"
        lines += [f"add table {table}", *_macs(table, "macs", guests.macs, guests.is_complete)]
        lines += _macs(table, "leased", guests.leased, guests.is_complete)
        lines += (_taps if link_type is TAP else _macvtaps)(table, guests)
    nft.run(lines)


def _taps(table: str, guests: Guests) -> Iterator[str]:
    """Yield the rules for taps. The bridge family sees those on a bridge, and inet routed ones."""
    yield from _set(table, "taps", "ifname", [f'"{n}"' for n in guests.links], guests.is_complete)
    matches = _TO_METADATA + _FROM_METADATA
    routed = [f"{match} drop" for kind, match in matches if kind != "arp"]
    drops = routed if table.startswith("inet") else _drops(matches)
    yield from nft.chain(table, "guest", [*drops, _DROP_DHCP])
    selectors = ['iifname "vnet*"', "iifname @taps", "ether saddr @macs"]
    rules = [f'meta iifkind "tun" {selector} goto guest' for selector in selectors]
    yield from nft.chain(table, "taps", rules, f"prerouting priority {_PRIORITY}")


def _macvtaps(table: str, guests: Guests) -> Iterator[str]:
    """Yield the rules for lower links. A frame to a neighbour in bridge mode passes the ingress."""
    yield from nft.chain(table, "guest", [*_drops(_TO_METADATA), _DROP_DHCP])
    yield from _macs(table, "host", guests.host_macs, True)
    selectors = ["ether saddr @macs", f"ether saddr & ff:ff:ff:00:00:00 == {_QEMU}:00:00:00"]
    rules = [f"{selector} ether saddr != @host goto guest" for selector in selectors]
    for index, name in socket.if_nameindex():
        for hook in ("ingress", "egress") if name in guests.links else ():
            place = f'{hook} device "{name}" priority {_PRIORITY}'
            yield from nft.chain(table, f"{hook}{index}", rules, place)


def _drops(matches: Iterable[tuple[str, str]]) -> list[str]:
    return [
        f"{tag} type {kind} {match} drop" for kind, match in matches for tag in ("ether", "vlan")
    ]


def _macs(table: str, name: str, macs: Iterable[str], replace: bool) -> Iterator[str]:
    return _set(table, name, "ether_addr", list(map(checks.mac, macs)), replace)


def _set(table: str, name: str, kind: str, members: list[str], replace: bool) -> Iterator[str]:
    yield f"add set {table} {name} {{ type {kind}; }}"
    if replace:
        yield f"flush set {table} {name}"
    if members:
        yield f"add element {table} {name} {{ {', '.join(members)} }}"
