"""The entry point that builds one network's namespace and veth pair.

Each guest's address gets a permanent neighbour entry, so a guest that borrows an address never sees
a reply, and cannot even connect. A host route serves one in none of the localport's subnets.
"""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from ovn_metadata import model
from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, namespaces
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import links, netlink, netns
from ovn_metadata.host.kernel.links import Link

# A localport's MAC, MTU and addresses, and whether another's OVS port has the usual link name.
LinkSettings = tuple[str, int, Sequence[str], bool]


def usual_link_name(network: str) -> str:
    """Return the outer end's name, as Neutron's agent has it. The inner one ends in 1."""
    return f"tap{network[:10]}0"


@privileged
def build_namespace(
    network: str,
    neighbours: Mapping[str, str],
    changed_hands: Sequence[str],
    settings: LinkSettings | None = None,
) -> dict[str, Any]:
    """Make the namespace match; return its `outer` end's name and `ifindex`, and the `changes`.

    Without `settings`, only ports have changed: `neighbours` then holds the new ones alone, and
    the cost does not depend on the others.
    """
    namespace = model.namespace_of(checks.uuid(network))
    neighbours = {checks.ip(ip): checks.mac(mac) for ip, mac in neighbours.items()}
    changed_hands = [checks.ip(ip) for ip in changed_hands]
    pairs = namespaces.pairs_into(namespace)
    if settings is None:
        if not pairs:
            raise HostError(f"the veth into {namespace} has vanished")
        _, inner = pairs[0]
        with netns.inside(namespace), netlink.Socket() as kernel:
            netlink.abort_connections(changed_hands)
            added = _usable(neighbours, inner)
            gone = set(changed_hands) - added.keys()
            _change_neighbours(kernel, inner, added, gone)
            kernel.change_host_routes(inner.ifindex, _routed(added), _routed(gone))
        return {}
    mac, mtu = checks.mac(settings[0]), checks.number(settings[1], 68, 65535)
    cidrs = [checks.cidr(cidr) for cidr in settings[2]]
    changed = {"namespace": netns.ensure(namespace), "veth": not pairs}
    outer, inner = pairs[0] if pairs else _add_veth(network, mac, settings[3])
    with netlink.Socket() as kernel:
        changed["outer link"] = kernel.ensure_link(outer, mtu=mtu, alias=namespace, up=True)
    # Afterwards, since a change of MTU can reset it. A new pair has no carrier yet.
    links.ensure_sysctls({f"ipv6/conf/{outer.name}/disable_ipv6": 1})
    with netns.inside(namespace), netlink.Socket() as kernel:
        netlink.abort_connections(changed_hands)
        changed |= _configure(kernel, inner, mac, mtu, cidrs, neighbours)
    changes = [what for what, happened in changed.items() if happened]
    return {"outer": outer.name, "ifindex": outer.ifindex, "changes": changes}


def _add_veth(network: str, mac: str, is_taken: bool) -> tuple[Link, Link]:
    names = [usual_link_name(network), f"ovm{hashlib.sha256(network.encode()).hexdigest()[:11]}0"]
    for name in names[1:] if is_taken else names:
        if pair := namespaces.add_pair(model.namespace_of(network), name, f"{name[:-1]}1", mac):
            return pair
    raise HostError(f"the link names {' and '.join(names)} are both taken by others")


def _configure(
    kernel: netlink.Socket,
    link: Link,
    mac: str,
    mtu: int,
    cidrs: Sequence[str],
    neighbours: Mapping[str, str],
) -> dict[str, bool]:
    # A new MAC flushes the static neighbours, which must be back before the link carries anything.
    stays_up = link.up and link.mac == mac
    changed = {"inner link": kernel.ensure_link(link, mac=mac, mtu=mtu, up=stays_up)}
    loopback = kernel.link(links.LOOPBACK)
    changed["settings"] = (
        links.ensure_sysctls(_sysctls(link.name))
        | links.ensure_own_checksums(link.name)
        | bool(loopback and kernel.ensure_link(loopback, up=True))
    )
    neighbours, found = _usable(neighbours, link), kernel.neighbours(link.ifindex)
    netlink.abort_connections([ip for ip in found if found[ip] != neighbours.get(ip)])
    missing = dict(neighbours.items() - found.items())
    _change_neighbours(kernel, link, missing, found.keys() - neighbours.keys())
    changed["inner link"] |= kernel.ensure_link(link._replace(up=stays_up), up=True)
    ipv6 = [f"{model.METADATA_IPV6}/128", f"{model.link_local(mac)}/64"]
    own = [f"{model.METADATA_IPV4}/32", *cidrs, *(ipv6 if links.has_ipv6(link.name) else [])]
    changed["addresses"] = kernel.ensure_addresses(link.ifindex, own)
    routed, routes = _routed(neighbours), kernel.host_routes(link.ifindex)
    kernel.change_host_routes(link.ifindex, routed - routes, routes - routed)
    changed["neighbours"] = found != neighbours or routed != routes
    return changed


def _sysctls(link: str) -> dict[str, int]:
    """Return the settings to override. A new namespace inherits the host's for IPv4."""
    ipv4 = ("arp_ignore", "accept_redirects")  # a redirect gets round a static neighbour
    ipv6 = ("accept_ra", "accept_dad", "accept_redirects")
    return {
        "ipv4/ip_forward": 0,
        "ipv4/conf/all/promote_secondaries": 1,
        **{f"ipv4/conf/{scope}/{name}": 0 for scope in ("all", link) for name in ipv4},
        **{f"ipv6/conf/{link}/{name}": 0 for name in ipv6},
    }


def _usable(neighbours: Mapping[str, str], link: Link) -> dict[str, str]:
    has_ipv6 = links.has_ipv6(link.name)
    return {ip: mac for ip, mac in neighbours.items() if has_ipv6 or ":" not in ip}


def _routed(ips: Iterable[str]) -> set[str]:
    return {ip for ip in ips if not ip.startswith("fe80:")}


def _change_neighbours(
    kernel: netlink.Socket, link: Link, add: Mapping[str, str], drop: Collection[str]
) -> None:
    for ip in drop:
        kernel.delete_neighbour(link.ifindex, ip)
    # A guest may have connected from an address while it was free, to speak for its next owner.
    squatted = []
    for ip, mac in add.items():
        if kernel.neighbour(link.ifindex, ip) not in ("", mac):
            squatted.append(ip)
        kernel.put_neighbour(link.ifindex, ip, mac)
    netlink.abort_connections(squatted)
