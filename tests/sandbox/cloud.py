"""OVN with relays, and with networks, routers and guests as Neutron adds them."""

import ipaddress
from collections.abc import Sequence
from typing import Any

from ovn_metadata.sandbox import cloud
from ovn_metadata.sandbox.database import Database, encode
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.machine import TIMEOUT_S
from ovn_metadata.sandbox.ports import Network, Port, new_mac
from tests.sandbox.host import Host

GATEWAY_HOST, LOCALPORT_HOST = 1, 2  # their places in each subnet


class Cloud(cloud.Cloud):
    def add_relay(self, name: str, source: str = "") -> Database:
        """Return a relay of the southbound, or of the servers at `source`."""
        relay = self._southbound(f"-{name}")
        relay.relay(source or self.southbound)
        return relay

    def nbctl(self, *arguments: str) -> str:
        return self.host.run(["ovn-nbctl", f"--timeout={TIMEOUT_S}", *arguments])

    def sbctl(self, *arguments: str) -> str:
        return self.host.run(["ovn-sbctl", f"--timeout={TIMEOUT_S}", *arguments])

    def settle(self) -> None:
        """Wait until every chassis has the flows for the northbound as it is now."""
        self.nbctl("--wait=hv", "sync")

    def add_network(self, *cidrs: str, localport: bool = True, **fields: Any) -> Network:
        """Add a network as Neutron does. `fields` are those of `Network`."""
        network = Network(list(cidrs or ["10.0.0.0/24"]), **fields)
        ids = {"neutron:network_name": f"net-{network.id[:4]}", "neutron:mtu": str(network.mtu)}
        self._add_switch(network, external_ids=ids)
        if localport:
            self.add_localport(network)
        return network

    def add_plain_network(self, name: str, *cidrs: str) -> Network:
        """Add a switch as an OVN tutorial does: with a name and subnets, and no localport."""
        network = Network(list(cidrs or ["10.0.0.0/24"]), plain_name=name)
        subnets = dict(
            ("ipv6_prefix", cidr.partition("/")[0]) if ":" in cidr else ("subnet", cidr)
            for cidr in network.cidrs
        )
        network.id = self._add_switch(network, other_config=subnets)
        return network

    def _add_switch(self, network: Network, **columns: Any) -> str:
        row = encode({"name": network.switch, **columns})
        result = self.nb.transact({"op": "insert", "table": "Logical_Switch", "row": row})[0]
        return str(result["uuid"][1])

    def add_localport(self, network: Network) -> Port:
        """Add Neutron's metadata port, with an address in each subnet."""
        cidrs = [network.cidr(LOCALPORT_HOST, subnet) for subnet in range(len(network.cidrs))]
        port = Port(cidrs, network, instance=network.namespace, secure=False, type="localport")
        port.owner, network.localport = "network:distributed", port
        self.add_ports(port)
        return port

    def add_ports(self, *ports: Port, **columns: Any) -> None:
        """Add ports in one transaction. `columns` replace those of `row_of`."""
        operations: list[dict[str, Any]] = []
        members: dict[tuple[Any, ...], list[Any]] = {}
        for index, port in enumerate(ports):
            row = {"uuid-name": f"port{index}", "row": encode(row_of(port) | columns)}
            operations.append({"op": "insert", "table": "Logical_Switch_Port", **row})
            members.setdefault(_switch_of(port), []).append(["named-uuid", f"port{index}"])
        for switch, added in members.items():
            change = {"where": [switch], "mutations": [["ports", "insert", ["set", added]]]}
            operations.append({"op": "mutate", "table": "Logical_Switch", **change})
        self.nb.transact(*operations)

    def update_port(self, port: Port, **columns: Any) -> None:
        """Write a port's row again, after its fields were changed."""
        change = {"where": [["name", "==", port.name]], "row": encode(row_of(port) | columns)}
        self.nb.transact({"op": "update", "table": "Logical_Switch_Port", **change})

    def remove_port(self, port: Port) -> None:
        self.nbctl("lsp-del", port.name)

    def add_router(self, *networks: Network, name: str = "router") -> None:
        """Join networks by a router that has the first address of each subnet."""
        self.nbctl("lr-add", name)
        for network in networks:
            inner, outer = f"lrp-{network.id}", f"to-router-{network.id}"
            cidrs = [network.cidr(GATEWAY_HOST, subnet) for subnet in range(len(network.cidrs))]
            self.nbctl(
                *(
                    "lrp-add",
                    name,
                    inner,
                    new_mac(),
                    *cidrs,
                    "--",
                    "lsp-add",
                    network.switch,
                    outer,
                ),
                *(
                    "--",
                    "lsp-set-type",
                    outer,
                    "router",
                    "--",
                    "lsp-set-addresses",
                    outer,
                    "router",
                ),
                *("--", "lsp-set-options", outer, f"router-port={inner}"),
            )

    def add_guest(
        self,
        network: Network,
        number: int = 10,
        *,
        subnets: Sequence[int] = (0,),
        host: Host | None = None,
        plug: bool = True,
        **fields: Any,
    ) -> Guest:
        """Add a port with address `number` of each of `subnets`, and boot a guest on it."""
        port = Port([network.cidr(number, subnet) for subnet in subnets], network, **fields)
        self.add_ports(port)
        return self.boot(port, host, plug)

    def boot(self, port: Port, host: Host | None = None, plug: bool = True) -> Guest:
        """Return a guest on a port. To boot the same port on a second host is to migrate it."""
        host = host or self.host
        guest = host.add_guest(port, next_hop=next_hop(port))
        if plug:
            host.plug(guest)
        return guest


def next_hop(port: Port) -> str:
    """Return the gateway to the metadata address that Neutron's DHCP gives; else "", on-link."""
    localport = port.network.localport if port.network else None
    subnets = {ipaddress.ip_interface(cidr).network for cidr in port.cidrs if "." in cidr}
    theirs = map(ipaddress.ip_interface, localport.cidrs if localport else [])
    return next((str(address.ip) for address in theirs if address.network in subnets), "")


def row_of(port: Port) -> dict[str, Any]:
    """Return the Logical_Switch_Port. On a plain network it has no `neutron:` keys."""
    address = " ".join([port.mac, *port.ips])
    row: dict[str, Any] = {
        "name": port.name,
        "type": port.type,
        "addresses": [address],
        "port_security": [address] if port.secure else [],
    }
    if not port.network or port.network.plain_name:
        return row
    if not port.secure and not port.type:
        row["addresses"].append("unknown")
    keys = {
        "cidrs": " ".join(port.cidrs),
        "device_id": port.instance,
        "device_owner": port.owner,
        "project_id": port.project,
        "network_name": port.network.switch,
        "mtu": str(port.network.mtu),
        "port_name": "",
        "revision_number": "1",
        "security_group_ids": "",
    }
    return row | {"external_ids": {f"neutron:{key}": value for key, value in keys.items()}}


def _switch_of(port: Port) -> tuple[Any, ...]:
    assert port.network, "only a port with a network has a place in the northbound"
    if port.network.plain_name:  # which need not be unique
        return "_uuid", "==", ("uuid", port.network.id)
    return "name", "==", port.network.switch
