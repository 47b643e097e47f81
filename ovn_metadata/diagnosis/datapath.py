"""What `explain` asks of each datapath, and what it knows when it asks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from ovn_metadata.agent import report
from ovn_metadata.config import Config
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.ovs.vswitch import Interface, Vswitch
from ovn_metadata.store.instance import Instance, Nic

MOST_PORTS = 32  # an address such as 10.0.0.5 may be on thousands of networks

Known = tuple[report.AttachmentStatus, report.PortStatus]


class Explanation(NamedTuple):
    port: str
    instance: str
    network: str
    datapath: str
    hops: list[Verdict]


@dataclass
class Search:
    """What has been found out about a query."""

    config: Config
    query: Query
    agent: report.Status | Verdict  # or why there is none
    vswitch: Vswitch | None = None
    known: list[Known] = field(default_factory=list)  # the agent's ports that the query means
    obstacles: list[Verdict] = field(default_factory=list)  # what could not be looked at


def not_plugged_in(instance: Instance, nic: Nic, next_step: str) -> Verdict:
    detail = f"{instance.file} has a NIC with MAC {nic.mac}, but it is not plugged in here"
    return fault("binding", detail, next_step)


class Diagnosis:
    """One datapath's part of `explain`. One that is off has it too: that may be the fault."""

    next_steps: ClassVar[Mapping[str, str]] = {}  # by hop, for faults that its driver finds
    libvirt_types: ClassVar[tuple[str, ...]] = ()  # those of the interfaces that it serves

    def __init__(self, name: str, search: Search) -> None:
        self.name, self.search, self.config = name, search, search.config
        self.is_on = name in self.config.datapaths

    def explanations(self) -> Iterable[Explanation]:
        """Explain the ports that have hops before this host, whether the agent has them or not."""
        return ()

    def stray(self, interface: Interface) -> Verdict | None:
        """Say why an Open vSwitch port leads to no guest, if it is this datapath's business."""
        return None

    def unplugged(self, instance: Instance, nic: Nic) -> Verdict | None:
        """Say why a NIC of an instance file is not here, if it is this datapath's business."""
        return None
