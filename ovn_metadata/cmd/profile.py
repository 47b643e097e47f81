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

from ovn_metadata.cmd import arguments, instance, instance_editing, instance_lookup, output
from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.editing import access, edit
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance

run = instance.run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = arguments.actions(parser, "name NAME", "the profile's file name, less its ending")
    action("list", _list, "list the profiles, and the instances that each applies to")
    action("show", _show, "show a profile's keys, but not its user data", of_one=True)
    add = action("set", _set, "set keys of a profile, which is made if it is missing", of_one=True)
    add(*instance_editing.ASSIGNMENTS, nargs="+")
    action("delete", _delete, "remove a profile; exit 2 while an instance lists it", of_one=True)


def _paths(config: Config, name: str | None = None, must_exist: bool = False) -> list[Path]:
    """Return the files of all profiles, or of the one with this name."""
    files = (config.instance_dir / instance_file.PROFILES).glob("*")
    files = (path for path in files if instance_file.is_instance_file(path.name))
    found = sorted(path for path in files if name in (None, path.stem))
    if must_exist and not found:
        raise InputError(f"there is no profile {name!r} in {config.instance_dir}/profiles")
    return found


def _open(config: Config, name: str, must_exist: bool = False) -> edit.Edit:
    if len(paths := _paths(config, name, must_exist)) > 1:
        raise InputError(f"{' and '.join(map(str, paths))} are the same profile; keep one")
    if paths:
        return edit.Edit(str(paths[0]), role="profile")
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"{name!r}: a name has up to 100 letters, digits, '.', '_' and '-'")
    return edit.Edit(f"{config.instance_dir}/profiles/{name}.yaml", {}, role="profile")


def _users(instances: list[Instance], name: str) -> list[str]:
    by_default = name == "default"
    users = (it for it in instances if name in it.profiles or (by_default and it.default_profile))
    return [each.name for each in users]


def _list(args: argparse.Namespace, config: Config) -> None:
    directory = instance_lookup.load(config)
    instances = directory.instances(even_refused=True)
    users = {path: _users(instances, path.stem) for path in _paths(config)}
    rows = [{"name": at.stem, "file": str(at), "instances": users[at]} for at in users]
    cells = ([at.stem, len(users[at]), at.name] for at in users)
    table = output.table(["name", "instances", "file"], cells)
    output.report(args, rows, table if rows else f"no profiles in {config.instance_dir}/profiles")
    for problem in directory.problems():
        if any(str(path) in problem for path in users):
            output.warn(problem)


def _show(args: argparse.Namespace, config: Config) -> None:
    data, facts = instance.describe(_open(config, args.name, must_exist=True).before, config)
    given = {key.partition(".")[0] for key in data["origins"]} | {"origins", "file"}
    users = _users(instance_lookup.instances(config), args.name)
    rows = [row for row in facts if row[0].partition(".")[0] in given]
    table = output.table(["key", "value", "from"], [*rows, ["instances", ", ".join(users), "-"]])
    data = {key: data[key] for key in data if key in given}
    output.report(args, {"name": args.name, **data, "instances": users}, table)


def _set(args: argparse.Namespace, config: Config) -> None:
    with access.locked(config):
        change = _open(config, args.name)
        for assignment in args.assignments:
            change.assign(assignment)
        warnings = list(change.save(config.state).layers[0].warnings)
    with contextlib.suppress(Error):  # libvirt may be away, and the profile is saved all the same
        warnings = [each for each in instance_lookup.load(config).warnings() if change.path in each]
    instance_editing.report(args, change, {"name": args.name}, warnings)


def _delete(args: argparse.Namespace, config: Config) -> None:
    with access.locked(config):
        paths = _paths(config, args.name, must_exist=True)
        instances = instance_lookup.instances(config)
        if names := [each.name for each in instances if args.name in each.profiles]:
            raise InputError(
                f"the profile {args.name!r} is listed by {len(names)} instance(s), such as "
                f"{', '.join(names[:5])}; take it out of their 'profiles' first"
            )
        instance_editing.remove(args, paths)
