"""The entry points that connect a guest's link to its datapath's namespace, by a veth pair."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ovn_metadata.datapath.redirect import fence, link_types, nft, tc
from ovn_metadata.datapath.redirect.dhcp_process import DhcpProcess
from ovn_metadata.datapath.redirect.link_types import LinkType
from ovn_metadata.datapath.redirect.namespace import LINK_PREFIX, Namespace, Nic
from ovn_metadata.dhcp.lease import Lease
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import links, netlink, netns
from ovn_metadata.host.kernel.links import Link

_dhcp = {name: DhcpProcess(each.namespace) for name, each in link_types.BY_DATAPATH.items()}


def _outer_name(index: int) -> str:
    return f"ovmtap{index}"


def _mark(link_type: LinkType, index: int | str) -> str:
    """Return the alias of a pair's outer end."""
    return f"ovn-metadata:1:{link_type.datapath}:{index}"


def _index(value: int) -> int:
    return checks.number(value, 1, nft.MAX_INDEX)


def _nics(nics: Sequence[Sequence[Any]]) -> list[Nic]:
    """A lease's options mean nothing here: the unprivileged server passes them to the guest."""
    return [
        Nic(_index(index), checks.mac(mac), lease and Lease(*lease)) for index, mac, lease in nics
    ]


def _ends(host: netlink.Socket, link_type: LinkType, index: int) -> tuple[Link | None, Link | None]:
    """Return the guest's link and the outer end of its pair, each only if it is what it seems."""
    link, outer = host.link(index), host.link(_outer_name(index))
    is_ours = outer and outer.veth_peer and outer.alias == _mark(link_type, index)
    return link if link and link.kind == link_type.kind else None, outer if is_ours else None


def _find_wired(link_type: LinkType) -> list[int]:
    """Return the indices of the links, present or past, for which we have made anything."""
    names = []
    if netns.identity(link_type.namespace):
        with Namespace(link_type.namespace) as inside:
            names = [link.name for link in inside.route.links()] + inside.rules.chains()
    with netlink.Socket() as host:
        present = host.links()
        names += [link.alias for link in present if link.veth_peer]
        ours = re.compile(f"(?:{LINK_PREFIX}|{_mark(link_type, '')})([0-9]+)")
        found = {int(match[1]) for match in map(ours.fullmatch, names) if match}
        others = {link.ifindex for link in present if link.kind == link_type.kind} - found
        return sorted(found | {index for index in others if tc.ours(host, index)})


@privileged
def wire(datapath: str, nics: Sequence[Sequence[Any]]) -> tuple[int, list[dict[str, Any]]]:
    """Connect each `Nic`, or repair its connection.

    Return the DHCP server's pid, and for each an `error`, or its `outer` end and the `changes`.
    """
    link_type, checked = link_types.named(datapath), _nics(nics)
    results: list[dict[str, Any]] = []
    netns.ensure(link_type.namespace)
    with netlink.Socket() as host, Namespace(link_type.namespace) as inside:
        common = ["namespace"] if inside.ensure_common() else []
        with contextlib.suppress(OSError):  # metadata does without; the agent sees no pid
            _dhcp[datapath].tell({nic.ifindex: nic.lease for nic in checked})
        for nic in checked:
            try:
                outer, changes = _wire(host, inside, link_type, nic)
            except (HostError, OSError) as error:
                results.append({"error": str(error)})
            else:
                results.append({"outer": outer.ifindex, "changes": changes + common})
    return _dhcp[datapath].pid, results


def _wire(
    host: netlink.Socket, inside: Namespace, link_type: LinkType, nic: Nic
) -> tuple[Link, list[str]]:
    """Without a sound pair, make a new one: that repairs every fault inside in the same way."""
    link, outer = _ends(host, link_type, nic.ifindex)
    if not link:
        raise HostError("the link has just been removed")
    changes, inner = [], inside.route.link(nic.inner)
    is_pair = outer and inner and (outer.lower, inner.lower) == (inner.ifindex, outer.ifindex)
    if not outer or not is_pair or not outer.up or inside.nic_fault(nic):
        tc.ensure(host, nic.ifindex, link_type.drops)
        inside.delete_links([nic])
        if outer:  # it outlasts its peer if that is in a namespace with no name
            host.delete_links([outer.ifindex])
        outer, changes = _add_veth(host, inside, link_type, nic), ["veth"]
    filters = link_type.filters(nic.ifindex, outer.ifindex, bool(nic.lease))
    if sum(tc.ensure(host, *each) for each in filters):
        changes.append("tc filters")
    return outer, changes


def _add_veth(host: netlink.Socket, inside: Namespace, link_type: LinkType, nic: Nic) -> Link:
    if host.link(name := _outer_name(nic.ifindex)):
        raise HostError(f"the link name {name} is taken by another's link")
    host.add_veth(name, nic.inner, inside.name, peer_mac=nft.SERVER_MAC)
    # The host must neither speak to the guest on this link, nor answer it.
    links.ensure_sysctls({f"ipv6/conf/{name}/disable_ipv6": 1})
    mark = _mark(link_type, nic.ifindex)
    host.set_link(_existing(host, name).ifindex, up=True, arp=False, alias=mark)
    inside.set_rules(nic)
    inside.build(nic, _existing(inside.route, nic.inner).ifindex)
    # Asking has the kernel announce the carriers now, while that is known to be our own work.
    _existing(inside.route, nic.inner)
    return _existing(host, name)


def _existing(route: netlink.Socket, name: str) -> Link:
    if link := route.link(name):
        return link
    raise HostError(f"the new veth {name} has vanished")


@privileged
def unwire(datapath: str, indices: Sequence[int] | None) -> None:
    """Remove all that was made for the links with these indices; with None, end the DHCP server."""
    link_type = link_types.named(datapath)
    if indices is None:
        _dhcp[datapath].stop()
        return
    nics = [Nic(_index(index), "") for index in indices]
    _dhcp[datapath].tell(dict.fromkeys(indices))
    if netns.identity(link_type.namespace):
        with Namespace(link_type.namespace) as inside:
            inside.delete_links(nics)
            for nic in nics:
                inside.set_rules(nic, is_wanted=False)
    with netlink.Socket() as host:
        for index in indices:
            link, outer = _ends(host, link_type, index)
            if outer:
                host.delete_links([outer.ifindex])
            if link and tc.ours(host, index):
                tc.clear(host, index)


class Survey(NamedTuple):
    """What the helper sees of a datapath."""

    fence: str  # its digest
    wired: Sequence[int] = ()  # the links, present or past, for which we have made anything
    foreign_changes: int | None = None  # it changes when another edits the namespace's rules
    faults: Sequence[tuple[str, str]] = ()  # for each NIC: of its filters, and in the namespace
    lease_ages_s: Sequence[int | None] | None = None  # for each NIC, if the DHCP server answers


@privileged
def survey(datapath: str, nics: Sequence[Sequence[Any]] | None, ask_dhcp: bool) -> Sequence[Any]:
    """Return a `Survey` with the faults of `nics`; with None, one with `wired`. Change nothing."""
    link_type, checked = link_types.named(datapath), _nics(nics or ())
    ages_s = _dhcp[datapath].ages_s([nic.ifindex for nic in checked]) if ask_dhcp else None
    found = Survey(fence.digest(link_type), lease_ages_s=ages_s)
    if nics is None:
        return found._replace(wired=_find_wired(link_type))
    if not netns.identity(link_type.namespace):
        return found._replace(faults=[("", f"{link_type.namespace} is missing")] * len(nics))
    with netlink.Socket() as host, Namespace(link_type.namespace) as inside:
        common = inside.common_fault() if nics else ""
        return found._replace(
            foreign_changes=inside.foreign_changes(),
            faults=[
                (_filter_fault(host, link_type, n), common or inside.nic_fault(n)) for n in checked
            ],
        )


def _filter_fault(host: netlink.Socket, link_type: LinkType, nic: Nic) -> str:
    link, outer = _ends(host, link_type, nic.ifindex)
    if not link or not outer or not outer.up:
        return f"the link or its veth {_outer_name(nic.ifindex)} is missing or down"
    for index, wanted in link_type.filters(nic.ifindex, outer.ifindex, bool(nic.lease)):
        if not tc.ours(host, index).issuperset(wanted):
            name = link.name if index == nic.ifindex else outer.name
            return f"a tc filter on {name} is missing or changed"
    return ""
