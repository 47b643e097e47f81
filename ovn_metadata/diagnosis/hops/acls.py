"""Traces a request and its reply through the integration bridge, and names the ACL that drops one.

ovs-vswitchd does the tracing, on the flows that packets really meet, and sends nothing. ovn-trace
would first copy the whole southbound. A flow's cookie leads to its logical flow, and so to the ACL.
"""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

from ovn_metadata import model
from ovn_metadata.config import Remote
from ovn_metadata.diagnosis.southbound import LogicalFlow, Southbound
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import HostError
from ovn_metadata.ovn.southbound.bindings import Binding
from ovn_metadata.ovs.vswitch import Vswitch
from ovn_metadata.source.ovn import networks
from ovn_metadata.system import programs

HOP = "ACLs"
TIMEOUT_S = 5
_PRIORITY_OFFSET = 1000  # what ovn-northd adds to an ACL's priority
_GUESTS_TCP_PORT = 49152


class _End(NamedTuple):
    ofport: int
    mac: str
    ip: str
    tcp_port: int
    vlan: int = 0


def judge(
    port: Binding, localport: Binding, southbound: Southbound, vswitch: Vswitch, remote: Remote
) -> Verdict | None:
    """Return nothing if either port is not ready for it, which another hop then shows."""
    ofports = {
        each.iface_id: each.ofport or 0
        for each in vswitch.interfaces()
        if each.bridge == vswitch.integration_bridge
    }
    addresses = networks.port_of(port, "", None).addresses
    our_macs = networks.port_of(localport, "", None).macs
    theirs, ours = ofports.get(port.parent or port.name, 0), ofports.get(localport.name, 0)
    if not (addresses and our_macs and theirs > 0 and ours > 0):
        return None
    # Guests ask over IPv4 if they can, and else from their link-local address.
    ip, mac = min(addresses, key=lambda each: (":" in each.ip, not each.ip.startswith("fe80:")))
    guest = _End(theirs, mac, ip, _GUESTS_TCP_PORT, southbound.vlan(port) if port.parent else 0)
    service = _End(ours, our_macs[0], model.METADATA_IPV6 if ":" in ip else model.METADATA_IPV4, 80)
    try:
        trace = functools.partial(_trace, _vswitchd(remote), vswitch.integration_bridge)
        request = trace(guest, service, "syn")
        if not _reaches(request, service):
            rule = f"an egress rule that allows TCP to {service.ip} port 80"
            return _blame("request", request, southbound.flows_of(port.datapath), rule)
        # The reply is known to each zone of conntrack in which the request was committed.
        committed = re.findall(r"ct\(commit,zone=(\d+)", request)
        states: list[str] = []
        while True:
            reply = trace(service, guest, "syn|ack", *states)
            zones = re.findall(r"ct\(zone=(\d+)[^ ]*recirc", reply)
            if len(zones) <= len(states):
                break
            states.append("trk,est,rpl" if zones[len(states)] in committed else "trk,inv")
    except (HostError, OSError) as error:
        return remark(HOP, f"not traced: {error}", "run this as root, where ovs-vswitchd runs")
    if not _reaches(reply, guest):
        rule = f"a stateless ingress rule that allows TCP from {service.ip}"
        return _blame("reply", reply, southbound.flows_of(port.datapath), rule)
    return ok(HOP, f"a request from {ip} and its reply both pass")


def _vswitchd(remote: Remote) -> str:
    """Return ovs-appctl's target. It refuses a pid file from another container, not the socket."""
    kind, _, database = remote.addresses[0].partition(":")
    if kind == "unix" and (pid_file := Path(database).with_name("ovs-vswitchd.pid")).exists():
        return str(pid_file.with_suffix(f".{pid_file.read_text().strip()}.ctl"))
    return "ovs-vswitchd"


def _trace(target: str, bridge: str, source: _End, to: _End, flags: str, *states: str) -> str:
    """Trace a segment. `states` are conntrack's answers, in turn; after them it says "new"."""
    protocol, ip = ("tcp6", "ipv6") if ":" in to.ip else ("tcp", "nw")
    packet = (
        f"in_port={source.ofport},{protocol},dl_src={source.mac},dl_dst={to.mac},"
        f"{ip}_src={source.ip},{ip}_dst={to.ip},nw_ttl=64,"
        f"tp_src={source.tcp_port},tp_dst={to.tcp_port},tcp_flags={flags}"
    ) + (f",dl_vlan={source.vlan}" if source.vlan else "")
    command = [f"--timeout={TIMEOUT_S}", f"--target={target}", "--", "ofproto/trace"]
    command += [word for state in states for word in ("--ct-next", state)]
    return programs.run("ovs-appctl", *command, bridge, packet)


def _reaches(trace: str, end: _End) -> bool:
    return bool(re.search(rf"^ +output:{end.ofport}$", trace, re.MULTILINE))


def _blame(what: str, trace: str, flows: list[LogicalFlow], rule: str) -> Verdict:
    by_cookie = {flow.cookie: flow for flow in flows}
    cookies = (int(each, 16) for each in re.findall(r"cookie 0x(\w+)", trace))
    passed = [by_cookie[cookie] for cookie in cookies if cookie in by_cookie]
    if not passed:
        return remark(HOP, "not traced: the bridge has no flows for this port")
    stage = passed[-1].stage
    step = f"give the port's security group or ACLs {rule}"
    if "_acl" not in stage:
        detail = f"no ACL stops the {what}, but it ends in OVN's stage {stage}"
        return fault(HOP, detail, "check that ovn-controller runs, and the port's port security")
    # Since OVN 23.06 one stage finds the ACL, and the next carries out its verdict.
    deciding = stage.removesuffix("_action").removesuffix("_eval")
    acls = [flow for flow in passed if flow.hint and flow.stage.removesuffix("_eval") == deciding]
    if not acls:
        cause = (
            "conntrack has not seen the request"
            if "ct.inv" in passed[-1].match
            else "no ACL allows it"
        )
        return fault(HOP, f"the {what} is dropped, since {cause}", step)
    acl = acls[-1]
    match = re.sub(r"^reg[^(]*\((.*)\)$", r"\1", acl.match)
    if "@neutron_pg_drop" in match:
        match += "; that is, no rule of its security groups allows it"
    return fault(
        HOP,
        f"the {what} is dropped by ACL {acl.hint}, of priority "
        f"{acl.priority - _PRIORITY_OFFSET}: {match}",
        f"{step}; 'ovn-nbctl list ACL {acl.hint}' shows the one that drops it",
    )
