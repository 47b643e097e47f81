"""The hops that libvirt decides: whether the domain runs, will ask, and has a way to us."""

from __future__ import annotations

import contextlib
import shlex
from typing import NamedTuple

from defusedxml import ElementTree

from ovn_metadata.diagnosis.hops import host_hops
from ovn_metadata.diagnosis.query import Query
from ovn_metadata.diagnosis.verdicts import Explanation, Verdict, fault, ok, remark
from ovn_metadata.errors import InputError
from ovn_metadata.libvirt import domain as domain_xml
from ovn_metadata.libvirt import live
from ovn_metadata.libvirt.connection import Connection
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Domain

_DATAPATHS = {"openvswitch": "bridge", "direct": "macvtap"}  # by the type of an interface
_DATAPATHS |= dict.fromkeys(["network", "bridge", "ethernet"], "tap")


class _Nic(NamedTuple):
    interface: live.Interface
    names: frozenset[str]  # what its port may be called
    route: Verdict | None  # none if the agent answers its DHCP


class _Domain(NamedTuple):
    name: str
    instance: str
    state: Verdict
    asks: bool
    nics: list[_Nic]  # those that the query means


def domains(query: Query, files: InstanceDirectory) -> list[_Domain]:
    """Return the domains that a query means, and tell the query of their ports."""
    with contextlib.closing(Connection(query.config.libvirt_uri, lambda _: None)) as connection:
        found = [_if_meant(query, files, connection, uuid) for uuid in connection.uuids()]
    query.ports.update(*(nic.names for domain in filter(None, found) for nic in domain.nics))
    return list(filter(None, found))


def _if_meant(
    query: Query, files: InstanceDirectory, connection: Connection, uuid: str
) -> _Domain | None:
    if not (content := connection.xml(uuid)):
        return None
    (domain, interfaces), instance = live.read(uuid, content), files.by_domain(uuid)
    ids = {uuid, instance.id} if instance else {uuid}
    if is_meant := query.text == domain.name or ids & query.instances:
        query.instances |= ids
    own_nics, nics = {nic.mac: nic for nic in (instance or domain).nics}, []
    for each in interfaces:
        port, addresses = (nic.port, nic.addresses) if (nic := own_nics.get(each.mac)) else ("", ())
        names = frozenset(filter(None, [each.link, each.mac, port]))
        if is_meant or names & query.ports or query.is_among([each.mac, *addresses]):
            is_static = any("." in address and "/" in address for address in addresses)
            is_leased = query.config.answer_dhcp and is_static and each.type != "openvswitch"
            nics.append(_Nic(each, names, None if is_leased else _route(connection, each.network)))
    if not (is_meant or nics):
        return None
    asks = True  # XML that cannot be parsed is the domain's problem already
    with contextlib.suppress(InputError):
        asks = domain_xml.parse(content, uuid).asks_for_metadata
    refusal = None if instance else domain.problem or files.why_pending(("id", uuid))
    state = _state(domain, bool(interfaces), refusal)
    return _Domain(domain.name, instance.id if instance else uuid, state, asks, nics)


def _state(domain: Domain, has_interface: bool, refusal: str | None) -> Verdict:
    name = shlex.quote(domain.name)
    if not domain.is_running:
        return fault("domain", f"{domain.name} is shut off", f"run 'virsh start {name}'")
    if not has_interface:
        step = f"add one with 'virsh attach-interface {name} network default --persistent'"
        return fault("domain", f"{domain.name} has no network interface", step)
    if refusal is None:
        return ok("domain", f"libvirt runs {domain.name}")
    step = "fix that file; 'ovn-metadata instance validate' lists every fault"
    if "<metadata>" in refusal:  # 'virsh edit' would not change the running domain
        step = (
            f"run: virsh metadata {name} {live.NAMESPACE} --live --config --key ovn "
            "--set '<instance>THE CORRECTED KEYS</instance>'"
        )
    return fault("domain", f"{domain.name} is refused: {refusal}", step)


def complete(query: Query, meant: list[_Domain], found: list[Explanation]) -> list[Explanation]:
    """Put libvirt's hops before those of the domains' ports, and add the NICs with none."""
    rest, completed = list(found), []
    for domain in meant:
        ports = [next((it for it in rest if it.port in nic.names), None) for nic in domain.nics]
        rest = [each for each in rest if each not in ports]
        # A request is proof that the image asks anyway, and has a route.
        has_asked = [bool(port and host_hops.has_asked(port.hops)) for port in ports]
        first = [domain.state, _smbios(domain, any(has_asked))]
        if not any(nic.interface.link for nic in domain.nics) and domain.state.state != "ok":
            completed.append(Explanation(domain.name, first, domain.instance))
            continue
        for (interface, _, route), port, asked in zip(domain.nics, ports, has_asked, strict=True):
            name = interface.link or interface.mac
            port = port or Explanation(name, _unserved(query, interface), domain.instance)
            is_ovn = any(hop.name == "route" for hop in port.hops)
            own = [route] if route and (route.state == "ok" or not asked) and not is_ovn else []
            completed.append(port._replace(hops=[*first, *own, *port.hops]))
    return [*completed, *rest]


def _smbios(domain: _Domain, has_asked: bool) -> Verdict:
    if domain.asks:
        return ok("SMBIOS", "its product name has cloud-init ask")
    detail = "its product name is not 'OpenStack Nova', so a stock cloud image does not ask"
    if has_asked:
        return remark("SMBIOS", f"{detail}; but this guest has")
    return fault(
        "SMBIOS",
        detail,
        # virt-xml refuses --sysinfo for a domain that has no <sysinfo> yet.
        f"run this, then shut the guest down and start it: virt-xml {shlex.quote(domain.name)} "
        "--edit --xml ./os/smbios/@mode=sysinfo --xml ./sysinfo/@type=smbios "
        "--xml \"./sysinfo/system/entry[@name='product']=OpenStack Nova\"",
    )


def _route(connection: Connection, network: str) -> Verdict:
    content = connection.network_xml(network) if network else None
    root = ElementTree.fromstring(content) if content else None
    if root is None or (served := root.find("ip/dhcp/..")) is None:
        return remark(
            "route",
            "the guest waits for DHCP, and libvirt has none there",
            "have another server lease it an address and a route; or, on a tap or a macvtap, "
            "put a static address with its prefix length under the NIC's 'addresses'",
        )
    if root.find("forward") is not None:
        return ok("route", f"DHCP on network {network} gives the guest a default route")
    if any(METADATA_IPV4 in each.get("value", "") for each in root.iterfind("{*}options/*")):
        return ok("route", f"DHCP on network {network} gives the guest one to {METADATA_IPV4}")
    return fault(
        "route",
        f"network {network} is isolated, so its DHCP gives the guest no route to {METADATA_IPV4}",
        f"with 'virsh net-edit {shlex.quote(network)}', add <options "
        "xmlns='http://libvirt.org/schemas/network/dnsmasq/1.0'><option value='dhcp-option=121,"
        f"{METADATA_IPV4}/32,{served.get('address')}'/></options>; then restart the network and "
        "its guests",
    )


def _unserved(query: Query, interface: live.Interface) -> list[Verdict]:
    what = f"its interface is of type {interface.type}"
    what += f", on {interface.source}" if interface.source else ""
    if not (datapath := _DATAPATHS.get(interface.type)):
        step = "put it on a network or a bridge, or give it a drive: 'ovn-metadata config-drive'"
        detail = f"{what}, whose frames never pass through this host's kernel"
        return [fault("binding", detail, step)]
    if datapath not in query.config.datapaths:
        step = f"add '{datapath}' to [metadata] datapaths, and restart the agent"
        return [fault("binding", f"{what}, and the {datapath} datapath is off", step)]
    return [ok("binding", what), *host_hops.of_unseen_port(query)]
