"""Guests whose NIC is a descriptor on the host, as under QEMU, and those on a tap."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
import threading
from collections.abc import Iterator
from typing import Any

from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.lan import MAX_FRAME
from ovn_metadata.sandbox.ports import Port

_TUNSETIFF, _PLAIN_TAP = 0x400454CA, 0x1002


def _open_tap(name: str) -> int:
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _PLAIN_TAP))
    return descriptor


class EmulatedGuest(Guest):
    """Its eth0 is a tap device. A thread copies frames to and from the host, as QEMU would."""

    def __init__(self, port: Port, name: str = "", next_hop: str | None = "") -> None:
        super().__init__(port, name, next_hop)
        with self.inside():
            self._own = _open_tap("eth0")
        self.run(["ip", "link", "set", "eth0", "address", self.mac])
        self.configure()
        self._attached = contextlib.ExitStack()

    def _connect(self, queue: int) -> None:
        stopped, stop = os.pipe()
        thread = threading.Thread(target=self._copy, args=[queue, stopped], daemon=True)
        thread.start()
        for descriptor in (queue, stopped):
            self._attached.callback(os.close, descriptor)
        self._attached.callback(thread.join)
        self._attached.callback(os.close, stop)

    def detach(self) -> None:
        self._attached.close()

    def close(self) -> None:
        self.detach()
        os.close(self._own)

    def _copy(self, queue: int, stopped: int) -> None:
        peers, poller = {queue: self._own, self._own: queue}, select.poll()
        for descriptor in (*peers, stopped):
            poller.register(descriptor, select.POLLIN)
        while True:
            for ready, events in poller.poll():
                if ready == stopped:
                    return
                if not events & select.POLLIN:  # its link has been deleted
                    poller.unregister(ready)
                    continue
                with contextlib.suppress(OSError):  # a link that is down loses frames
                    os.write(peers[ready], os.read(ready, MAX_FRAME))


class TapGuest(EmulatedGuest):
    def instance_file(self) -> dict[str, Any]:
        nic = {"mac": self.mac, "addresses": self.port.cidrs}
        return {"id": self.instance, "name": self.name, "project": self.project, "nics": [nic]}

    def attach(self, host: Host, bridge: str = "") -> None:
        with self.booting(host, bridge):
            pass

    @contextlib.contextmanager
    def booting(self, host: Host, bridge: str = "") -> Iterator[None]:
        """Make the tap as libvirt does: it has a MAC like the guest's, and goes with `detach`.

        The guest's frames pass once the block has ended.
        """
        self.detach()
        queue = _open_tap(self.tap)
        try:
            master = ["master", bridge] if bridge else []
            host.run(["ip", "link", "set", self.tap, "address", f"fe{self.mac[2:]}", *master, "up"])
            yield
        finally:
            self._connect(queue)
