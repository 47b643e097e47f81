"""The actions of `instance` that write or remove files."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterable
from pathlib import Path

from ovn_metadata.cmd import arguments, instance_lookup, output
from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.libvirt import domain as domain_xml
from ovn_metadata.libvirt import importing
from ovn_metadata.store.directory import search
from ovn_metadata.store.editing import access, creating, nocloud
from ovn_metadata.store.editing.edit import Edit, Keys, read_as
from ovn_metadata.store.format import encoding, instance_file, merging, ssh_keys
from ovn_metadata.store.instance import Instance, canonical_id
from ovn_metadata.store.records import Records

ASSIGNMENTS = (
    "assignments KEY=VALUE",
    "such as report_boot=true, meta.role=db or hosts=a,b; KEY= removes a key",
)
_TOO_LARGE = "; name it in the instance file with a *_file key"


def add_actions(action: Callable[..., arguments.Add]) -> None:
    def creating(*words: object) -> arguments.Add:
        add = action(*words)
        add("name NAME", "if a domain has it, the file is for that one")
        add("--domain NAME", "be for whichever domain has this name")
        add("--mac MAC", "the MAC address of its NIC; a domain's only NIC needs none")
        return add

    add = creating("create", _create, "write a new instance file")
    add("--id ID", "default: the domain's UUID, or a new id")
    add("--user-data FILE", "a file of user data, which is copied")
    add("--profile P...", "a profile to list; may be repeated")
    add("--key FILE...", "a file of SSH public keys, which are copied; may be repeated")
    add("--address CIDR...", "a static address of the NIC, such as 192.0.2.10/24; may be repeated")
    add("--gateway IP...", "the NIC's default router, one for each IP version; may be repeated")
    add("--dns IP...", "a name server; may be repeated")
    action("set", _set, "set keys of an instance's file", of_one=True)(*ASSIGNMENTS, nargs="+")
    action("reset", _reset, "forget an instance's password and boot report", of_one=True)
    action("delete", _delete, "remove an instance's file, password and boot report", of_one=True)
    summary = "create an instance file from a NoCloud seed; exit 2 if a setting would be lost"
    add = creating("import-nocloud", _create, summary)
    add("path PATH", "a folder or an ISO that holds meta-data and user-data")
    what = "create an instance file from domain XML, or update the hardware in the one with its id"
    add = action("import-libvirt", _import_libvirt, what)
    what = "a file with what 'virsh dumpxml' prints (default: standard input)"
    add("xml XML", what, nargs="?", default="-", type=str)
    add("--dry-run", "print the instance file instead of writing it")


def read(path: str, max_bytes: int, advice: str = "") -> bytes:
    """Return the content of a file that an argument names, which may be a pipe."""
    try:
        with open(path, "rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(encoding.unreadable(path, error)) from None
    if len(content) > max_bytes:
        raise InputError(f"{path}: larger than the limit of {max_bytes // 2**20} MiB{advice}")
    return content


def _keys_from_flags(args: argparse.Namespace) -> Keys:
    public_keys: list[str] = []
    for path in args.key:
        found = ssh_keys.in_file(read(path, 2**20, _TOO_LARGE), path)
        if not found or not all(ssh_keys.checked(key) or "CERTIFICATE" in key for key in found):
            raise InputError(f"{path}: not SSH public keys; name a file such as id_ed25519.pub")
        public_keys += found
    for bare in (each for each in args.address if "/" not in each):
        raise InputError(f"--address: {bare!r} is not an address such as 192.0.2.10/24")
    if args.gateway and not args.address:
        raise InputError("--gateway needs --address: DHCP brings its own gateway")
    nic = {"addresses": args.address, "gateway": args.gateway, "dns": args.dns}
    nic = {key: value for key, value in nic.items() if value}
    checked = read_as(instance_file.NIC, nic, "nic")
    return {
        "id": canonical_id(args.id or ""),
        "profiles": args.profile,
        "public_keys": public_keys,
        "nics": [{key: list(getattr(checked, key)) for key in nic}] if nic else [],
        "user_data": args.user_data and read(args.user_data, nocloud.MAX_BYTES, _TOO_LARGE),
    }


def _create(args: argparse.Namespace, config: Config) -> None:
    """Write a new file, from a seed if there is a `path`, and else from the flags."""
    given = nocloud.read(args.path) if (is_seed := "path" in args) else _keys_from_flags(args)
    keys = {"domain": args.domain, "name": args.name, **given}
    with access.locked(config):
        instances = instance_lookup.instances(config)
        _save(args, config, creating.for_guest(config, instances, keys, args.mac, is_seed))


def _set(args: argparse.Namespace, config: Config) -> None:
    with access.locked(config):
        change = open_file(config, args.instance)
        for assignment in args.assignments:
            change.assign(assignment)
        _save(args, config, change)


def open_file(config: Config, id_or_name: str) -> Edit:
    """Begin to change an instance's file. A domain that has none gets one."""
    instance = instance_lookup.find(config, id_or_name, even_refused=True)
    if instance.file:
        return Edit(instance.file)
    if instance.refusal:  # perhaps for a file that is meant for it
        raise InputError(instance.refusal)
    keys = {"domain_uuid": instance.domain_id}
    return creating.create(config.instance_dir, instance.name, instance.id, keys)


def served(config: Config, written: Instance) -> Instance:
    """Return the instance of a saved file, with its profiles and its domain."""
    return instance_lookup.find(config, written.id or written.domain, even_refused=True)


def _save(args: argparse.Namespace, config: Config, change: Edit) -> None:
    instance = served(config, written := change.save(config.state))
    warnings = [instance.refusal, *written.layers[0].warnings, *merging.warnings(instance)]
    report(args, change, {"id": instance.id, "name": instance.name}, list(filter(None, warnings)))


def report(args: argparse.Namespace, change: Edit, data: Keys, warnings: list[str]) -> None:
    """Print what became of a file, or with a `content` in `data`, that."""
    line = f"{data['name']}: {change.outcome} {change.path}"
    data = {**data, "file": change.path, "result": change.outcome, "warnings": warnings}
    output.report(args, data, data.get("content", "").rstrip("\n") or [line])
    for warning in warnings if args.format == "text" else []:
        output.warn(warning)


def _import_libvirt(args: argparse.Namespace, config: Config) -> None:
    if args.xml != "-":
        found = domain_xml.parse(read(args.xml, domain_xml.MAX_XML_BYTES), args.xml)
    elif sys.stdin.isatty():
        raise InputError("name a file of domain XML, or pipe 'virsh dumpxml' into this")
    else:
        content = sys.stdin.buffer.read(domain_xml.MAX_XML_BYTES + 1)
        found = domain_xml.parse(content, "standard input")
    data = {"id": found.id, "name": found.name}
    candidates = search.mentioning(config.instance_dir, found.name, found.id)
    for each in candidates.instances(even_refused=True):
        # It follows the domain by itself, and a second file would get both refused.
        is_bound = each.domain_uuid == found.id != each.layers[-1].values.get("id")
        if is_bound or each.domain == found.name != "":
            return report(args, Edit(each.file), data, [])
    with contextlib.nullcontext() if args.dry_run else access.locked(config):
        change, disabled = importing.plan(config.instance_dir, found)
        instance = change.result() if args.dry_run else change.save(config.state)
    warnings = [*found.warnings, *disabled]
    if "tap" not in config.datapaths and not any(map(instance_file.claims, instance.nics)):
        warnings.append(
            "no NIC has an Open vSwitch interfaceid or is a macvtap, so the guest "
            "cannot be recognised by this file; give one a 'port', or use the tap datapath"
        )
    if not found.asks_for_metadata:
        warnings.append(found.advice)
    data.update(name=instance.name, **({"content": change.text} if args.dry_run else {}))
    return report(args, change, data, warnings)


def _reset(args: argparse.Namespace, config: Config) -> None:
    instance = instance_lookup.find(config, args.instance, even_refused=True)
    remove(args, Records(config.state.shared).paths(instance.id))


def _delete(args: argparse.Namespace, config: Config) -> None:
    """Remove an instance's file and records, and those of deleted domains with its name."""
    records = Records(config.state.shared)
    with access.locked(config):
        directory = instance_lookup.load(config)
        instances = directory.instances(even_refused=True)
        held = [each.id for each in instances]
        left = {id: name for id, name in records.domains().items() if id not in held}
        try:
            found = [directory.find(args.instance, even_refused=True)]
        except InputError:
            is_left = canonical_id(args.instance) in {*left, *left.values()} - {""}
            if not is_left or any(args.instance == each.name for each in instances):
                raise
            found = []
        names = {canonical_id(args.instance), *(each.domain for each in found)} - {""}
        ids = [id for id, name in left.items() if names & {id, name}]
        ids += [each.id for each in found if held.count(each.id) == 1]  # else they may be a rival's
        paths = [path for id in ids for path in records.paths(id)]
        # The file goes last: if the rest is closed to this user, nothing is left half done.
        remove(args, [*paths, *(Path(each.file) for each in found if each.file)])


def remove(args: argparse.Namespace, paths: Iterable[Path]) -> None:
    """Remove those of these files that exist, and print which."""
    removed = []
    for path in paths:
        try:
            path.unlink()
            removed.append(str(path))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise Error(f"cannot remove {path}: {error.strerror}") from None
    lines = [f"removed {path}" for path in removed] or ["nothing to remove"]
    output.report(args, {"removed": removed}, lines)
