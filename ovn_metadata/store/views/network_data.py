"""An instance's NICs as network_data.json, from which a guest configures its interfaces."""

from __future__ import annotations

import ipaddress
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from ovn_metadata.model import is_uuid
from ovn_metadata.store.format.instance_file import is_ipv6
from ovn_metadata.store.instance import Instance, Nic, Route


def describe(instance: Instance) -> dict[str, Any]:
    links: dict[str, dict[str, Any]] = {}
    networks: list[dict[str, Any]] = []
    for index, nic in enumerate(instance.nics):
        vif = nic.port if is_uuid(nic.port) else _derived_id(instance.id, nic.port or nic.mac)
        link = f"tap{vif[:11]}"
        if link in links:  # a repeated MAC, or UUIDs that differ only further on
            link = f"tap{_derived_id(vif, str(index))[:11]}"
        # cloud-init takes both types for a plain interface; older releases refuse "macvtap".
        links[link] = {
            "id": link,
            "vif_id": vif,
            "type": "phy" if nic.macvtap else "ovs",
            "mtu": nic.mtu,
            "ethernet_mac_address": nic.mac,
        }
        for network in _networks(nic):
            networks.append(
                {
                    "id": f"network{len(networks)}",
                    "link": link,
                    "network_id": _derived_id(vif, "network"),
                    **network,
                }
            )
    return {
        "links": list(links.values()),
        "networks": networks,
        "services": _services(server for nic in instance.nics for server in nic.dns),
    }


def _derived_id(*parts: str) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, "/".join(parts)))


def _services(servers: Iterable[str]) -> list[dict[str, str]]:
    return [{"type": "dns", "address": server} for server in dict.fromkeys(servers)]


def _networks(nic: Nic) -> Iterator[dict[str, Any]]:
    dynamic = {is_ipv6(address) for address in nic.addresses if "/" not in address}
    if False in dynamic or not nic.addresses:
        yield {"type": "ipv4_dhcp"}
    static = [ipaddress.ip_interface(address) for address in nic.addresses if "/" in address]
    routes = [
        *(Route("::/0" if is_ipv6(via) else "0.0.0.0/0", via) for via in nic.gateway),
        *nic.routes,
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
            "services": _services(
                server for server in nic.dns if is_ipv6(server) == (interface.version == 6)
            ),
        }
    if True in dynamic:
        yield {"type": "ipv6_dhcp"}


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
