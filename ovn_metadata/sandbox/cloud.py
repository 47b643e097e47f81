"""OVN: the central daemons, the chassis, and networks and ports as their users add them."""

from __future__ import annotations

import ipaddress
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ovn_metadata.ovn.southbound.chassis import NETWORKS_KEY
from ovn_metadata.sandbox.database import Database, encode, form_cluster
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import DATAPATH_TYPE, Host
from ovn_metadata.sandbox.machine import TIMEOUT_S
from ovn_metadata.sandbox.ports import GATEWAY_HOST, LOCALPORT_HOST, Network, Port, new_mac


class Cloud:
    """OVN, with its databases and ovn-northd on `host`, which is also the first chassis.

    With several `members` the southbound is a RAFT cluster, and `sb` is the first of them. The
    sockets are where ovn-nbctl and ovn-sbctl look for them, on every host.
    """

    def __init__(
        self,
        host: Host,
        southbound_schema: Path | None = None,
        members: int = 1,
        election_s: int = 1,
    ) -> None:
        self.host, self.hosts = host, [host]
        self.nb = Database(host, "northbound", "OVN_Northbound", Path("/run/ovn/ovnnb_db.sock"))
        self.members = [
            self._southbound(n, southbound_schema) for n in ("", *range(2, members + 1))
        ]
        self.sb = self.members[0]
        self.southbound = ",".join(member.address for member in self.members)
        if members > 1:
            form_cluster(self.members, election_s)
        for database, table in [(self.nb, "NB_Global"), (self.sb, "SB_Global")]:
            if not database.is_running():
                database.start()
            database.transact({"op": "insert", "table": table, "row": {}})
        remotes = [f"--ovnnb-db={self.nb.address}", f"--ovnsb-db={self.southbound}"]
        self.northd = host.spawn("ovn-northd", ["ovn-northd", *remotes, "--pidfile"])
        self._join(host)

    def _southbound(self, suffix: object, schema: Path | None = None) -> Database:
        path = Path(f"/run/ovn/ovnsb{suffix}_db.sock")
        return Database(self.host, f"southbound{suffix}", "OVN_Southbound", path, schema=schema)

    def add_relay(self, name: str, source: str = "") -> Database:
        """Return a relay of the southbound, or of the servers at `source`."""
        relay = self._southbound(f"-{name}")
        relay.relay(source or self.southbound)
        return relay

    def _join(self, host: Host) -> None:
        host.start_ovs()
        # With the bridge there, ovn-controller's first connection works, and it does not back off.
        host.run(f"""ovs-vsctl set Open_vSwitch . external_ids:system-id={host.chassis} \
            external_ids:hostname={host.name} external_ids:ovn-remote='"{self.southbound}"' \
            external_ids:ovn-encap-type=geneve external_ids:ovn-encap-ip={_tunnel_ip(host)} \
            external_ids:ovn-bridge-datapath-type={DATAPATH_TYPE} -- add-br br-int \
            -- set Bridge br-int datapath_type={DATAPATH_TYPE} fail_mode=secure \
            other_config:disable-in-band=true""")
        own_pidfile = [] if host is self.host else ["env", f"OVN_RUNDIR={host.directory}"]
        host.controller = host.spawn(
            "ovn-controller",
            [*own_pidfile, "ovn-controller", "--pidfile", host.ovsdb.address],
            lambda: self.sb.row("Chassis_Private", name=host.chassis),
        )
        host.settings |= {
            "ovn.ovn_sb_connection": self.southbound,
            "ovn.ovn_nb_connection": self.nb.address,
        }

    def add_chassis(self) -> Host:
        """Return a further hypervisor, with a Geneve tunnel to the others."""
        host = Host(len(self.hosts) + 1)
        self._join(host)
        wire, pid = f"wire{host.number}", host.daemons["namespaces"].pid
        self.host.run(f"ip link add {wire} type veth peer name {wire} netns {pid}")
        for end in (self.host, host):
            # Only br-phy may answer ARP for the tunnel's address, not the kernel behind the wire.
            end.run(f"""ovs-vsctl --may-exist add-br br-phy -- add-port br-phy {wire} \
                            -- set Bridge br-phy datapath_type={DATAPATH_TYPE}
                        ip link set {wire} arp off up; ip link set br-phy up
                        ip address replace {_tunnel_ip(end)}/24 dev br-phy""")
        self.hosts.append(host)
        if DATAPATH_TYPE == "netdev":
            self._introduce_tunnel_ends()
        return host

    def _introduce_tunnel_ends(self) -> None:
        """Spare the first packet in each tunnel, which OVS drops while it asks for the MAC."""
        macs = {host: host.links()["br-phy"]["address"] for host in self.hosts}
        for host in self.hosts:
            for other in set(self.hosts) - {host}:
                host.run(["ovs-appctl", "tnl/neigh/set", "br-phy", _tunnel_ip(other), macs[other]])

    def nbctl(self, *arguments: str) -> str:
        return self.host.run(["ovn-nbctl", f"--timeout={TIMEOUT_S}", *arguments])

    def sbctl(self, *arguments: str) -> str:
        return self.host.run(["ovn-sbctl", f"--timeout={TIMEOUT_S}", *arguments])

    def settle(self) -> None:
        """Wait until every chassis has the flows for the northbound as it is now."""
        self.nbctl("--wait=hv", "sync")

    def published(self, host: Host | None = None) -> list[str]:
        """Return the ids of the networks that a host's agent says it serves."""
        chassis = self.sb.row("Chassis", name=(host or self.host).chassis)
        listed: str = chassis.get("external_ids", {}).get(NETWORKS_KEY, "")
        return listed.split(",") if listed else []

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
        """Add ports in one transaction. `columns` replace those of `Port.row`."""
        operations: list[dict[str, Any]] = []
        members: dict[tuple[Any, ...], list[Any]] = {}
        for index, port in enumerate(ports):
            row = {"uuid-name": f"port{index}", "row": encode(port.row() | columns)}
            operations.append({"op": "insert", "table": "Logical_Switch_Port", **row})
            members.setdefault(_switch_of(port), []).append(["named-uuid", f"port{index}"])
        for switch, added in members.items():
            change = {"where": [switch], "mutations": [["ports", "insert", ["set", added]]]}
            operations.append({"op": "mutate", "table": "Logical_Switch", **change})
        self.nb.transact(*operations)

    def update_port(self, port: Port, **columns: Any) -> None:
        """Write a port's row again, after its fields were changed."""
        change = {"where": [["name", "==", port.name]], "row": encode(port.row() | columns)}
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


def _tunnel_ip(host: Host) -> str:
    return f"192.0.2.{host.number}"


def _switch_of(port: Port) -> tuple[Any, ...]:
    assert port.network, "only a port with a network has a place in the northbound"
    if port.network.plain_name:  # which need not be unique
        return "_uuid", "==", ("uuid", port.network.id)
    return "name", "==", port.network.switch
