"""Work with the profiles: the keys that many instances share, in profiles/ of instance_dir.

The profile 'default' applies to every instance, and any other to those that list it.

  ovn-metadata profile set default report_boot=true public_keys_file=/etc/ovn-metadata/keys
  ovn-metadata profile set database meta.role=db
  ovn-metadata instance set db1 profiles=database
"""

from __future__ import annotations

import argparse
import contextlib
import re
from pathlib import Path

from ovn_metadata.cmd import instance, instance_editing, instance_lookup, output
from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.editing import creating, edit, setting
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance

run = instance.run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = instance.action_adder(parser, "name", "the profile's file name, less its ending")
    action("list", _list, "list the profiles, and the instances that each applies to")
    action("show", _show, "show a profile's keys, but not its user data", of_one=True)
    summary = "set keys of a profile, which is made if it is missing"
    instance_editing.add_assignments(action("set", _set, summary, of_one=True))
    action("delete", _delete, "remove a profile; exit 2 while an instance lists it", of_one=True)


def _paths(config: Config, name: str | None = None) -> list[Path]:
    found = sorted((config.instance_dir / instance_file.PROFILES).glob("*"))
    return [
        at for at in found if instance_file.is_instance_file(at.name) and name in (None, at.stem)
    ]


def _existing(config: Config, name: str) -> list[Path]:
    if not (paths := _paths(config, name)):
        raise InputError(f"there is no profile {name!r} in {config.instance_dir}/profiles")
    return paths


def _open(paths: list[Path]) -> edit.Edit:
    if len(paths) > 1:
        raise InputError(f"{' and '.join(map(str, paths))} are the same profile; keep one")
    return edit.Edit(str(paths[0]), role="profile")


def _users(instances: list[Instance], name: str) -> list[str]:
    return [
        each.name
        for each in instances
        if name in each.profiles or (name == "default" and each.default_profile)
    ]


def _list(args: argparse.Namespace, config: Config) -> int:
    directory = instance_lookup.load(config)
    instances, paths = directory.instances(even_refused=True), _paths(config)
    rows = [
        {"name": at.stem, "file": str(at), "instances": _users(instances, at.stem)} for at in paths
    ]
    cells = ([at.stem, len(row["instances"]), at.name] for at, row in zip(paths, rows, strict=True))
    table = output.table(["name", "instances", "file"], cells)
    output.report(args, rows, table if rows else f"no profiles in {config.instance_dir}/profiles")
    for problem in directory.problems():
        if any(str(path) in problem for path in paths):
            output.warn(problem)
    return 0


def _show(args: argparse.Namespace, config: Config) -> int:
    profile = _open(_existing(config, args.name)).before
    data, facts = instance.describe(profile, config)
    given = {key.partition(".")[0] for key in data["origins"]} | {"origins", "file"}
    users = _users(instance_lookup.load(config).instances(even_refused=True), args.name)
    rows = [row for row in facts if row[0].partition(".")[0] in given]
    output.report(
        args,
        {"name": args.name, **{key: data[key] for key in data if key in given}, "instances": users},
        output.table(["key", "value", "from"], [*rows, ["instances", ", ".join(users), "-"]]),
    )
    return 0


def _set(args: argparse.Namespace, config: Config) -> int:
    with edit.locked(config):
        if paths := _paths(config, args.name):
            change = _open(paths)
        elif re.fullmatch(r"\w[\w.-]{0,99}", args.name):
            path = config.instance_dir / instance_file.PROFILES / f"{args.name}.yaml"
            change = edit.Edit(str(path), creating.new_text({}), role="profile")
        else:
            raise InputError(
                f"{args.name!r}: a name has up to 100 letters, digits, '.', '_' and '-'"
            )
        for assignment in args.assignments:
            setting.assign(change, assignment)
        warnings = list(change.save(config).layers[0].warnings)
    with contextlib.suppress(Error):  # libvirt may be away, and the profile is saved all the same
        warnings = [each for each in instance_lookup.load(config).warnings() if change.path in each]
    return instance_editing.report(args, change, {"name": args.name}, warnings)


def _delete(args: argparse.Namespace, config: Config) -> int:
    with edit.locked(config):
        paths = _existing(config, args.name)
        instances = instance_lookup.load(config).instances(even_refused=True)
        if listers := [each.name for each in instances if args.name in each.profiles]:
            raise InputError(
                f"the profile {args.name!r} is listed by {len(listers)} instance(s), such as "
                f"{', '.join(listers[:5])}; take it out of their 'profiles' first"
            )
        return instance_editing.remove(args, paths)
