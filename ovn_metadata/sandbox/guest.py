"""A guest: a network namespace with one NIC, eth0, and an HTTP client."""

from __future__ import annotations

import http.client
import itertools
import json
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6
from ovn_metadata.sandbox.machine import TIMEOUT_S, Machine, SandboxError, wait
from ovn_metadata.sandbox.ports import Port

META_DATA = "/openstack/latest/meta_data.json"

_serials = itertools.count(1)


@dataclass(frozen=True)
class Reply:
    """What a guest got for a request."""

    status: int  # 0 if no HTTP reply came; the body then says why
    body: bytes = b""
    headers: dict[str, str] = field(default_factory=dict)  # by lower-case name

    @property
    def seen(self) -> dict[str, Any]:
        """The JSON object in a 200, such as the stand-in Nova's echo; otherwise empty."""
        try:
            value = json.loads(self.body) if self.status == 200 else {}
        except ValueError:
            return {}
        return value if isinstance(value, dict) else {}

    @property
    def instance(self) -> str | None:
        """Whose data this is, by the stand-in Nova's echo or a real meta_data.json.

        A last good answer is nobody's, or it would hide from a test that the backend is lost.
        """
        seen = {} if "age" in self.headers else self.seen
        return seen.get("instance") or seen.get("uuid")


class Guest(Machine):
    """A guest with no NIC yet. `Host.cable` gives it one; who makes another calls `configure`.

    `next_hop` is its route to the metadata address: a gateway, "" for on-link, None for no route.
    """

    def __init__(self, port: Port, name: str = "", next_hop: str | None = "") -> None:
        serial = next(_serials)
        name = name or f"vm{serial}"
        super().__init__(name, ["ip", "netns", "exec", name], f"/run/netns/{name}")
        subprocess.run(["ip", "netns", "add", name], check=True)
        self.port, self.next_hop = port, next_hop
        self.tap = f"tap-vm{serial}"  # the host's end of the NIC

    @property
    def instance(self) -> str:
        return self.port.instance

    @property
    def project(self) -> str:
        return self.port.project

    @property
    def mac(self) -> str:
        return self.port.mac

    @property
    def ip(self) -> str:
        return self.port.ips[0]

    def configure(self) -> None:
        """Bring eth0 up with the port's addresses, in place of any that it had."""
        steps = ["link set lo up", "link set eth0 up", "address flush dev eth0 scope global"]
        steps += [f"address add {cidr} dev eth0" for cidr in self.port.cidrs]
        if self.next_hop is not None and any("." in cidr for cidr in self.port.cidrs):
            via = f"via {self.next_hop}" if self.next_hop else ""
            steps.append(f"route replace {METADATA_IPV4} {via} dev eth0")
        # The userspace datapath passes on a checksum that was left for the hardware to finish.
        self.run(
            """cd /proc/sys/net
                    [ ! -d ipv6/conf/eth0 ] || echo 0 >ipv6/conf/eth0/accept_dad
                    echo 100 >ipv4/neigh/eth0/retrans_time_ms
                    ethtool -K eth0 tx off
                    ip -batch -""",
            stdin="\n".join(steps),
        )

    def connect(
        self,
        *,
        v6: bool = False,
        source: str = "",
        source_port: int = 0,
        timeout_s: float = TIMEOUT_S,
    ) -> socket.socket:
        """Return a connection to port 80 of the metadata address."""
        with self.inside():
            scope = (0, socket.if_nametoindex("eth0")) if v6 else ()
            client = socket.socket(socket.AF_INET6 if v6 else socket.AF_INET)
        try:
            client.settimeout(timeout_s)
            if source or source_port:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                client.bind((source, source_port, *scope))
            client.connect((METADATA_IPV6 if v6 else METADATA_IPV4, 80, *scope))
        except OSError:
            client.close()
            raise
        return client

    def get(
        self,
        path: str = META_DATA,
        *,
        method: str = "GET",
        body: bytes | None = None,
        headers: Mapping[str, str] | None = None,
        timeout_s: float = TIMEOUT_S,
        connect_timeout_s: float | None = None,
        **options: Any,
    ) -> Reply:
        """Make one request, on a connection of its own. `options` go to `connect`."""
        v6 = options.get("v6")
        client = http.client.HTTPConnection(f"[{METADATA_IPV6}]" if v6 else METADATA_IPV4)
        try:
            client.sock = self.connect(timeout_s=connect_timeout_s or timeout_s, **options)
            client.sock.settimeout(timeout_s)
            client.request(method, path, body, dict(headers or {}))
            reply = client.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            return Reply(reply.status, reply.read(), headers)
        except (OSError, http.client.HTTPException) as error:
            return Reply(0, repr(error).encode())
        finally:
            client.close()

    def probe(self, **options: Any) -> Reply:
        """Like `get`, but give up quickly on connecting, and forget what was not resolved."""
        reply = self.get(**{"connect_timeout_s": 0.25, **options})
        if not reply.status:
            self.attempt(["ip", "neighbour", "flush", "dev", "eth0"])
        return reply

    def wait_served(self, within_s: float = TIMEOUT_S, **options: Any) -> Reply:
        """Ask, with the options of `get`, until the answer is this guest's own."""
        return self.wait_status(None, within_s, **options)

    def wait_status(self, status: int | None, within_s: float = TIMEOUT_S, **options: Any) -> Reply:
        """Likewise until the answer has this status. None stands for the guest's own answer."""
        last, what = Reply(0), "be served" if status is None else f"get a {status}"

        def ask() -> bool:
            nonlocal last
            last = self.probe(**options)
            return last.instance == self.instance if status is None else last.status == status

        try:
            wait(ask, f"{self.name} to {what}", within_s)
        except SandboxError as error:
            raise SandboxError(f"{error}; last reply: {last.status} {last.body[:300]!r}") from None
        return last
