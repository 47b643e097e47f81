"""The part of `explain` that differs by datapath. Each one's `diagnosis.py` has a `DIAGNOSIS`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

from ovn_metadata.diagnosis.verdicts import Verdict, fault

if TYPE_CHECKING:
    from ovn_metadata.diagnosis.explanation import Explanation, Search
    from ovn_metadata.ovs.vswitch import Interface
    from ovn_metadata.store.instance import Instance, Nic


def not_plugged_in(instance: Instance, nic: Nic, next_step: str) -> Verdict:
    detail = f"{instance.file} has a NIC with MAC {nic.mac}, but it is not plugged in here"
    return fault("binding", detail, next_step)


class Diagnosis:
    """One is made for each datapath, also for one that is off: that may be the very fault."""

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
