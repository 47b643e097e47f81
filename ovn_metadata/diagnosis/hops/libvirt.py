"""The hops that libvirt decides: whether the domain runs, will ask, and has a way to us."""

from __future__ import annotations

import contextlib
import shlex
from collections.abc import Iterable
from typing import NamedTuple

from defusedxml import ElementTree

from ovn_metadata.diagnosis.datapath import Diagnosis, Explanation, Search
from ovn_metadata.diagnosis.hops import host_hops
from ovn_metadata.diagnosis.verdicts import Verdict, fault, ok, remark
from ovn_metadata.errors import InputError
from ovn_metadata.libvirt import domain as domain_xml
from ovn_metadata.libvirt import following, live
from ovn_metadata.libvirt.connection import Connection
from ovn_metadata.model import METADATA_IPV4
from ovn_metadata.store.directory.instances import InstanceDirectory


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


class Domains:
    """The domains that a query means. Tells `files` and the query of them, or raises Error."""

    def __init__(self, search: Search, files: InstanceDirectory) -> None:
        uri, query = search.config.libvirt_uri, search.query
        following.read_once(uri, files)
        self._files, self._query, self._answers_dhcp = files, query, search.config.answer_dhcp
        with contextlib.closing(Connection(uri, lambda _: None)) as connection:
            found = [self._if_meant(connection, uuid) for uuid in connection.uuids()]
        self._meant = list(filter(None, found))
        query.ports.update(*(nic.names for domain in self._meant for nic in domain.nics))

    def _if_meant(self, connection: Connection, uuid: str) -> _Domain | None:
        query, instance = self._query, self._files.by_domain(uuid)
        if not (content := connection.xml(uuid)):
            return None
        domain, interfaces = live.read(uuid, content)
        ids = {uuid, instance.id} if instance else {uuid}
        is_meant = query.text in (domain.name, instance and instance.name) or ids & query.instances
        if is_meant:
            query.instances |= ids
        own_nics = {nic.mac: nic for nic in (instance.nics if instance else domain.nics)}
        nics = []
        for each in interfaces:
            nic = own_nics.get(each.mac)
            names = frozenset(filter(None, [each.link, each.mac, nic.port if nic else ""]))
            if (
                is_meant
                or names & query.ports
                or query.is_among([each.mac, *(nic.addresses if nic else ())])
            ):
                is_static = nic and any("." in ip and "/" in ip for ip in nic.addresses)
                is_leased = self._answers_dhcp and is_static and each.type != "openvswitch"
                route = None if is_leased else _route(connection, each.network)
                nics.append(_Nic(each, names, route))
        if not (is_meant or nics):
            return None
        asks = True  # XML that cannot be parsed is the domain's problem already
        with contextlib.suppress(InputError):
            asks = domain_xml.parse(content, uuid).asks_for_metadata
        name = shlex.quote(domain.name)
        if not domain.is_running:
            state = fault("domain", f"{domain.name} is shut off", f"run 'virsh start {name}'")
        elif not interfaces:
            step = f"add one with 'virsh attach-interface {name} network default --persistent'"
            state = fault("domain", f"{domain.name} has no network interface", step)
        elif not instance:
            problem = domain.problem or self._files.why_pending(("id", uuid))
            step = "fix that file; 'ovn-metadata instance validate' lists every fault"
            if "<metadata>" in problem:  # 'virsh edit' would not change the running domain
                step = (
                    f"run: virsh metadata {name} {live.NAMESPACE} --live --config --key ovn "
                    "--set '<instance>THE CORRECTED KEYS</instance>'"
                )
            state = fault("domain", f"{domain.name} is refused: {problem}", step)
        else:
            state = ok("domain", f"libvirt runs {domain.name}")
        return _Domain(domain.name, instance.id if instance else uuid, state, asks, nics)

    def complete(self, found: list[Explanation], owners: Iterable[Diagnosis]) -> list[Explanation]:
        """Put libvirt's hops before those of the domains' ports, and add the NICs with none."""
        by_port, completed = {each.port: each for each in found}, []
        for domain in self._meant:
            ports = [
                next((by_port.pop(name) for name in nic.names if name in by_port), None)
                for nic in domain.nics
            ]
            # A request is proof that the image asks anyway, and has a route.
            has_asked = [bool(port and host_hops.has_asked(port.hops)) for port in ports]
            first = [domain.state, _smbios(domain, any(has_asked))]
            bare = Explanation(domain.name, domain.instance, "", "", first)
            if not any(nic.interface.link for nic in domain.nics) and domain.state.state != "ok":
                completed.append(bare)
                continue
            for nic, port, asked in zip(domain.nics, ports, has_asked, strict=True):
                port = port or bare._replace(
                    port=nic.interface.link or nic.interface.mac,
                    hops=_unserved(nic.interface, owners),
                )
                route = [nic.route] if nic.route and (nic.route.state == "ok" or not asked) else []
                route = [] if any(hop.name == "route" for hop in port.hops) else route
                completed.append(port._replace(hops=[*first, *route, *port.hops]))
        return [*completed, *by_port.values()]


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


def _unserved(interface: live.Interface, owners: Iterable[Diagnosis]) -> list[Verdict]:
    what = f"its interface is of type {interface.type}"
    what += f", on {interface.source}" if interface.source else ""
    owner = next((each for each in owners if interface.type in each.libvirt_types), None)
    if not owner:
        step = "put it on a network or a bridge, or give it a drive: 'ovn-metadata config-drive'"
        return [
            fault("binding", f"{what}, whose frames never pass through this host's kernel", step)
        ]
    if not owner.is_on:
        step = f"add '{owner.name}' to [metadata] datapaths, and restart the agent"
        return [fault("binding", f"{what}, and the {owner.name} datapath is off", step)]
    return [ok("binding", what), *host_hops.of_unseen_port(owner.search)]
