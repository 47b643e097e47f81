"""OVN: the central daemons, and the chassis."""

from __future__ import annotations

import itertools
from pathlib import Path

from ovn_metadata.ovn.southbound.chassis import NETWORKS_KEY
from ovn_metadata.sandbox.database import Database
from ovn_metadata.sandbox.host import DATAPATH_TYPE, Host


class Cloud:
    """OVN, with its databases and ovn-northd on `host`, which is also the first chassis.

    The sockets are where ovn-nbctl and ovn-sbctl look for them, on every host.
    """

    def __init__(self, host: Host, southbound_schema: Path | None = None) -> None:
        self.host, self.hosts = host, [host]
        self.nb = Database(host, "northbound", "OVN_Northbound", Path("/run/ovn/ovnnb_db.sock"))
        self.sb = self._southbound("", southbound_schema)
        self.nb.start()
        self.southbound = self._start_southbound()
        for database, table in [(self.nb, "NB_Global"), (self.sb, "SB_Global")]:
            database.transact({"op": "insert", "table": table, "row": {}})
        remotes = [f"--ovnnb-db={self.nb.address}", f"--ovnsb-db={self.southbound}"]
        self.northd = host.spawn("ovn-northd", ["ovn-northd", *remotes, "--pidfile"])
        self._join(host)

    def _southbound(self, suffix: object, schema: Path | None = None) -> Database:
        path = Path(f"/run/ovn/ovnsb{suffix}_db.sock")
        return Database(self.host, f"southbound{suffix}", "OVN_Southbound", path, schema=schema)

    def _start_southbound(self) -> str:
        """Start `sb`, and return the remote by which clients reach it."""
        self.sb.start()
        return self.sb.address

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
        host = type(self.host)(len(self.hosts) + 1)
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
            # Spare the first packet in each tunnel, which OVS drops while it asks for the MAC.
            macs = {each: each.links()["br-phy"]["address"] for each in self.hosts}
            for end, other in itertools.permutations(self.hosts, 2):
                end.run(["ovs-appctl", "tnl/neigh/set", "br-phy", _tunnel_ip(other), macs[other]])
        return host

    def published(self, host: Host | None = None) -> list[str]:
        """Return the ids of the networks that a host's agent says it serves."""
        chassis = self.sb.row("Chassis", name=(host or self.host).chassis)
        listed: str = chassis.get("external_ids", {}).get(NETWORKS_KEY, "")
        return listed.split(",") if listed else []


def _tunnel_ip(host: Host) -> str:
    return f"192.0.2.{host.number}"
