"""A hypervisor whose namespaces, flows and processes a test can look at."""

import re

from ovn_metadata.sandbox import host
from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import DATAPATH_TYPE
from tests.sandbox import processes


class Host(host.Host):
    def add_bridge(self, name: str) -> None:
        self.vsctl("add-br", name, "--", "set", "Bridge", name, f"datapath_type={DATAPATH_TYPE}")

    def unplug(self, *guests: Guest) -> None:
        self.vsctl(*(word for guest in guests for word in ("--", "del-port", guest.tap)))

    def namespaces(self) -> list[str]:
        """Return the named network namespaces, except those that are guests."""
        return sorted(
            path.name
            for path in (self.root / "run/netns").iterdir()
            if not (self.directory.parent / path.name).exists()
        )

    def flows(self, bridge: str) -> list[str]:
        listing = self.run(["ovs-ofctl", "-OOpenFlow15", "--no-stats", "dump-flows", bridge])
        return sorted(re.findall(r"\S.*", listing))

    def runs(self, process: processes.Process) -> bool:
        """Return whether a process belongs to this host, and not to another."""
        try:
            return (self.root / "run/openvswitch").samefile(
                f"/proc/{process.pid}/root/run/openvswitch"
            )
        except OSError:
            return False
