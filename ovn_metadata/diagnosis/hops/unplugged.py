"""Says why an Open vSwitch port, or a NIC of an instance file, leads to no guest of the agent's."""

from __future__ import annotations

from ovn_metadata.config import Config
from ovn_metadata.diagnosis.verdicts import Verdict, fault
from ovn_metadata.host.kernel import netlink
from ovn_metadata.ovs.vswitch import Interface
from ovn_metadata.source.links.plan import tap_mac
from ovn_metadata.store.instance import Instance, Nic


def interface(config: Config, port: Interface, integration_bridge: str) -> Verdict:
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


def nic(config: Config, instance: Instance, nic: Nic) -> Verdict:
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
