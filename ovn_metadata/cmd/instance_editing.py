"""instance create, set and delete: what an editor does, for scripts."""

from __future__ import annotations

import argparse
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from ovn_metadata.cmd import instance_lookup, output
from ovn_metadata.cmd.instance_lookup import typed
from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.model import parse_mac
from ovn_metadata.store.editing import edit, setting
from ovn_metadata.store.format import encoding, instance_file, ssh_keys
from ovn_metadata.store.instance import canonical_id
from ovn_metadata.store.records import Boots, Passwords


def add_actions(action: Callable[..., argparse.ArgumentParser]) -> None:
    add = action("create", _create, "write a new instance file").add_argument
    add("name", metavar="NAME", type=typed)
    add("--id", help="default: the domain's UUID, or a new id")
    add("--domain", metavar="NAME", type=typed, help="the libvirt domain that it is for")
    add("--mac", help="the MAC address of its NIC")
    for flag, name, what in [
        ("--profile", "P", "a profile to list"),
        ("--key", "FILE", "a file of SSH public keys, which are copied"),
    ]:
        add(flag, metavar=name, action="append", default=[], help=f"{what}; may be repeated")
    add("--user-data", metavar="FILE", help="a file of user data, which is copied")
    action("set", _set, "set keys of an instance's file", of_one=True).add_argument(
        "assignments",
        nargs="+",
        metavar="KEY=VALUE",
        type=typed,
        help="such as hostname=db1, meta.role=db or profiles=a,b; KEY= removes a key",
    )
    action("delete", _delete, "remove an instance's file, password and boot report", of_one=True)


def read_start(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:  # may be a pipe, as in <(virsh dumpxml web1)
            return file.read(size)
    except OSError as error:
        raise InputError(encoding.unreadable(path, error)) from None


def _read(path: str, max_bytes: int) -> bytes:
    content = read_start(path, max_bytes + 1)
    if len(content) > max_bytes:
        raise InputError(f"{path}: over {max_bytes} bytes; name it in the file with a *_file key")
    return content


def _create(args: argparse.Namespace, config: Config) -> int:
    keys = []
    for path in args.key:
        found = ssh_keys.in_file(_read(path, 2**20), path)
        if not found or not all(ssh_keys.checked(key) or "CERTIFICATE" in key for key in found):
            raise InputError(f"{path}: not SSH public keys; name a file such as id_ed25519.pub")
        keys += found
    id, domain = canonical_id(args.id or ""), args.domain
    if not (id or domain):
        if not config.libvirt_uri:
            id = str(uuid.uuid4())
        elif args.mac:
            id = f"i-{os.urandom(8).hex()}"  # a UUID would be taken for a deleted domain's
        else:
            domain = args.name
    values = {
        "id": id,
        "domain": domain,
        "name": args.name,
        "profiles": list(map(typed, args.profile)),
        "public_keys": keys,
        "nics": args.mac and [{"mac": parse_mac(args.mac) or args.mac}],
        "user_data": args.user_data and _read(args.user_data, instance_file.MAX_FILE_BYTES // 2),
    }
    if not args.name.strip():
        raise InputError("the name is empty")
    edit.create_directory(config.instance_dir)
    with edit.locked(config.instance_dir):
        for other in instance_lookup.load(config).instances(even_refused=True):
            for what, ours, theirs in [
                ("name", args.name.strip(), other.name),
                ("id", id, other.id),
                ("domain", domain, other.domain),
            ]:
                if other.file and ours and ours == theirs:
                    raise InputError(f"the {what} {ours!r} is taken by {other.file}")
        change = setting.create(config.instance_dir, args.name, id or os.urandom(4).hex(), values)
        change.save()
    return _report(args, config, change)


def _set(args: argparse.Namespace, config: Config) -> int:
    edit.create_directory(config.instance_dir)
    with edit.locked(config.instance_dir):
        change = open_file(config, args.instance)
        for assignment in args.assignments:
            setting.assign(change, assignment)
        change.save()
    return _report(args, config, change)


def open_file(config: Config, id_or_name: str) -> edit.Edit:
    """Begin to change an instance's file. A domain that has none gets one."""
    instance = instance_lookup.find(config, id_or_name, even_refused=True)
    if instance.file:
        return edit.Edit(instance.file)
    if instance.refusal:  # perhaps for a file that is meant for it
        raise InputError(instance.refusal)
    return setting.create(
        config.instance_dir, instance.name, instance.id, {"domain": instance.domain}
    )


def _report(args: argparse.Namespace, config: Config, change: edit.Edit) -> int:
    written = change.result()
    served = instance_lookup.find(config, written.id or written.domain, even_refused=True)
    warnings = [*filter(None, [served.refusal]), *written.layers[0].warnings]
    result = "created" if change.is_new else "updated" if change.is_changed else "unchanged"
    data = {"id": served.id, "name": served.name, "file": change.path, "result": result}
    output.report(args, {**data, "warnings": warnings}, [f"{served.name}: {result} {change.path}"])
    for warning in warnings if args.format == "text" else []:
        output.warn(warning)
    return 0


def posted(config: Config) -> dict[str, str]:
    """Return the ids that have a password or a boot report, each with its domain's name or ""."""
    return Passwords(config.state.passwords).domains() | Boots(config.state.boots).domains()


def _delete(args: argparse.Namespace, config: Config) -> int:
    edit.create_directory(config.instance_dir)
    with edit.locked(config.instance_dir):
        directory, left = instance_lookup.load(config), posted(config)
        instances = directory.instances(even_refused=True)
        for each in instances:
            left.pop(each.id, None)
        try:
            instance = directory.find(args.instance, even_refused=True)
        except InputError:
            ids = [id for id in left if canonical_id(args.instance) in (id, left[id])]
            if not ids or any(args.instance == each.name for each in instances):
                raise
            files = []
        else:
            ids = [instance.id, *(id for id in left if left[id] == instance.domain != "")]
            files = [Path(instance.file)] if instance.file else []
            if sum(each.id == instance.id for each in instances) > 1:
                ids.remove(instance.id)  # they may be its rival's
        records = Passwords(config.state.passwords), Boots(config.state.boots)
        removed = []
        # The file goes last: if the rest is closed to this user, nothing is left half done.
        for path in [*(each.path(id) for id in filter(None, ids) for each in records), *files]:
            try:
                path.unlink()
                removed.append(str(path))
            except FileNotFoundError:
                pass
            except OSError as error:
                raise Error(f"cannot remove {path}: {error.strerror}") from None
    output.report(
        args,
        {"removed": removed},
        [f"removed {path}" for path in removed] or [f"{args.instance}: nothing of ours to remove"],
    )
    return 0
