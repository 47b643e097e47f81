"""Work with the instances: the files in [metadata] instance_dir, and libvirt's domains.

ovn-metadata instance create web1 --key ~/.ssh/id_ed25519.pub
ovn-metadata instance set web1 meta.role=db report_boot=true
ovn-metadata instance validate
ovn-metadata instance wait web1
virsh dumpxml web1 | ovn-metadata instance import-libvirt -
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from ovn_metadata.cmd import instance_boot, instance_editing, instance_lookup, output
from ovn_metadata.config import Config, reading
from ovn_metadata.diagnosis import access
from ovn_metadata.errors import InputError
from ovn_metadata.host import accounts
from ovn_metadata.libvirt import domain, importing
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory import search, validation
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.editing import edit
from ovn_metadata.store.format import instance_file, merging, ssh_keys
from ovn_metadata.store.instance import Disk, Instance, Nic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(
        title="actions", metavar="ACTION", required=True, parser_class=argparse.ArgumentParser
    )

    def action(
        name: str,
        function: Callable[[argparse.Namespace, Config], int],
        summary: str,
        of_one: bool = False,
    ) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=function)
        if of_one:
            added.add_argument(
                "instance", metavar="INSTANCE", type=instance_lookup.typed, help="an id or a name"
            )
        output.add_format(added)
        return added

    action("list", _list, "list the instances; files that are refused go to standard error")
    summary = "show an instance and where each value came from, but not its user data"
    action("show", _show, summary, of_one=True)
    instance_editing.add_actions(action)
    instance_boot.add_actions(action)
    validate = action("validate", _validate, "check instance files; exit 1 if any is refused")
    validate.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="files or directories, or an instance's id or name (default: instance_dir)",
    )
    validate.add_argument("--strict", action="store_true", help="exit 1 on a warning too")
    imports = action(
        "import-libvirt",
        _import,
        "create an instance file from domain XML, or "
        "update the hardware in the one that has its id",
    )
    imports.add_argument(
        "xml",
        nargs="?",
        default="-",
        metavar="XML",
        help="a file with what 'virsh dumpxml' prints (default: standard input)",
    )
    imports.add_argument(
        "--dry-run", action="store_true", help="print the instance file instead of writing it"
    )
    action("schema", _schema, "print the JSON Schema of an instance file, for editors")


def run(args: argparse.Namespace) -> int:
    status: int = args.action(args, reading.load(args.config_flags))
    return status


def _state(config: Config, instance: Instance) -> str:
    """Return what libvirt says of it, or "" if it cannot be libvirt's."""
    if instance.domain_id:
        return "running" if instance.is_running else "stopped"
    return "missing" if config.libvirt_uri and (instance.domain or is_uuid(instance.id)) else ""


def _list(args: argparse.Namespace, config: Config) -> int:
    directory = instance_lookup.load(config)
    instances = directory.instances(even_refused=True)
    ids = {each.id for each in instances}
    if config.libvirt_uri:  # what is left of deleted domains that had no file of their own
        left = sorted(instance_editing.posted(config).items())
        instances += [
            Instance(id, name, domain=name) for id, name in left if name and id not in ids
        ]
    rows: list[dict[str, Any]] = [
        {
            "id": each.id,
            "name": each.name,
            "project": each.project,
            "ports": [nic.port for nic in each.nics if nic.port],
            "nics": len(each.nics),
            "disks": len(each.disks),
            "file": each.file,
            "domain": each.domain,
            "libvirt": _state(config, each),
        }
        for each in instances
        if not each.refusal or (each.domain and _state(config, each) == "missing")
    ]
    columns = [
        "name",
        "id",
        "ports",
        "nics",
        "disks",
        "file",
        *["libvirt"] * bool(config.libvirt_uri),
    ]
    shown = (
        {**row, "ports": ",".join(row["ports"]), "file": os.path.basename(row["file"])}
        for row in rows
    )
    table = output.table(columns, ([str(row[key]) or "-" for key in columns] for row in shown))
    output.report(args, rows, table if rows else f"no instances in {config.instance_dir}")
    for problem in directory.problems():
        output.warn(problem)
    return 0


def _show(args: argparse.Namespace, config: Config) -> int:
    instance = instance_lookup.find(config, args.instance)
    origins = merging.origins(instance)
    data = dataclasses.asdict(dataclasses.replace(instance, layers=()))
    del data["layers"], data["refusal"]
    data.update(guard=instance.guard._asdict(), origins=origins)
    if instance.user_data is not None:
        data["user_data"] = {
            "bytes": len(instance.user_data),
            "sha256": hashlib.sha256(instance.user_data).hexdigest(),
        }
    facts = {
        **{key: data[key] for key in ["id", "name", "project", "hostname", "availability_zone"]},
        **{key: data[key] for key in ["file", "domain", "report_boot"]},
        **{key: ", ".join(data[key]) for key in ["profiles", "hosts"]},
        "guard": ", ".join(f"{key}={value}" for key, value in data["guard"].items() if value),
        **{f"public_keys.{name}": _brief(key) for name, key in instance.public_keys.items()},
        **{f"meta.{name}": value for name, value in instance.meta.items()},
        "user_data": f"{len(instance.user_data)} bytes" if instance.user_data else "",
        "vendor_data": "set" if instance.vendor_data else "",
        **{key: len(data[key]) for key in ["nics", "disks"]},
    }
    prefix = os.path.join(config.instance_dir, "")
    rows = (
        [
            key,
            str(value).lower() if isinstance(value, bool) else value,
            origins.get(key, "-").replace(prefix, ""),
        ]
        for key, value in facts.items()
        if value or key in origins
    )
    text = output.table(["key", "value", "from"], rows)
    if instance.devices:
        columns = ["type", "mac or serial", "bus", "address", "tags", "more"]
        text += "\n\n" + output.table(columns, map(_device_row, instance.devices))
    output.report(args, data, text)
    return 0


def _brief(key: str) -> str:
    """What is no public key may be a private one, and is not printed."""
    found = ssh_keys.KEY.search(key)
    return f"{found[1]} ...{key[found.end() - 8 :][:40]}" if found else f"{len(key)} characters"


def _device_row(device: Nic | Disk) -> list[str]:
    if isinstance(device, Nic):
        tap = device.macvtap
        name, more = (
            device.mac,
            [
                device.port and f"port {device.port}",
                tap and f"macvtap on {tap.link or 'the default link'}",
                device.tap and f"tap {device.tap}",
                *device.addresses,
                *(f"VLAN {vlan.id}" for vlan in device.vlans),
                device.devname,
            ],
        )
    else:
        name, more = device.serial, [device.path]
    cells = [
        device.type,
        name,
        device.bus,
        device.address,
        ",".join(device.tags),
        ", ".join(str(each) for each in more if each),
    ]
    return [cell or "-" for cell in cells]


def _validate(args: argparse.Namespace, config: Config) -> int:
    directory, closed = config.instance_dir, []
    is_checked = not args.paths or str(directory) in map(os.path.abspath, args.paths)
    if is_checked and not config.has_remote_backend and os.geteuid() == 0:
        closed = access.problems_as(
            accounts.guest_facing(config, 0),
            lambda: InstanceDirectory(directory).load().problems(),
            groups=False,
        )
    fresh = functools.partial(instance_lookup.fresh, config)
    found = validation.check(args.paths, directory, fresh)
    found.warnings.extend(each for each in closed if "permission denied" in each)
    is_valid = not (found.problems or (args.strict and found.warnings))
    count = len(found.instances)
    summary = (
        f"{count} valid instance{'s' * (count != 1)}, "
        f"{len(found.problems)} problem{'s' * (len(found.problems) != 1)}"
    )
    output.report(
        args,
        {
            "valid": is_valid,
            "instances": count,
            "problems": found.problems,
            "warnings": found.warnings,
        },
        [
            *found.problems,
            *(f"warning: {each}" for each in found.warnings),
            output.paint(summary, "green" if is_valid else "red"),
        ],
    )
    return 0 if is_valid else 1


def _read_xml(name: str) -> domain.Domain:
    if name == "-":
        if sys.stdin.isatty():
            raise InputError("name a file of domain XML, or pipe 'virsh dumpxml' into this")
        return domain.parse(sys.stdin.buffer.read(domain.MAX_XML_BYTES + 1), "standard input")
    return domain.parse(instance_editing.read_start(name, domain.MAX_XML_BYTES + 1), name)


def _import(args: argparse.Namespace, config: Config) -> int:
    found, directory = _read_xml(args.xml), config.instance_dir
    for file in search.mentioning(directory, found.name).claimants(("domain", found.name)):
        # It follows the domain by itself, and a second file would get both refused.
        data: dict[str, Any] = {"id": found.id, "name": found.name, "file": file}
        text = f"{found.name}: unchanged {file}, which names the domain"
        output.report(args, {**data, "result": "unchanged", "warnings": []}, [text])
        return 0
    if not args.dry_run:
        edit.create_directory(directory)
    with contextlib.nullcontext() if args.dry_run else edit.locked(directory):
        change, dropped = importing.plan(directory, found)
        instance = change.result() if args.dry_run else change.save()
    warnings = [*found.warnings, *dropped]
    if "tap" not in config.datapaths and not any(map(instance_file.claims, instance.nics)):
        warnings.append(
            "no NIC has an Open vSwitch interfaceid or is a macvtap, so the guest "
            "cannot be recognised by this file; give one a 'port', or use the tap datapath"
        )
    if not found.asks_for_metadata:
        warnings.append(found.advice)
    result = "created" if change.is_new else "updated" if change.is_changed else "unchanged"
    data = {
        "id": instance.id,
        "name": instance.name,
        "file": change.path,
        "result": result,
        "warnings": warnings,
        **({"content": change.draft.text} if args.dry_run else {}),
    }
    output.report(
        args,
        data,
        change.draft.text.removesuffix("\n")
        if args.dry_run
        else [f"{instance.name}: {result} {change.path}"],
    )
    for warning in warnings if args.format == "text" else []:
        output.warn(f"{instance.name}: {warning}")
    return 0


def _schema(args: argparse.Namespace, config: Config) -> int:
    print(json.dumps(instance_file.schema(), indent=2))
    return 0
