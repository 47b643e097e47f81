"""An instance's NICs as network_data.json, from which a guest configures its interfaces."""

from __future__ import annotations

import ipaddress
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ovn_metadata.model import METADATA_IPV4, is_uuid
from ovn_metadata.store.format import clients
from ovn_metadata.store.format.instance_file import claims
from ovn_metadata.store.format.user_data import CLOUDBASE_INIT
from ovn_metadata.store.instance import Instance, Nic, Route, Vlan, is_ipv6, one_per_mac, uses_dhcp4

# On-link, since a gateway need not lead there: an OVN router does not.
_METADATA_ROUTE = Route(f"{METADATA_IPV4}/32", "0.0.0.0")
_BACKUP_METRIC = 2000  # above what any renderer gives a route that has none


def describe(instance: Instance) -> dict[str, Any]:
    """Return the content of network_data.json."""
    links: dict[str, dict[str, Any]] = {}
    networks: list[dict[str, Any]] = []
    servers: list[str] = []
    taken: set[tuple[str, int]] = set()  # the destination and metric of each route

    def add(config: Nic | Vlan, **link: Any) -> None:
        # A null fails cloud-init's schema, and its status is then "degraded".
        link.update({"mtu": config.mtu} if config.mtu else {}, ethernet_mac_address=nic.mac)
        links[link["id"]] = link
        servers.extend(config.dns)
        shared = {"link": link["id"], "network_id": _derived_id(link["vif_id"], "network")}
        for network in _networks(config, [_METADATA_ROUTE] if config is asking else [], taken):
            if is_windows and (via := network.pop("gateway", "")):  # it reads only routes
                network["routes"].append(_route(_default(via), None))
            networks.append({"id": f"network{len(networks)}", **shared, **network})

    is_windows = instance.client == CLOUDBASE_INIT
    nics = one_per_mac(clients.for_windows(instance.nics) if is_windows else instance.nics)
    asking = _asking_nic(nics)
    for index, nic in enumerate(nics):
        vif = nic.port if is_uuid(nic.port) else _derived_id(instance.id, nic.port or nic.mac)
        name = f"tap{vif[:11]}"
        if name in links:  # UUIDs that differ only further on
            name = f"tap{_derived_id(vif, str(index))[:11]}"
        # cloud-init takes both types for a plain interface; older releases refuse "macvtap".
        type = "phy" if nic.macvtap else "ovs"
        add(nic, id=name, vif_id=vif, type=type, **({"name": nic.name} if nic.name else {}))
        for vlan in nic.vlans:
            keys = {"vlan_link": name, "vlan_id": vlan.id, "vlan_mac_address": nic.mac}
            vlan_vif = _derived_id(vif, f"vlan{vlan.id}")
            add(vlan, id=f"{name}.{vlan.id}", vif_id=vlan_vif, type="vlan", **keys)
    return {"links": list(links.values()), "networks": networks, "services": _services(servers)}


def _asking_nic(nics: Sequence[Nic]) -> Nic | None:
    """Return the NIC that needs a route to the metadata address in place of its first lease's."""
    if any(route.to == _METADATA_ROUTE.to for nic in nics for route in nic.routes):
        return None
    for nic in [nic for nic in nics if claims(nic)] or nics:
        if uses_dhcp4(nic):
            return None
        if not all(map(is_ipv6, nic.addresses)):
            return nic
    return None


def _derived_id(*parts: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, "/".join(parts)))


def _services(servers: Iterable[str]) -> list[dict[str, str]]:
    return [{"type": "dns", "address": server} for server in dict.fromkeys(servers)]


def _networks(
    link: Nic | Vlan, more: list[Route], taken: set[tuple[str, int]]
) -> Iterator[dict[str, Any]]:
    search = {"dns_search": list(link.search)} if link.search else {}

    def name_servers(version: int) -> dict[str, Any]:
        servers = [each for each in dict.fromkeys(link.dns) if is_ipv6(each) == (version == 6)]
        # The second is not Nova's, but is all that older releases of cloud-init read here.
        own = {"dns_nameservers": servers} if servers else {}
        return {"services": _services(servers), **own, **search}

    # For Nova's two IPv6 types cloud-init sets accept-ra, which its schema refuses on a VLAN.
    static6, dhcp6 = ("static", "dhcp6") if isinstance(link, Vlan) else ("ipv6", "ipv6_dhcp")
    if uses_dhcp4(link):
        yield {"type": "ipv4_dhcp", **name_servers(4)}
    static = [ipaddress.ip_interface(address) for address in link.addresses if "/" in address]
    routes = list(dict.fromkeys([*map(_default, link.gateway), *link.routes, *more]))
    for interface in static:
        yield {
            "type": "ipv4" if interface.version == 4 else static6,
            "ip_address": str(interface.ip),
            "netmask": str(interface.netmask),
            **_routing([r for r in routes if _carrier(r, static) is interface], interface, taken),
            **name_servers(interface.version),
        }
        search = {}  # cloud-init would repeat them for each address
    if link.dhcp6 or any("/" not in address and is_ipv6(address) for address in link.addresses):
        yield {"type": dhcp6, **name_servers(6)}


def _default(via: str) -> Route:
    return Route("::/0" if is_ipv6(via) else "0.0.0.0/0", via)


def _carrier(route: Route, static: list[Any]) -> Any:
    """Return the address whose subnet holds the next hop, or else the first of its version."""
    via = ipaddress.ip_address(route.via)
    candidates = [interface for interface in static if interface.version == via.version]
    return next((each for each in candidates if via in each.network), next(iter(candidates), None))


def _routing(routes: list[Route], interface: Any, taken: set[tuple[str, int]]) -> dict[str, Any]:
    """Return one network's routes, in an order in which the kernel accepts each."""
    on_link = {route.to: route for route in routes if route.via in ("0.0.0.0", "::")}
    listed, keys = list[dict[str, Any]](), {}
    for route in routes:
        via, metric = ipaddress.ip_address(route.via), route.metric
        while (route.to, metric or 0) in taken:  # the first link's route wins
            metric = metric + 1 if metric else _BACKUP_METRIC
        taken.add((route.to, metric or 0))
        is_near = via.is_unspecified or via in interface.network or route.via.startswith("fe80:")
        if not is_near and not any(via in ipaddress.ip_network(to) for to in on_link):
            host = Route(f"{via}/{via.max_prefixlen}", "::" if via.version == 6 else "0.0.0.0")
            listed.insert(0, _route(on_link.setdefault(host.to, host), None))
        if not is_near and route.to.endswith("/0") and metric is None:
            keys["gateway"] = route.via  # the one route that every renderer marks as on-link
        else:
            is_needed_first = via.is_unspecified and route != _METADATA_ROUTE
            listed.insert(0 if is_needed_first else len(listed), _route(route, metric))
    return {"routes": listed, **keys}


def _route(route: Route, metric: int | None) -> dict[str, Any]:
    network = ipaddress.ip_network(route.to)
    return {
        "network": str(network.network_address),
        "netmask": str(network.netmask),
        "gateway": route.via,
        **({} if metric is None else {"metric": metric}),
    }
