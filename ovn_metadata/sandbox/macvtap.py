"""A guest on a macvtap link, without QEMU."""

from __future__ import annotations

from typing import Any

from ovn_metadata.host.kernel import links, rtnetlink
from ovn_metadata.macvtap import device
from ovn_metadata.sandbox.machine import SandboxError
from ovn_metadata.sandbox.tap import EmulatedGuest


class MacvtapGuest(EmulatedGuest):
    def instance_file(self, lower: str, mode: str = "bridge") -> dict[str, Any]:
        return {
            "id": self.instance,
            "name": self.name,
            "project": self.project,
            "nics": [
                {
                    "mac": self.mac,
                    "addresses": self.port.cidrs,
                    "macvtap": {"link": lower, "mode": mode},
                }
            ],
        }

    def attach(self, name: str) -> None:
        """Hold the macvtap link `name` open, in place of any other."""
        self.detach()
        with rtnetlink.session(f"find {name}") as route:
            link = links.get(route, name)
        if not link:
            raise SandboxError(f"there is no link {name}")
        self.tap = name
        [queue] = device.open_queues(link, 1, vnet_header=False)
        self._connect(queue)
