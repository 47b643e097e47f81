"""An instance's NICs as network_data.json, from which a guest configures its interfaces."""

from __future__ import annotations

import ipaddress
import uuid
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ovn_metadata.model import METADATA_IPV4, is_uuid
from ovn_metadata.store.format.instance_file import claims
from ovn_metadata.store.instance import Instance, Nic, Route, Vlan, is_ipv6, uses_dhcp4

# On-link, since a gateway need not lead there: an OVN router does not.
_METADATA_ROUTE = Route(f"{METADATA_IPV4}/32", "0.0.0.0")


def describe(instance: Instance) -> dict[str, Any]:
    links: dict[str, dict[str, Any]] = {}
    networks: list[dict[str, Any]] = []

    def add(link: dict[str, Any], config: Nic | Vlan) -> None:
        links[link["id"]] = link
        for network in _networks(config, [_METADATA_ROUTE] if config is asking else []):
            networks.append(
                {
                    "id": f"network{len(networks)}",
                    "link": link["id"],
                    "network_id": _derived_id(link["vif_id"], "network"),
                    **network,
                }
            )

    asking = _asking_nic(instance.nics)
    for index, nic in enumerate(instance.nics):
        vif = nic.port if is_uuid(nic.port) else _derived_id(instance.id, nic.port or nic.mac)
        name = f"tap{vif[:11]}"
        if name in links:  # a repeated MAC, or UUIDs that differ only further on
            name = f"tap{_derived_id(vif, str(index))[:11]}"
        # cloud-init takes both types for a plain interface; older releases refuse "macvtap".
        type, mac = "phy" if nic.macvtap else "ovs", nic.mac
        add(
            {"id": name, "vif_id": vif, "type": type, "mtu": nic.mtu, "ethernet_mac_address": mac},
            nic,
        )
        for vlan in nic.vlans:
            link = {
                "id": f"{name}.{vlan.id}",
                "vif_id": _derived_id(vif, f"vlan{vlan.id}"),
                "type": "vlan",
                "mtu": vlan.mtu,
                "ethernet_mac_address": mac,
                "vlan_link": name,
                "vlan_id": vlan.id,
                "vlan_mac_address": mac,
            }
            add(link, vlan)
    servers = [server for nic in instance.nics for each in _links(nic) for server in each.dns]
    return {
        "links": list(links.values()),
        "networks": networks,
        "services": _services(servers),
    }


def _links(nic: Nic) -> list[Nic | Vlan]:
    return [nic, *nic.vlans]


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


def _networks(link: Nic | Vlan, more: list[Route]) -> Iterator[dict[str, Any]]:
    def name_servers(version: int) -> dict[str, Any]:
        servers = [each for each in dict.fromkeys(link.dns) if is_ipv6(each) == (version == 6)]
        # The second is not Nova's, but is all that older releases of cloud-init read here.
        return {"services": _services(servers), **({"dns_nameservers": servers} if servers else {})}

    if uses_dhcp4(link):
        yield {"type": "ipv4_dhcp", **name_servers(4)}
    static = [ipaddress.ip_interface(address) for address in link.addresses if "/" in address]
    routes = [
        *(Route("::/0" if is_ipv6(via) else "0.0.0.0/0", via) for via in link.gateway),
        *link.routes,
        *more,
    ]
    for interface in static:
        yield {
            "type": f"ipv{interface.version}",
            "ip_address": str(interface.ip),
            "netmask": str(interface.netmask),
            "routes": [
                _route(route)
                for route in dict.fromkeys(routes)
                if _carrier(route, static) is interface
            ],
            **name_servers(interface.version),
        }
    if any("/" not in address and is_ipv6(address) for address in link.addresses):
        yield {"type": "ipv6_dhcp", **name_servers(6)}


def _carrier(route: Route, static: list[Any]) -> Any:
    """Return the address whose subnet holds the next hop, or else the first of its version."""
    via = ipaddress.ip_address(route.via)
    candidates = [interface for interface in static if interface.version == via.version]
    return next((each for each in candidates if via in each.network), next(iter(candidates), None))


def _route(route: Route) -> dict[str, str]:
    network = ipaddress.ip_network(route.to)
    return {
        "network": str(network.network_address),
        "netmask": str(network.netmask),
        "gateway": route.via,
    }
