"""List, show, validate and import the instance files in [metadata] instance_dir.

ovn-metadata instance validate
ovn-metadata instance show web1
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
from pathlib import Path
from typing import Any

from ovn_metadata.cmd import instance_lookup, output
from ovn_metadata.config import Config, reading
from ovn_metadata.errors import InputError
from ovn_metadata.host import accounts
from ovn_metadata.libvirt import domain, importing
from ovn_metadata.store.directory import search, validation
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.editing import edit
from ovn_metadata.store.format import encoding, instance_file, merging
from ovn_metadata.store.instance import Disk, Instance, Nic


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(
        title="actions", metavar="ACTION", required=True, parser_class=argparse.ArgumentParser
    )

    def action(
        name: str, function: Callable[[argparse.Namespace, Config], int], summary: str
    ) -> argparse.ArgumentParser:
        added = actions.add_parser(name, help=summary, description=summary)
        added.set_defaults(action=function)
        output.add_format(added)
        return added

    action("list", _list, "list the instances; files that are refused go to standard error")
    show = action("show", _show, "show an instance as it is understood, but not its user data")
    show.add_argument("instance", metavar="INSTANCE", help="an id or a name")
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


def _plain(value: object) -> str:
    """Return text from a file so that it cannot act on a terminal."""
    return str(value) if str(value).isprintable() else repr(value)


def _list(args: argparse.Namespace, config: Config) -> int:
    directory = InstanceDirectory(config.instance_dir).load()
    rows: list[dict[str, Any]] = [
        {
            "id": each.id,
            "name": each.name,
            "project": each.project,
            "ports": [nic.port for nic in each.nics if nic.port],
            "nics": len(each.nics),
            "disks": len(each.disks),
            "file": each.file,
        }
        for each in directory.instances()
    ]
    output.report(
        args,
        rows,
        output.table(
            ["name", "id", "ports", "nics", "disks", "file"],
            (
                [
                    row["name"],
                    row["id"],
                    ",".join(row["ports"]) or "-",
                    row["nics"],
                    row["disks"],
                    _plain(os.path.basename(row["file"])),
                ]
                for row in rows
            ),
        )
        if rows
        else f"no instances in {config.instance_dir}",
    )
    for problem in directory.problems():
        output.warn(problem)
    return 0


def _show(args: argparse.Namespace, config: Config) -> int:
    instance = search.find_served(config.instance_dir, args.instance)
    data = dataclasses.asdict(dataclasses.replace(instance, layers=()))
    del data["layers"], data["refusal"]
    data.update(guard=instance.guard._asdict(), origins=merging.origins(instance))
    if instance.user_data is not None:
        data["user_data"] = {
            "bytes": len(instance.user_data),
            "sha256": hashlib.sha256(instance.user_data).hexdigest(),
        }
    output.report(args, data, _describe(instance))
    return 0


def _describe(instance: Instance) -> str:
    facts = {
        **{
            key: getattr(instance, key)
            for key in ["id", "name", "project", "hostname", "availability_zone", "file"]
        },
        "public_keys": ", ".join(instance.public_keys),
        "meta": ", ".join(f"{key}={value}" for key, value in instance.meta.items()),
        "user_data": f"{len(instance.user_data)} bytes" if instance.user_data else "",
        "vendor_data": "set" if instance.vendor_data else "",
    }
    text = "\n".join(f"{key:<19}{_plain(value or '-')}" for key, value in facts.items())
    if not instance.devices:
        return text
    return (
        text
        + "\n\n"
        + output.table(
            ["type", "mac or serial", "bus", "address", "tags", "more"],
            map(_device_row, instance.devices),
        )
    )


def _device_row(device: Nic | Disk) -> list[str]:
    if isinstance(device, Nic):
        tap = device.macvtap
        name, more = (
            device.mac,
            [
                device.port and f"port {device.port}",
                tap and f"macvtap on {tap.link or 'the default link'}",
                *device.addresses,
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
    return [_plain(cell or "-") for cell in cells]


def _validate(args: argparse.Namespace, config: Config) -> int:
    has_other_reader = not config.has_remote_backend and os.geteuid() == 0
    reader = accounts.guest_facing(config, 0) if has_other_reader else None
    fresh = functools.partial(instance_lookup.fresh, config)
    found = validation.check(args.paths, config.instance_dir, fresh, reader)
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
        "\n".join(
            [
                *found.problems,
                *(f"warning: {each}" for each in found.warnings),
                output.paint(summary, "green" if is_valid else "red"),
            ]
        ),
    )
    return 0 if is_valid else 1


def _read_xml(name: str) -> domain.Domain:
    if name == "-":
        if sys.stdin.isatty():
            raise InputError("name a file of domain XML, or pipe 'virsh dumpxml' into this")
        return domain.parse(sys.stdin.buffer.read(domain.MAX_XML_BYTES + 1), "standard input")
    try:
        with open(name, "rb") as file:  # may be a pipe, as in <(virsh dumpxml web1)
            return domain.parse(file.read(domain.MAX_XML_BYTES + 1), name)
    except OSError as error:
        raise InputError(encoding.unreadable(name, error)) from None


def _import(args: argparse.Namespace, config: Config) -> int:
    found, directory = _read_xml(args.xml), config.instance_dir
    if not args.dry_run:
        _create_directory(directory)
    with contextlib.nullcontext() if args.dry_run else edit.locked(directory):
        change, dropped = importing.plan(directory, found)
        instance = change.result() if args.dry_run else change.save()
    warnings = [*found.warnings, *dropped]
    if not any(instance_file.claims(nic) for nic in instance.nics):
        warnings.append(
            "no NIC has an Open vSwitch interfaceid or is a macvtap, so the guest "
            "cannot be recognised by this file; give one a 'port'"
        )
    if not found.asks_for_metadata:
        warnings.append(domain.SMBIOS_ADVICE)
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
        else f"{instance.name}: {result} {change.path}",
    )
    for warning in warnings if args.format == "text" else []:
        output.warn(f"{instance.name}: {warning}")
    return 0


def _create_directory(path: Path) -> None:
    """Make it readable by the proxy's user, whatever the caller's umask is."""
    if not path.exists():
        _create_directory(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)


def _schema(args: argparse.Namespace, config: Config) -> int:
    print(json.dumps(instance_file.schema(), indent=2))
    return 0
