"""The flows of br-meta and of plain bridges, as text for ovs-ofctl. Pure.

br-meta swaps addresses, and so keeps no state: a request's source becomes its port's Meta IP, and
its destination the source that the guest used. The reply carries both back.

    0   who is it? The port's key goes into reg0. What is not recognised is dropped.
    10  what does it want? ARP is answered here; TCP and solicitations go to the listener.
    20  the listener's replies: swap back, and take the key from the Meta IP or MAC.
    30  where is that port? Its link goes into reg1.
    40  send it there.

A guest's frame thus leaves only to the listener, or as an ARP reply to the guest itself.

Actions are spelt as a switch reports them (`set_field`, never `load`), or `diff-flows` would see
a difference where there is none.
"""

from __future__ import annotations

from typing import NamedTuple

from ovn_metadata.datapath.br_meta.addresses import MetaRange
from ovn_metadata.model import METADATA_IPV4, METADATA_IPV6

BRIDGE = "br-meta"
LISTENER_OFPORT = 1

COOKIE, COOKIE_MASK = 0x6D657461 << 32, 2**64 - 0x10000  # "meta"; the low 16 bits are a port's key
COMMON_KEY = 0  # for the flows that belong to no port
FENCE_KEY = 0x10000  # outside the mask: the fence stays when the last port has gone
PLAIN_PRIORITY = 60000

_MARK = 0x4D44 << 16  # with the key, it takes a port's identity across a patch pair
_SPARED = 1 << 31  # in reg15, on a request that has passed the fence
_KEY, _LINK = "NXM_NX_REG0[0..15]", "NXM_NX_REG1[0..15]"
_ETH_SRC, _ETH_DST = "NXM_OF_ETH_SRC", "NXM_OF_ETH_DST"
_ARP_REPLY = (
    "move:NXM_NX_ARP_SHA[]->NXM_NX_ARP_THA[],push:NXM_OF_ARP_SPA[],"
    "move:NXM_OF_ARP_TPA[]->NXM_OF_ARP_SPA[],pop:NXM_OF_ARP_TPA[],set_field:2->arp_op,goto_table:30"
)
_REQUEST_IPV4 = f"tcp,nw_dst={METADATA_IPV4},tp_dst=80"
_REQUEST_IPV6 = f"tcp6,ipv6_dst={METADATA_IPV6},tp_dst=80"
_SOLICITATION = f"icmp6,icmp_type=135,icmp_code=0,nd_target={METADATA_IPV6}"
_ADVERTISEMENT = "icmp6,icmp_type=136,icmp_code=0"


class Common(NamedTuple):
    """On br-meta: what all ports use."""

    key: int = COMMON_KEY

    def flows(self, meta: MetaRange) -> list[str]:
        stamp = (
            f"set_field:{meta.next_hop_mac}->eth_src,move:{_KEY}->{_ETH_SRC}[0..15],"
            f"set_field:{meta.listener_mac}->eth_dst"
        )
        to_listener = f"output:{LISTENER_OFPORT}"
        flows = [
            f"table=0,priority=200,in_port={LISTENER_OFPORT} actions=goto_table:20",
            f"table=10,priority=100,{_arp_for(METADATA_IPV4)} actions={_ARP_REPLY}",
            # Only some datapaths let flows build an advertisement, so the listener's kernel does.
            f"table=10,priority=100,{_SOLICITATION} "
            f"actions={stamp},move:{_ETH_SRC}[]->NXM_NX_ND_SLL[],{to_listener}",
            f"table=20,priority=100,{_ADVERTISEMENT},dl_dst={meta.next_hop_mac}/ff:ff:ff:ff:00:00 "
            f"actions=move:{_ETH_DST}[0..15]->{_KEY},goto_table:30",
            # Open vSwitch sends nothing back to its in_port, unless that is forgotten.
            f"table=40,priority=100,arp actions=move:{_ETH_SRC}[]->NXM_NX_ARP_SHA[],"
            f"set_field:ANY->in_port,output:{_LINK}",
            f"table=40,priority=100,{_ADVERTISEMENT} "
            f"actions=move:{_ETH_SRC}[]->NXM_NX_ND_TLL[],output:{_LINK}",
            f"table=40,priority=0 actions=output:{_LINK}",
        ]
        for request, tcp, field, name, base, service in [
            (_REQUEST_IPV4, "tcp", "NXM_OF_IP", "ip_src", meta.ipv4(0), METADATA_IPV4),
            (_REQUEST_IPV6, "tcp6", "NXM_NX_IPV6", "ipv6_src", meta.ipv6(0), METADATA_IPV6),
        ]:
            swap = f"move:{field}_SRC[]->{field}_DST[]"
            flows += [
                f"table=10,priority=100,{request} actions={swap},set_field:{base}->{name},"
                f"move:{_KEY}->{field}_SRC[0..15],{stamp},{to_listener}",
                f"table=20,priority=100,{tcp},tp_src=80 actions=move:{field}_DST[0..15]->{_KEY},"
                f"{swap},set_field:{service}->{name},goto_table:30",
            ]
        return flows


class OvnPort(NamedTuple):
    """On br-meta: one MAC of a port on an OVN network."""

    key: int
    link: int  # the ofport of the network's veth
    mac: str
    localport_mac: str
    ips: tuple[str, ...]  # IPv4; a request that a router forwards has lost the guest's MAC
    next_hops: tuple[str, ...]

    def flows(self, meta: MetaRange) -> list[str]:
        identified = _identified(self.key)
        return [
            f"table=0,priority=100,in_port={self.link},dl_src={self.mac} actions={identified}",
            *(
                f"table=0,priority=90,in_port={self.link},ip,nw_src={ip} actions={identified}"
                for ip in self.ips
            ),
            *_port(self, self.localport_mac),
        ]


class PlainPort(NamedTuple):
    """On br-meta: a port of a plain bridge."""

    key: int
    link: int  # the ofport of our end of the patch pair
    mac: str
    next_hops: tuple[str, ...]

    def flows(self, meta: MetaRange) -> list[str]:
        mark = _MARK | self.key
        return [
            f"table=0,priority=100,in_port={self.link},pkt_mark={mark:#x} "
            f"actions={_set_mark(0)},{_identified(self.key)}",
            *_port(self, meta.listener_mac, f"{_set_mark(mark)},"),
        ]


class Guard(NamedTuple):
    """On a plain bridge: nothing but replies to known ports comes in from br-meta."""

    key: int
    link: int  # the ofport of that bridge's end of the patch pair

    def flows(self, meta: MetaRange) -> list[str]:
        return [f"table=0,priority={PLAIN_PRIORITY},in_port={self.link} actions=drop"]


class Diversion(NamedTuple):
    """On a plain bridge: takes one port's requests to br-meta, and brings the replies back."""

    key: int
    link: int
    ofport: int
    next_hops: tuple[str, ...]

    def flows(self, meta: MetaRange) -> list[str]:
        mark, head = _MARK | self.key, f"table=0,priority={PLAIN_PRIORITY + 1}"
        arps = map(_arp_for, (METADATA_IPV4, *self.next_hops))
        # A frame that the guest has tagged itself belongs to another network, and meets the fence.
        return [
            *(
                f"{head},in_port={self.ofport},vlan_tci=0/0x1000,{request} "
                f"actions={_set_mark(mark)},output:{self.link}"
                for request in (*arps, _REQUEST_IPV4, _REQUEST_IPV6, _SOLICITATION)
            ),
            f"{head},in_port={self.link},pkt_mark={mark:#x} "
            f"actions={_set_mark(0)},output:{self.ofport}",
        ]


class Fence(NamedTuple):
    """On a plain bridge: drops the requests that no diversion takes, except from some ports."""

    key: int
    spared: tuple[int, ...]

    def flows(self, meta: MetaRange) -> list[str]:
        """Return the fence. A spared request is marked, and looked up again among other flows."""
        flows, passing = [], f"set_field:{_SPARED:#x}/{_SPARED:#x}->reg15,resubmit(,0)"
        for request in (_REQUEST_IPV4, _REQUEST_IPV6):
            match = f"reg15=0/{_SPARED:#x},{request}"
            flows.append(f"table=0,priority={PLAIN_PRIORITY - 2},{match} actions=drop")
            flows += [
                f"table=0,priority={PLAIN_PRIORITY - 1},in_port={port},{match} actions={passing}"
                for port in ("LOCAL", *self.spared)
            ]
        return flows


Group = Common | OvnPort | PlainPort | Guard | Diversion | Fence  # the flows that share a cookie


def render(group: Group, meta: MetaRange) -> list[str]:
    """Return a group's flows. No two have the same match, so a bridge holds just as many."""
    return [f"cookie={COOKIE | group.key:#x},{flow}" for flow in dict.fromkeys(group.flows(meta))]


def _arp_for(ip: str) -> str:
    return f"arp,arp_op=1,arp_tpa={ip}"


def _identified(key: int) -> str:
    return f"set_field:{key}->reg0,goto_table:10"


def _port(port: OvnPort | PlainPort, sender_mac: str, also: str = "") -> list[str]:
    """Return a port's reply flows. They lead to its own MAC, so no borrower can connect."""
    return [
        *(
            f"table=10,priority=90,reg0={port.key},{_arp_for(ip)} actions={_ARP_REPLY}"
            for ip in port.next_hops
        ),
        f"table=30,priority=100,reg0={port.key} actions=set_field:{sender_mac}->eth_src,"
        f"set_field:{port.mac}->eth_dst,{also}set_field:{port.link}->reg1,goto_table:40",
    ]


def _set_mark(mark: int) -> str:
    return f"set_field:{mark:#x}->pkt_mark"
