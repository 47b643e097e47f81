"""Finds the ports that an operator means, and follows each one's request hop by hop."""

from __future__ import annotations

from collections.abc import Iterator

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.hops import host_hops, libvirt, ovn
from ovn_metadata.diagnosis.query import MOST_PORTS, Query
from ovn_metadata.diagnosis.southbound import CONNECT_TIMEOUT_S
from ovn_metadata.diagnosis.verdicts import Explanation, Verdict, fault, ok
from ovn_metadata.errors import DatabaseError, Error
from ovn_metadata.host.kernel import netlink
from ovn_metadata.libvirt import following
from ovn_metadata.ovs.vswitch import Interface, Vswitch
from ovn_metadata.source.links.plan import tap_mac
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance, Nic


def explain(query: Query) -> list[Explanation]:
    config, files = query.config, InstanceDirectory(query.config.instance_dir).load()
    try:
        if config.libvirt_uri:
            following.read_once(config.libvirt_uri, files)
    except Error as error:
        step = "check that libvirtd runs, and [libvirt] uri; no new guest is served until then"
        query.obstacles.append(fault("libvirt", str(error), step))
    query.learn_from_files(files)
    domains = libvirt.domains(query, files) if config.libvirt_uri and not query.obstacles else []
    vswitch = _read_vswitch(query) if config.uses("vswitch") else None
    query.learn_from_agent()

    found = list(ovn.explanations(query, vswitch)) if vswitch and config.uses("southbound") else []
    explained = {each.port for each in found}
    # The agent goes on serving the guests that it knows, whatever we could not look at.
    first = [each._replace(state="remark") for each in query.obstacles]
    first.append(ok("binding", "it is plugged in here"))
    for where, port in query.known:
        if port.name not in explained:
            hops = [*first, *host_hops.of_port(query, where, port)]
            found.append(Explanation(port.name, hops, port.instance, where.id, where.datapath))
    for port_name, instance, cause in _not_served(query, vswitch, {each.port for each in found}):
        hops = [*query.obstacles, cause]
        if isinstance(query.agent, Verdict):  # which alone knows what is plugged in
            hops = list(host_hops.of_unseen_port(query))
        found.append(Explanation(port_name, hops, instance))
    found = libvirt.complete(query, domains, found)
    return found[:MOST_PORTS] or [_not_found(query, files.problems())]


def _read_vswitch(query: Query) -> Vswitch | None:
    vswitch = Vswitch(query.config.vswitch)
    vswitch.database.start()
    try:
        vswitch.database.wait_until_settled(CONNECT_TIMEOUT_S)
    except DatabaseError as error:
        step = "check that it runs, and [ovs] ovsdb_connection"
        query.obstacles.append(fault("Open vSwitch", str(error), step))
        return None
    query.learn_from_vswitch(vswitch.interfaces())
    return vswitch


def _not_served(
    query: Query, vswitch: Vswitch | None, explained: set[str]
) -> Iterator[tuple[str, str, Verdict]]:
    """Yield the port, instance and fault of each OVS port or NIC that has no explanation yet."""
    macs = {mac for _, port in query.known for mac in port.macs}
    for each in query.interfaces:
        macs.add(each.external_ids.get("attached-mac", "").lower())
        if vswitch and not {each.name, each.iface_id} & explained:
            cause = _stray(query.config, each, vswitch.integration_bridge)
            yield each.iface_id or each.name, "", cause
    names = explained | {each.iface_id for each in query.interfaces if each.iface_id}
    for instance, nic in query.nics:
        if nic.port not in names and nic.mac not in macs and not instance.domain_id:
            yield nic.port or nic.mac, instance.id, _unplugged(query.config, instance, nic)


def _stray(config: Config, port: Interface, integration_bridge: str) -> Verdict:
    """Say why an Open vSwitch port leads to no guest of the agent's."""
    if config.uses("southbound") and port.bridge == integration_bridge:
        cause = f"but no port in the southbound has its iface-id, {port.iface_id!r}"
        step = "compare that with 'ovn-nbctl show', and check that ovn-northd runs"
    elif "bridge" in config.datapaths and port.bridge in config.flow.bridges:
        cause = "but is not taken for a guest's port"
        step = "check that its device exists, and its external_ids iface-id, attached-mac and vm-id"
    else:
        cause = "which the agent does not serve"
        step = "add the bridge to [flow] bridges, and 'bridge' to [metadata] datapaths"
    return fault("binding", f"{port.name} is on bridge {port.bridge}, {cause}", step)


def _unplugged(config: Config, instance: Instance, nic: Nic) -> Verdict:
    """Say why a NIC of an instance file is not plugged in."""
    if nic.macvtap and "macvtap" not in config.datapaths:
        detail = "it is a macvtap NIC, and the agent does not serve those"
        return fault("binding", detail, "add 'macvtap' to [metadata] datapaths")
    if not (nic.port or nic.macvtap or "tap" in config.datapaths) and (tap := _tap_of(nic)):
        detail = f"it is on the tap {tap}, and the agent does not serve taps"
        return fault("binding", detail, "add 'tap' to [metadata] datapaths")
    if nic.macvtap:
        step = f"run 'ovn-metadata macvtap up {instance.id}'"
    elif nic.port or "tap" not in config.datapaths:
        step = "start the instance, and check the NIC's port name"
    elif nic.tap:
        step = f"start the guest, on a tap named {nic.tap}"
    elif config.libvirt_uri:
        step = "give the file a 'domain', or the NIC a 'tap' if libvirt does not run the guest"
    else:
        step = f"start the guest; its tap needs the MAC {tap_mac(nic.mac)}, or the NIC a 'tap'"
    detail = f"{instance.file} has a NIC with MAC {nic.mac}, but it is not plugged in here"
    return fault("binding", detail, step)


def _tap_of(nic: Nic) -> str:
    with netlink.Socket() as route:
        taps = {link.mac: link.name for link in route.links() if link.kind == "tun"}
    return nic.tap or taps.get(tap_mac(nic.mac), "")


def _not_found(query: Query, file_problems: list[str]) -> Explanation:
    detail = f"found no port, instance, IP or MAC {query.text!r}"
    step = "check the spelling; 'ovn-metadata status' lists the guests here"
    if file_problems:
        likeliest = min(file_problems, key=lambda problem: query.text not in problem)
        detail += f"; it may be in a file that is refused: {likeliest}"
        step = "fix that file; 'ovn-metadata instance validate' lists every fault"
    absent = [query.agent] if isinstance(query.agent, Verdict) else []
    return Explanation(query.text, [*query.obstacles, *absent, fault("binding", detail, step)])
