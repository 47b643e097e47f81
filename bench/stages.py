"""A host for each datapath, on which guests are made in one step and plugged in another."""

from __future__ import annotations

import abc
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.sandbox.database import encode
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.lan import Lan, MacvtapGuest, TapGuest
from ovn_metadata.sandbox.ports import Network, Port
from tests.sandbox import nova
from tests.sandbox.agent import Agent
from tests.sandbox.cloud import Cloud, row_of
from tests.sandbox.host import Host

SUBNET = "10.0.0.0/16"


class Subject(NamedTuple):
    """What is measured. With a `peer`, that is Neutron's agent at this path.

    With a `base`, it is another release of ours.
    """

    datapath: str
    backend: str = "nova"
    peer: Path | None = None
    base: Path | None = None

    def __str__(self) -> str:
        ours = f"{self.datapath}/{self.backend}"
        return "neutron" if self.peer else f"base:{ours}" if self.base else ours


class Stage(abc.ABC):
    def __init__(self, subject: Subject) -> None:
        self.subject, self.host = subject, Host()
        self.agent = Agent(self.host)
        self._numbers = itertools.count(10)
        self.fixed_reply("nova", f"127.0.0.1:{nova.PORT}")
        self.agent.settings |= {
            "metadata.datapaths": subject.datapath,
            "metadata.backend": subject.backend,
        }
        if subject.base:
            self.agent.command = [subject.base, "--config-file", self.agent.config_path]
        if subject.peer:
            path = f"PATH={subject.peer.parent}:{os.environ['PATH']}"  # for its own privsep-helper
            config = self.agent.config_path
            self.agent.command = ["env", path, subject.peer, "--config-file", config]
            self.agent.settings |= {"metadata_workers": 16, "agent.root_helper": "env"}

    def fixed_reply(self, name: str, address: str, prefix: Sequence[str] = ()) -> None:
        """Start a haproxy that answers by itself: as Nova, or as the limit of a datapath."""
        config = self.host.directory / f"{name}.cfg"
        config.write_text(f"""\
global
    nbthread 1
    maxconn 2000
frontend fixed
    mode http
    timeout client 30s
    bind {address}
    http-request return status 200 content-type application/json \
lf-string '{{"instance": "%[req.hdr(x-instance-id)]"}}'
""")
        listening = [*prefix, "ss", "-Hltn", "src", address]
        self.host.spawn(
            name, [*prefix, "haproxy", "-db", "-f", config], lambda: self.host.run(listening)
        )

    def _port(self, network: Network | None = None) -> Port:
        return Port([Network([SUBNET]).cidr(next(self._numbers))], network)

    @abc.abstractmethod
    def add_guest(self, beside: Guest | None = None) -> Guest:
        """Return an unplugged guest, on a new network unless it is to be `beside` another."""

    @abc.abstractmethod
    def plug(self, *guests: Guest) -> None: ...

    def settle(self) -> None:  # noqa: B027
        """Wait until the host's daemons have nothing left to do."""


class OvnStage(Stage):
    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.cloud = Cloud(self.host)

    def add_guest(self, beside: Guest | None = None) -> Guest:
        port = self._port(beside.port.network if beside else self.cloud.add_network(SUBNET))
        self.cloud.add_ports(port)
        if self.subject.backend == "local":
            self.agent.write_instance(port.instance_file())
        return self.cloud.boot(port, plug=False)

    def plug(self, *guests: Guest) -> None:
        self.host.plug(*guests)

    def settle(self) -> None:
        self.host.run(["ovn-nbctl", "--timeout=900", "--wait=hv", "sync"], timeout_s=900)

    def add_silent_ports(self, networks: Sequence[Network], each: int) -> None:
        """Bind ports here that have a link and no guest behind it, which is much cheaper."""
        ports = [self._port(network) for network in networks for _ in range(each)]
        links = {f"quiet{port.mac.replace(':', '')[-6:]}": port for port in ports}
        self.cloud.add_ports(*ports)
        self.host.run("ip -batch -", "\n".join(f"tuntap add {name} mode tap" for name in links))
        self.host.run(
            [
                "ovs-vsctl",
                *(
                    word
                    for name, port in links.items()
                    for word in (
                        "--",
                        "add-port",
                        "br-int",
                        name,
                        "--",
                        "set",
                        "Interface",
                        name,
                        f"external_ids:iface-id={port.name}",
                    )
                ),
            ],
            timeout_s=900,
        )

    def add_remote_ports(self, count: int) -> str:
        """Bind ports to another chassis, 100 to a network, and return that chassis's UUID.

        They go straight into the southbound, so ovn-northd is stopped for good.
        """
        self.settle()
        self.cloud.northd.stop()
        self.cloud.sbctl("chassis-add", "far", "geneve", "192.0.2.99")
        far: str = self.cloud.sb.row("Chassis", name="far")["_uuid"]
        for key in range(10000, 10000 + count // 100):
            network = Network([SUBNET])
            datapath = {
                "tunnel_key": key,
                "external_ids": {"name": network.switch, "logical-switch": network.id},
            }
            rows = [row_of(Port([network.cidr(number)], network)) for number in range(10, 110)]
            self.cloud.sb.transact(
                {
                    "op": "insert",
                    "table": "Datapath_Binding",
                    "uuid-name": "it",
                    "row": encode(datapath),
                },
                *(
                    {
                        "op": "insert",
                        "table": "Port_Binding",
                        "row": encode(
                            {
                                "logical_port": row["name"],
                                "mac": row["addresses"],
                                "tunnel_key": number,
                                "external_ids": row["external_ids"],
                                "chassis": ("uuid", far),
                                "datapath": ("named-uuid", "it"),
                            }
                        ),
                    }
                    for number, row in enumerate(rows, 1)
                ),
            )
        return far


class BridgeStage(Stage):
    """A plain bridge has no networks: each guest is an attachment."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.host.start_ovs()
        self.host.add_bridge("br0")
        self.agent.settings["flow.bridges"] = "br0"

    def add_guest(self, beside: Guest | None = None) -> Guest:
        guest = self.host.add_guest(self._port())
        self.agent.write_instance(guest.port.instance_file())
        return guest

    def plug(self, *guests: Guest) -> None:
        self.host.plug(*guests, bridge="br0")


class MacvtapStage(Stage):
    """A Python thread copies each guest's frames, so its requests a second are a lower bound."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._lower = Lan(self.host).add_lower()

    def add_guest(self, beside: Guest | None = None) -> Guest:
        guest = MacvtapGuest(self._port())
        self.agent.write_instance(guest.instance_file(macvtap={"link": self._lower}))
        return guest

    def plug(self, *guests: Guest) -> None:
        for guest in guests:
            assert isinstance(guest, MacvtapGuest)
            name = f"vtap-{guest.name}"
            self.host.run(
                [
                    "ip",
                    "link",
                    "add",
                    "link",
                    self._lower,
                    "name",
                    name,
                    "up",
                    "address",
                    guest.mac,
                    "type",
                    "macvtap",
                    "mode",
                    "bridge",
                ]
            )
            guest.attach(name)


class TapStage(Stage):
    """Its guests' frames are copied as a macvtap guest's are."""

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._bridge = Lan(self.host).add_bridge()

    def add_guest(self, beside: Guest | None = None) -> Guest:
        guest = TapGuest(self._port())
        self.agent.write_instance(guest.instance_file())
        return guest

    def plug(self, *guests: Guest) -> None:
        for guest in guests:
            assert isinstance(guest, TapGuest)
            guest.attach(self.host, self._bridge)


STAGES: dict[str, type[Stage]] = {
    "namespace": OvnStage,
    "flow": OvnStage,
    "bridge": BridgeStage,
    "macvtap": MacvtapStage,
    "tap": TapStage,
}
