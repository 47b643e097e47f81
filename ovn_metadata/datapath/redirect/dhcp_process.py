"""In the helper: a datapath's DHCP server. It starts at the first lease, and ends with us."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from ipaddress import IPv4Interface

from ovn_metadata.datapath.redirect import nft
from ovn_metadata.dhcp import server
from ovn_metadata.dhcp.lease import Lease
from ovn_metadata.host import accounts, processes
from ovn_metadata.host.kernel import netns

TIMEOUT_S = 1
_SO_NO_CHECK = 11


class DhcpProcess:
    """Safe in any thread. A new process has no leases, so the agent watches `pid`."""

    def __init__(self, namespace: str) -> None:
        self.pid = 0
        self._namespace, self._lock = namespace, threading.RLock()
        self._made_in: int | None = None
        self._resources = contextlib.ExitStack()

    def tell(self, leases: Mapping[int, Lease | None]) -> None:
        """Set or withdraw the leases of the links with these indices."""
        message = {
            nft.identities(index)[0]: [IPv4Interface(lease.address).packed.hex(), lease[1].hex()]
            if lease and lease.address
            else None
            for index, lease in leases.items()
        }
        with self._lock:
            if self.pid and self._made_in == netns.identity(self._namespace):
                with contextlib.suppress(OSError):  # it has ended, or hangs with a full queue
                    self._channel.send(json.dumps(message).encode())
                    return
            self.stop()
            if any(message.values()):
                self._start()
                self._channel.send(json.dumps(message).encode())

    def ages_s(self, indices: Sequence[int]) -> list[int | None] | None:
        """Return how long ago each link was given its lease; None if no server answers."""
        with self._lock, contextlib.suppress(OSError):
            if self.pid:
                links = [nft.identities(index)[0] for index in indices]
                self._channel.send(json.dumps(links).encode())
                self._unanswered += 1
                while self._unanswered:
                    reply = self._channel.recv(server.MAX_MESSAGE)
                    self._unanswered -= 1
                return list(json.loads(reply)) if reply else None
        return None

    def stop(self) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            self.pid = 0
            self._resources.close()

    def _start(self) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._resources.enter_context(self._channel).settimeout(TIMEOUT_S)
        self._made_in, self._unanswered = netns.identity(self._namespace), 0
        with theirs, netns.inside(self._namespace), socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the last one may be ending
            # A virtio NIC would get the checksum unfinished, which old clients take for wrong.
            udp.setsockopt(socket.SOL_SOCKET, _SO_NO_CHECK, 1)
            udp.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)  # to send from any address
            udp.setblocking(False)
            udp.bind(("", server.SERVER_PORT))
            command = [sys.executable, "-m", server.__name__, str(accounts.NOBODY)]
            self.pid = processes.spawn(command, stdin=theirs.fileno(), stdout=udp.fileno())
        self._resources.callback(os.close, process := os.pidfd_open(self.pid))
        self._resources.callback(signal.pidfd_send_signal, process, signal.SIGKILL)
