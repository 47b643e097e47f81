"""Attach and detach an instance's tagged devices.

This changes what the guest is told, from its next request on; plugging the device in is the
hypervisor's job. The instance file keeps its comments and layout.

  ovn-metadata device attach web1 disk --serial vol-1 --bus pci --address 0000:00:07.0 --tag db
  ovn-metadata device attach web1 nic --mac fa:16:3e:00:00:01 --tag frontend
  ovn-metadata device detach web1 disk --tag db
"""

from __future__ import annotations

import argparse

from ovn_metadata.cmd import arguments, instance_editing, output
from ovn_metadata.config import reading
from ovn_metadata.errors import InputError
from ovn_metadata.store.editing import access, edit
from ovn_metadata.store.format import devices
from ovn_metadata.store.instance import Disk, Nic

_HELP = {
    "mac": "a NIC's MAC address; needed to attach one",
    "port": "a NIC's OVN logical port, or Open vSwitch iface-id",
    "devname": "a NIC's name in the guest, where the hypervisor sets it",
    "vlan": "a NIC's VLAN",
    "mtu": "a NIC's MTU",
    "serial": "a disk's serial number",
    "path": "a disk's path in the guest, where the hypervisor sets it",
    "bus": "the bus on which the guest sees the device",
    "address": "where on the bus: pci 0000:00:05.0, scsi 1:0:2:0, usb and ide 0:1, xen 0",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = arguments.actions(parser, "instance INSTANCE", "an id or a name")
    summary = "add a device; if the instance has it already, add these tags and facts to it"
    attach = action("attach", edit.Edit.attach, summary, of_one=True)
    summary = "remove the one device that matches all of the options given"
    detach = action("detach", edit.Edit.detach, summary, of_one=True)
    for add, skipped in [(attach, ()), (detach, ("vlan", "mtu"))]:
        add("type", "the type of device", choices=["nic", "disk"])
        for key in (key for key in _HELP if key not in skipped):
            if key == "bus":
                add("--bus", _HELP[key], choices=devices.BUSES, type=str.lower)
            else:
                add(f"--{key} {key.upper()}", _HELP[key], type=arguments.utf8)
    attach("--vf-trusted", "the NIC is a trusted SR-IOV function")
    attach(
        "--tag TAG...", "a role, unique among devices of this type; may be repeated", dest="tags"
    )
    detach("--tag TAG", "one of the device's tags")
    detach("--tag-only", "remove just that tag, and keep the device")


def run(args: argparse.Namespace) -> int:
    given = {key: vars(args).get(key) for key in [*_HELP, "vf_trusted", "tags", "tag", "tag_only"]}
    fields = {key: value for key, value in given.items() if value or value == ""}
    kind, other = (Nic, Disk) if args.type == "nic" else (Disk, Nic)
    for key in (key for key in fields if hasattr(other, key) and not hasattr(kind, key)):
        raise InputError(f"--{key.replace('_', '-')} is for a {other.type}, not a {kind.type}")
    config = reading.load(args.config_flags)
    with access.locked(config):
        change = instance_editing.open_file(config, args.instance)
        verb, found = args.action(change, args.type, fields)
        served = instance_editing.served(config, change.save(config.state))
    lines = []
    for device in found:
        tags = ", ".join(map(repr, device.tags)) if verb != "untagged" else ""
        lines.append(f"{served.name}: {verb} {devices.label(device)}{tags and ', tags '}{tags}")
    data = {"id": served.id, "file": change.path, "changed": change.outcome != "unchanged"}
    output.report(args, {**data, "devices": list(map(devices.entry, found))}, lines)
    return 0
