"""Work with the instances: the files in [metadata] instance_dir, and libvirt's domains.

ovn-metadata instance create web1 --key ~/.ssh/id_ed25519.pub
ovn-metadata instance set web1 meta.role=db report_boot=true
ovn-metadata instance wait web1
ovn-metadata instance import-nocloud db1 db1-seed.iso
"""

from __future__ import annotations

import argparse
import dataclasses
import hashlib
import json
from os.path import abspath, basename
from typing import Any

from ovn_metadata.cmd import arguments, instance_boot, instance_editing, instance_lookup, output
from ovn_metadata.config import Config, reading
from ovn_metadata.model import is_uuid
from ovn_metadata.store.addresses import Addresses
from ovn_metadata.store.editing import access
from ovn_metadata.store.format import instance_file, merging, ssh_keys
from ovn_metadata.store.instance import Disk, Instance, Nic
from ovn_metadata.store.records import Records

_LISTED = ["id", "name", "hostname", "project", "file", "domain", "profiles", "report_boot"]
_IF_GIVEN = ["domain_uuid", "guest_instance_id", "default_profile"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = arguments.actions(parser, "instance INSTANCE", "an id or a name")
    action("list", _list, "list the instances, their addresses and whether they have booted")
    summary = "show an instance and where each value came from, but not its user data"
    action("show", _show, summary, of_one=True)
    instance_editing.add_actions(action)
    instance_boot.add_actions(action)
    add = action("validate", _validate, "check instance files; exit 1 if any is refused")
    what = "files or directories, or an instance's id or name (default: instance_dir)"
    add("paths PATH", what, nargs="*")
    add("--strict", "exit 1 on a warning too")
    action("schema", _schema, "print the JSON Schema of an instance file, for editors")


def run(args: argparse.Namespace) -> int:
    """Run an action, which returns nothing, or whether it found a fault."""
    return int(bool(args.action(args, reading.load(args.config_flags))))


def _state(config: Config, instance: Instance) -> str:
    """Return what libvirt says of it, or "" if it cannot be libvirt's."""
    if instance.domain_id:
        return "running" if instance.is_running else "stopped"
    is_for_one = instance.domain or instance.domain_uuid or is_uuid(instance.id)
    return "missing" if config.libvirt_uri and is_for_one else ""


def _list(args: argparse.Namespace, config: Config) -> None:
    directory = instance_lookup.load(config)
    instances = directory.instances(even_refused=True)
    records = Records(config.state.shared)
    addresses, ids = Addresses(records, instances), {each.id for each in instances}
    # What is left of deleted domains that had no file of their own.
    left = sorted(records.domains().items()) if config.libvirt_uri else []
    instances += [Instance(id, name, domain=name) for id, name in left if name and id not in ids]
    rows: list[dict[str, Any]] = [
        {
            **{key: getattr(each, key) for key in _LISTED},
            "meta": dict(each.meta),
            "ports": [nic.port for nic in each.nics if nic.port],
            "nics": len(each.nics),
            "disks": len(each.disks),
            "libvirt": _state(config, each),
            "address": "".join(addresses.of(each)[:1]),
            "addresses": addresses.of(each),
            "booted": None if each.id in addresses.problems else each.id in addresses.boots,
        }
        for each in instances
        if not each.refusal
        or ((each.domain or each.domain_uuid) and _state(config, each) == "missing")
    ]
    columns = ["name", "id", "ports", "nics", "disks", "file"]
    columns += ["libvirt"] * bool(config.libvirt_uri) + ["address", "booted"]
    table = output.table(columns, (_cells(row, columns) for row in rows))
    output.report(args, rows, table if rows else f"no instances in {config.instance_dir}")
    for problem in directory.problems():
        output.warn(problem)


def _cells(row: dict[str, Any], columns: list[str]) -> list[str]:
    booted = {True: "yes", False: "no" * row["report_boot"], None: "?"}[row["booted"]]
    brief = dict(row, ports=",".join(row["ports"]), file=basename(row["file"]), booted=booted)
    return [str(brief[key]) or "-" for key in columns]


def _show(args: argparse.Namespace, config: Config) -> None:
    instance = instance_lookup.find(config, args.instance)
    data, rows = describe(instance, config)
    text = output.table(["key", "value", "from"], rows)
    if instance.devices:
        columns = ["type", "mac or serial", "bus", "address", "tags", "more"]
        text += "\n\n" + output.table(columns, map(_device_row, instance.devices))
    output.report(args, data, text)


def describe(instance: Instance, config: Config) -> tuple[dict[str, Any], list[list[Any]]]:
    """Return an instance's values for JSON, and as rows of a key, a value and its origin."""
    origins = merging.origins(instance)
    plain = dataclasses.replace(instance, layers=(), public_keys=dict(instance.public_keys))
    data = dataclasses.asdict(plain)
    del data["layers"], data["refusal"]
    data.update(guard=instance.guard._asdict(), origins=origins)
    if (content := instance.user_data) is not None:
        data["user_data"] = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    facts = {
        **{key: data[key] for key in ["id", "name", "project", "hostname", "availability_zone"]},
        **{key: data[key] for key in ["file", "domain", "report_boot"]},
        **{key: data[key] for key in _IF_GIVEN if key in origins},
        **{key: ", ".join(data[key]) for key in ["profiles", "hosts"]},
        "guard": ", ".join(f"{key}={value}" for key, value in data["guard"].items() if value),
        **{f"public_keys.{name}": _brief(key) for name, key in instance.public_keys.items()},
        **{f"meta.{name}": value for name, value in instance.meta.items()},
        "user_data": f"{len(instance.user_data)} bytes" if instance.user_data else "",
        "vendor_data": "set" if instance.vendor_data else "",
        **{key: len(data[key]) for key in ["nics", "disks"]},
    }
    places = {key: at.replace(f"{config.instance_dir}/", "") for key, at in origins.items()}
    return data, [
        [key, str(value).lower() if isinstance(value, bool) else value, places.get(key, "-")]
        for key, value in facts.items()
        if value or key in origins
    ]


def _brief(key: str) -> str:
    """Return a key's type and end. What is no public key may be a private one, so is not shown."""
    found = ssh_keys.KEY.search(key)
    return f"{found[1]} ...{key[found.end() - 8 :][:40]}" if found else f"{len(key)} characters"


def _device_row(device: Nic | Disk) -> list[str]:
    if isinstance(device, Nic):
        lower = device.macvtap and (device.macvtap.link or "the default link")
        labelled = {"port": device.port, "macvtap on": lower, "tap": device.tap}
        name, more = device.mac, [f"{label} {text}" for label, text in labelled.items() if text]
        more += [*device.addresses, *(f"VLAN {vlan.id}" for vlan in device.vlans), device.devname]
    else:
        name, more = device.serial, [device.path]
    cells = [device.type, name, device.bus, device.address, ",".join(device.tags)]
    return [cell or "-" for cell in [*cells, ", ".join(filter(None, more))]]


def _validate(args: argparse.Namespace, config: Config) -> bool:
    count, problems, warnings = instance_lookup.check(config, args.paths)
    if not args.paths or str(config.instance_dir) in map(abspath, args.paths):
        warnings += access.closed_to_agent(config.instance_dir, config.state)
    is_valid = not (problems or (args.strict and warnings))
    counts = {"valid instance": count, "problem": len(problems)}
    summary = ", ".join(f"{number} {what}{'s' * (number != 1)}" for what, number in counts.items())
    lines = [*problems, *(f"warning: {each}" for each in warnings)]
    data = {"valid": is_valid, "instances": count, "problems": problems, "warnings": warnings}
    output.report(args, data, [*lines, output.paint(summary, "green" if is_valid else "red")])
    return not is_valid


def _schema(args: argparse.Namespace, config: Config) -> None:
    print(json.dumps(instance_file.schema(), indent=2))
