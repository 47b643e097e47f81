"""`ovn-metadata issuer serve` as a process, and who asks it for an identity: guests, containers."""

from __future__ import annotations

import http.client
import json
import ssl
import urllib.parse
from typing import Any

from ovn_metadata.sandbox import agent
from ovn_metadata.sandbox.guest import Guest, Reply
from ovn_metadata.sandbox.host import Host
from ovn_metadata.sandbox.machine import TIMEOUT_S, Daemon
from ovn_metadata.sandbox.ports import Port
from ovn_metadata.sandbox.tls import Authority, Identity

ADDRESS = "203.0.113.1"

_WITHOUT_OVN = "[metadata]\ndatapaths = macvtap"


class Issuer(Daemon):
    """An issuer, not yet started, on the first host, which every other can reach.

    It asks that host's southbound, if it has one. Issuers on other ports share its keys and files.
    """

    def __init__(self, host: Host, authority: Authority, port: int = 8443) -> None:
        self.authority, self.port, self.url = authority, port, f"https://{ADDRESS}:8443"
        self.state_path = host.directory / "issuer-state"
        self.instance_dir = self.state_path / "instances"
        self.instance_dir.mkdir(parents=True, exist_ok=True)
        self.config_path = host.directory / "issuer.conf"
        southbound = host.settings.get("ovn.ovn_sb_connection")
        places = f"[ovn]\novn_sb_connection = {southbound}" if southbound else _WITHOUT_OVN
        self.config_path.write_text(f"[DEFAULT]\nstate_path = {self.state_path}\n{places}\n")
        host.run(f"ip address replace {ADDRESS}/32 dev lo")
        own = authority.issue(ADDRESS)
        self.tool = [*agent.program("ovn-metadata"), "--config-file", self.config_path, "issuer"]
        self.flags = [
            f"--listen={ADDRESS}:{port}",
            f"--url={self.url}",
            f"--tls-cert={own.certificate}",
            f"--tls-key={own.key}",
            f"--tls-client-ca={authority.certificate}",
        ]
        super().__init__(host, f"issuer-{port}", [*self.tool, "serve", *self.flags], self._answers)

    def _answers(self) -> bool:
        return self.ask("/.well-known/openid-configuration").status == 200

    def admit(self, host: Host) -> dict[str, object]:
        """Give a host a certificate in its chassis's name. Return its agent's settings."""
        if host is not self.machine:
            host.run(f"ip route replace {ADDRESS} dev mgmt")
        own = self.authority.issue(host.chassis)
        return {
            "identity.issuer_url": self.url,
            "identity.ca_cert": self.authority.certificate,
            "identity.certificate": own.certificate,
            "identity.private_key": own.key,
        }

    def ask(self, path: str, fields: Any = None, client: Identity | None = None) -> Reply:
        """GET a path, or POST `fields` to it, with or without a client certificate."""
        context = ssl.create_default_context(cafile=self.authority.certificate)
        if client:
            context.load_cert_chain(*client)
        server = http.client.HTTPSConnection(ADDRESS, self.port, timeout=TIMEOUT_S, context=context)
        try:
            body = None if fields is None else json.dumps(fields)
            server.request("POST" if body else "GET", path, body)
            reply = server.getresponse()
            headers = {name.lower(): value for name, value in reply.getheaders()}
            return Reply(reply.status, reply.read(), headers)
        except OSError as error:
            return Reply(0, repr(error).encode())
        finally:
            server.close()


def session(guest: Guest) -> dict[str, str]:
    """Return the header with a new session token."""
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "600"}
    reply = guest.get("/latest/api/token", method="PUT", headers=lifetime)
    return {"X-aws-ec2-metadata-token": reply.body.decode().strip()}


def identity(guest: Guest, audience: str = "vault") -> Reply:
    """Ask for the guest's identity token."""
    query = urllib.parse.urlencode({"audience": audience})
    return guest.get(f"/latest/identity?{query}", headers=session(guest))


def container_in(guest: Guest) -> Guest:
    """Return a namespace behind the guest's NAT, as Docker makes one. It has the guest's ids."""
    port = Port(["172.17.0.2/24"], instance=guest.instance, project=guest.project)
    container = Guest(port, f"{guest.name}-container", next_hop="172.17.0.1")
    guest.run(f"""ip link add docker0 up type veth peer name eth0 netns {container.name}
                  ip address add 172.17.0.1/24 dev docker0
                  echo 1 >/proc/sys/net/ipv4/ip_forward
                  nft 'add table ip nat
                       add chain ip nat out {{ type nat hook postrouting priority srcnat; }}
                       add rule ip nat out oifname eth0 masquerade'""")
    container.configure()
    return container
