"""A northbound as its operator sees it: through ovn-nbctl, with sync and remove at hand."""

import json
import shlex
from pathlib import Path

from ovn_metadata.config import Remote
from ovn_metadata.ovn.northbound import plan
from ovn_metadata.ovn.northbound.apply import SCHEMA, Northbound
from ovn_metadata.sandbox.database import Database
from ovn_metadata.sandbox.ports import new_mac

MD = "169.254.169.254"


def as_list(value):
    return value if isinstance(value, list) else [value]


class Operator:
    def __init__(self, host, database):
        self.host, self.database = host, database
        self.remote = Remote((database.address,), timeout_s=20)
        self._connections = []

    @classmethod
    def with_empty_database(cls, host, schema=None):
        database = Database(
            host, "northbound", SCHEMA, Path("/run/ovn/ovnnb_db.sock"), schema=schema
        )
        database.start()
        database.transact({"op": "insert", "table": "NB_Global", "row": {}})
        host.settings["ovn.ovn_nb_connection"] = database.address
        return cls(host, database)

    def close(self):
        for connection in self._connections:
            connection.database.close()

    def connect(self, steps=plan.SYNC):
        self._connections.append(Northbound(self.remote, steps))
        self._connections[-1].connect()
        return self._connections[-1]

    def sync(self, steps=plan.SYNC):
        """Return the problems, after checking that a second pass has nothing to do."""
        connection = self.connect(steps)
        done = connection.commit()
        assert connection.preview().changes == []
        connection.database.close()
        return [f"{problem.level}: {problem}" for problem in done.problems]

    def remove(self):
        return self.sync(plan.REMOVE)

    def ctl(self, commands):
        """Run ovn-nbctl commands, one a line, as one transaction."""
        lines = [shlex.split(line) for line in commands.strip().splitlines()]
        return self.host.run(
            [
                "ovn-nbctl",
                f"--db={self.database.address}",
                "--no-leader-only",
                *(word for line in lines for word in ["--", *line]),
            ]
        )

    def switch(self, name, subnet="", guest=""):
        """Add a switch with one guest port, which is named after it."""
        self.ctl(
            f"ls-add {name}"
            + (f"\nset Logical_Switch {name} other_config:subnet={subnet}" if subnet else "")
        )
        self.port(name, f"{name}-vm", guest)

    def port(self, switch, name, ips=""):
        # Unlike lsp-set-addresses, `set` does not refuse an address that the localport has.
        self.ctl(f"""--may-exist lsp-add {switch} {name}
                     set Logical_Switch_Port {name} 'addresses="{new_mac()} {ips}"'""")

    def dhcp(self, cidr, *ports, **options):
        options = {
            "server_id": cidr.rpartition(".")[0] + ".1",
            "server_mac": "02:00:00:00:00:01",
            "lease_time": "3600",
            **options,
        }
        uuid = self.ctl(f"create DHCP_Options cidr='\"{cidr}\"'")
        self.set_options(uuid, **options)
        for port in ports:
            self.ctl(f"lsp-set-dhcpv4-options {port} {uuid}")
        return uuid

    def set_options(self, uuid, **options):
        self.host.run(
            [
                "ovn-nbctl",
                "set",
                "DHCP_Options",
                uuid,
                *(f"options:{key}={json.dumps(text)}" for key, text in options.items()),
            ]
        )

    def attach(self, switch, *networks, router="r"):
        port = f"{router}-{switch}"
        self.ctl(f"""--may-exist lr-add {router}
                     lrp-add {router} {port} {new_mac()} {" ".join(networks)}
                     lsp-add {switch} {switch}-{router}
                     lsp-set-type {switch}-{router} router
                     lsp-set-addresses {switch}-{router} router
                     lsp-set-options {switch}-{router} router-port={port}""")

    def localports(self):
        return self.database.rows("Logical_Switch_Port", type="localport")

    def localport(self, switch):
        members = as_list(self.database.row("Logical_Switch", name=switch)["ports"])
        (found,) = [port for port in self.localports() if port["_uuid"] in members] or [None]
        return found

    def ips(self, switch):
        return self.localport(switch)["addresses"].split()[1:]

    def option(self, uuid):
        row = self.database.row("DHCP_Options", _uuid=("uuid", uuid))
        return row["options"].get("classless_static_route")

    def routes(self):
        return sorted(
            (row["ip_prefix"], row["nexthop"], row.get("route_table", ""))
            for row in self.database.rows("Logical_Router_Static_Route")
        )

    def policies(self):
        return {
            row["match"]: (row.get("nexthops") or row["nexthop"] or row["action"])
            for row in self.database.rows("Logical_Router_Policy")
        }

    def dump(self):
        return self.host.run(["ovsdb-client", "dump", "--format=json", self.database.address])
