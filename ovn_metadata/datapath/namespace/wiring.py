"""The entry points that build and remove one network's namespace and veth pair."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from ovn_metadata import model
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import addresses, drift, links, netns, static_neighbours, veths
from ovn_metadata.host.kernel.links import Link


def usual_link_name(network: str) -> str:
    """The outer end's name, as Neutron's agent has it. The inner one ends in 1."""
    return f"tap{network[:10]}0"


def _other_link_name(network: str) -> str:
    return f"ovm{hashlib.sha256(network.encode()).hexdigest()[:11]}0"


def _sysctls(link: str) -> dict[str, int]:
    """A namespace inherits the host's IPv4 settings. A redirect gets round a static neighbour."""
    return {
        "ipv4/ip_forward": 0,
        "ipv4/conf/all/promote_secondaries": 1,
        **{
            f"ipv4/conf/{scope}/{name}": 0
            for scope in ("all", link)
            for name in ("arp_ignore", "accept_redirects")
        },
        **{
            f"ipv6/conf/{link}/{name}": 0
            for name in ("accept_ra", "accept_dad", "accept_redirects")
        },
    }


def _checked(neighbours: Mapping[str, str]) -> dict[str, str]:
    return {checks.ip(ip): checks.mac(mac) for ip, mac in neighbours.items()}


def _usable(neighbours: Mapping[str, str], link: str) -> dict[str, str]:
    has_ipv6 = links.has_ipv6(link)
    return {ip: mac for ip, mac in neighbours.items() if has_ipv6 or ":" not in ip}


@privileged
def build_namespace(
    network: str,
    mac: str,
    mtu: int,
    cidrs: Sequence[str],
    neighbours: Mapping[str, str],
    changed_hands: Sequence[str],
    name_is_taken: bool,
) -> dict[str, Any]:
    """Make the namespace match; return the pair's `outer` and `inner` ends, and the `changes`."""
    namespace = model.namespace_of(checks.uuid(network))
    checks.mac(mac), checks.number(mtu, 68, 65535)
    cidrs, neighbours = [checks.cidr(cidr) for cidr in cidrs], _checked(neighbours)
    changed = {"namespace": netns.ensure(namespace)}
    pairs = veths.into(namespace)
    changed["veth"] = not pairs
    outer, inner_name = (
        (pairs[0][0], pairs[0][1].name) if pairs else _add_veth(network, mac, mtu, name_is_taken)
    )
    changed["outer link"] = veths.ensure_settings(outer, mtu=mtu, alias=namespace, up=True)
    # Afterwards, since a change of MTU can reset it. A new pair has no carrier yet.
    links.ensure_sysctls({f"ipv6/conf/{outer.name}/disable_ipv6": 1})
    with netns.inside(namespace):
        static_neighbours.abort_connections([checks.ip(ip) for ip in changed_hands])
        changed |= _configure(_existing(inner_name), mac, mtu, cidrs, neighbours)
    drift.follow(namespace, outer.peer_nsid)
    return {
        "outer": outer.name,
        "ifindex": outer.ifindex,
        "inner": inner_name,
        "changes": [what for what, happened in changed.items() if happened],
    }


def _add_veth(network: str, mac: str, mtu: int, name_is_taken: bool) -> tuple[Link, str]:
    namespace = model.namespace_of(network)
    names = [usual_link_name(network), _other_link_name(network)]
    for name in names[1:] if name_is_taken else names:
        if holder := veths.get(name):
            if holder.alias != namespace:
                continue
            veths.delete(holder)  # it leads to a namespace that has lost its name
        veths.add(name, f"{name[:-1]}1", namespace, address=mac, mtu=mtu)
        if outer := veths.get(name):
            return outer, f"{name[:-1]}1"
    raise HostError(f"the link names {' and '.join(names)} are both taken by others")


def _configure(
    link: Link, mac: str, mtu: int, cidrs: Sequence[str], neighbours: Mapping[str, str]
) -> dict[str, bool]:
    # A new MAC flushes the static neighbours, which must be back before the link carries anything.
    stays_up = link.up and link.mac == mac
    changed = {"inner link": veths.ensure_settings(link, mac=mac, mtu=mtu, up=stays_up)}
    changed["settings"] = (
        links.ensure_sysctls(_sysctls(link.name))
        | links.ensure_own_checksums(link.name)
        | veths.ensure_loopback_up()
    )
    neighbours, found = _usable(neighbours, link.name), static_neighbours.read(link.ifindex)
    static_neighbours.abort_connections([ip for ip in found if found[ip] != neighbours.get(ip)])
    static_neighbours.change_neighbours(
        link.ifindex,
        dict(neighbours.items() - found.items()),
        found.keys() - neighbours.keys(),
    )
    changed["inner link"] |= veths.ensure_settings(link._replace(up=stays_up), up=True)
    changed["addresses"] = addresses.ensure(link.ifindex, _own_cidrs(link.name, mac, cidrs))
    routed, routes = (
        static_neighbours.routed(neighbours),
        static_neighbours.host_routes(link.ifindex),
    )
    static_neighbours.change_routes(link.ifindex, routed - routes, routes - routed)
    changed["neighbours"] = found != neighbours or routed != routes
    return changed


def _own_cidrs(name: str, mac: str, subnets: Sequence[str]) -> list[str]:
    ipv6 = [f"{model.METADATA_IPV6}/128", f"{model.link_local(mac)}/64"]
    return [f"{model.METADATA_IPV4}/32", *subnets, *(ipv6 if links.has_ipv6(name) else [])]


def _existing(name: str) -> Link:
    link = veths.get(name)
    if not link or not link.veth_peer:
        raise HostError(f"the veth {name} has vanished")
    return link


@privileged
def change_neighbours(
    network: str, inner: str, add: Mapping[str, str], drop: Sequence[str]
) -> None:
    """Follow a change of ports alone, at a cost that does not depend on the other ports."""
    add, drop = _checked(add), [checks.ip(ip) for ip in drop]
    namespace = model.namespace_of(checks.uuid(network))
    with netns.inside(namespace):
        link = _existing(inner)
        add, gone = _usable(add, link.name), set(drop) - add.keys()
        static_neighbours.abort_connections(drop)
        static_neighbours.change_neighbours(link.ifindex, add, gone)
        static_neighbours.change_routes(
            link.ifindex, static_neighbours.routed(add), static_neighbours.routed(gone)
        )
    drift.ignore_echo(namespace)


@privileged
def describe_namespace(network: str) -> dict[str, Any] | None:
    """Return the `outer` end's name, and the inner end's state; None without a veth pair."""
    namespace = model.namespace_of(checks.uuid(network))
    for outer, inner in veths.into(namespace):
        with netns.inside(namespace):
            return {
                "outer": outer.name,
                "up": outer.up and inner.up,
                "mac": inner.mac,
                "addresses": [str(each.ip) for each in addresses.read(inner.ifindex)],
                "neighbours": static_neighbours.read(inner.ifindex),
            }
    return None


@privileged
def remove_namespace(network: str) -> None:
    namespace = model.namespace_of(checks.uuid(network))
    drift.unfollow(namespace)
    named = [veths.get(name(network)) for name in (usual_link_name, _other_link_name)]
    for link in {outer for outer, _ in veths.into(namespace)} | {
        link for link in named if link and link.alias == namespace
    }:
        veths.delete(link)
    netns.delete(namespace)
