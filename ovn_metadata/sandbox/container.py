"""A container as Docker or Kubernetes makes one: a namespace behind its guest's NAT."""

from __future__ import annotations

from ovn_metadata.sandbox.guest import Guest
from ovn_metadata.sandbox.ports import Port


def behind_nat(guest: Guest) -> Guest:
    """Return a new container in `guest`. To the agent it is the guest, so it has the same ids."""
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
