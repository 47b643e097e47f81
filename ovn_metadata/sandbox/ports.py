"""Networks and ports as values."""

from __future__ import annotations

import ipaddress
import itertools
import uuid
from dataclasses import dataclass, field
from typing import Any

from ovn_metadata import model

_serials = itertools.count(1)


def new_id() -> str:
    return str(uuid.uuid4())


def new_mac() -> str:
    return f"fa:16:3e:{next(_serials).to_bytes(3, 'big').hex(':')}"


@dataclass
class Network:
    """A logical switch. One that is not Neutron's has a `plain_name`, and its row's UUID as id."""

    cidrs: list[str]
    mtu: int = 1442
    id: str = field(default_factory=new_id)
    plain_name: str = ""
    localport: Port | None = field(default=None, repr=False)

    @property
    def switch(self) -> str:
        return self.plain_name or f"neutron-{self.id}"

    @property
    def namespace(self) -> str:
        return model.namespace_of(self.id)

    def cidr(self, host: int, subnet: int = 0) -> str:
        """Return the address number `host` of a subnet, with its prefix length."""
        block = ipaddress.ip_network(self.cidrs[subnet])
        return f"{block[host]}/{block.prefixlen}"

    def ip(self, host: int, subnet: int = 0) -> str:
        return self.cidr(host, subnet).partition("/")[0]


@dataclass
class Port:
    """A NIC as the cloud knows it. On a plain bridge or a macvtap it has no `network`."""

    cidrs: list[str]
    network: Network | None = None
    name: str = field(default_factory=new_id)
    mac: str = field(default_factory=new_mac)
    instance: str = field(default_factory=new_id)
    project: str = field(default_factory=lambda: uuid.uuid4().hex)
    secure: bool = True  # whether port security is on
    type: str = ""
    owner: str = "compute:nova"

    @property
    def ips(self) -> list[str]:
        return [cidr.partition("/")[0] for cidr in self.cidrs]

    def instance_file(self) -> dict[str, Any]:
        """Return the least of an instance file that names this port's instance."""
        return {
            "id": self.instance,
            "project": self.project,
            "nics": [{"mac": self.mac, "port": self.name, "addresses": self.cidrs}],
        }
