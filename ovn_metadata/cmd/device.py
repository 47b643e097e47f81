"""Attach and detach an instance's tagged devices.

This changes what the guest is told, from its next request on; plugging the device in is the
hypervisor's job. The instance file keeps its comments and layout.

  ovn-metadata device attach web1 disk --serial vol-1 --bus pci --address 0000:00:07.0 --tag db
  ovn-metadata device attach web1 nic --mac fa:16:3e:00:00:01 --tag frontend
  ovn-metadata device detach web1 disk --tag db
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

from ovn_metadata.cmd import instance, instance_editing, output
from ovn_metadata.cmd.instance_lookup import typed
from ovn_metadata.config import reading
from ovn_metadata.errors import InputError
from ovn_metadata.store.editing import attaching, edit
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
_ONLY_FOR = {
    **dict.fromkeys(["mac", "port", "devname", "vlan", "mtu", "vf_trusted"], "nic"),
    "serial": "disk",
    "path": "disk",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = instance.action_adder(parser, "instance", "an id or a name")
    summary = "add a device; if the instance has it already, add these tags and facts to it"
    attach = _with_fields(action("attach", _attach, summary, of_one=True), [*_HELP])
    attach.add_argument(
        "--vf-trusted",
        action="store_const",
        const=True,
        help="the NIC is a trusted SR-IOV function",
    )
    attach.add_argument(
        "--tag",
        dest="tags",
        action="append",
        metavar="TAG",
        type=typed,
        help="a role, unique among devices of this type; may be repeated",
    )
    summary = "remove the one device that matches all of the options given"
    keys = [key for key in _HELP if key not in ("vlan", "mtu")]
    detach = _with_fields(action("detach", _detach, summary, of_one=True), keys)
    detach.add_argument("--tag", type=typed, help="one of the device's tags")
    detach.add_argument(
        "--tag-only", action="store_true", help="remove just that tag, and keep the device"
    )


def _with_fields(parser: argparse.ArgumentParser, keys: Sequence[str]) -> argparse.ArgumentParser:
    parser.add_argument("type", choices=["nic", "disk"], help="the type of device")
    for key in keys:
        choices: dict[str, Any] = {"choices": devices.BUSES, "type": str.lower}
        parser.add_argument(
            f"--{key}", help=_HELP[key], **(choices if key == "bus" else {"type": typed})
        )
    return parser


def run(args: argparse.Namespace) -> int:
    fields = {
        key: value
        for key in [*_HELP, "vf_trusted", "tags", "tag"]
        if (value := getattr(args, key, None)) is not None
    }
    for key in fields:
        if _ONLY_FOR.get(key, args.type) != args.type:
            raise InputError(
                f"--{key.replace('_', '-')} is for a {_ONLY_FOR[key]}, not a {args.type}"
            )
    config = reading.load(args.config_flags)
    with edit.locked(config):
        change = instance_editing.open_file(config, args.instance)
        verb, found = args.action(args, change, fields)
        served = instance_editing.served(config, change.save(config))
    lines = [
        f"{served.name}: {verb} {devices.label(device)}"
        + (
            f", tags {', '.join(map(repr, device.tags))}"
            if device.tags and verb != "untagged"
            else ""
        )
        for device in found
    ]
    output.report(
        args,
        {
            "id": served.id,
            "file": change.path,
            "changed": change.is_changed,
            "devices": [devices.entry(device) for device in found],
        },
        lines,
    )
    return 0


def _attach(
    args: argparse.Namespace, change: edit.Edit, fields: dict[str, Any]
) -> tuple[str, list[Nic | Disk]]:
    if args.type == "nic" and "mac" not in fields:
        raise InputError("a NIC needs --mac")
    index = attaching.attach(change, args.type, fields)
    after = change.result()
    is_added = len(after.devices) > len(change.before.devices)
    verb = "attached" if is_added else "updated" if change.is_changed else "already has"
    return verb, [after.nics[index] if args.type == "nic" else after.disks[index]]


def _detach(
    args: argparse.Namespace, change: edit.Edit, fields: dict[str, Any]
) -> tuple[str, list[Nic | Disk]]:
    if not fields or (args.tag_only and "tag" not in fields):
        raise InputError(
            "--tag-only needs --tag"
            if args.tag_only
            else f"say which {args.type}, with an option such as --tag or --address"
        )
    found = attaching.detach(change, args.type, fields, tag_only=args.tag_only)
    return "untagged" if args.tag_only else "detached", found
