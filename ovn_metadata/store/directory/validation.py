"""Checks instance files before they are relied on, also for what is allowed but will not work."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError
from ovn_metadata.store.directory import search
from ovn_metadata.store.directory.catalog import Catalog
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.format import devices, encoding, instance_file
from ovn_metadata.store.instance import Instance


class Findings(NamedTuple):
    instances: list[Instance]
    problems: list[str]
    warnings: list[str]


def check(names: Sequence[str], config: Config, reader: tuple[int, int] | None) -> Findings:
    """Check files, directories and instances together; with none named, `instance_dir`.

    `reader` is a user and group, other than ours, that must be able to read `instance_dir`.
    """
    catalog, problems, warnings = Catalog(), [], []
    for name in names or [str(config.instance_dir)]:
        if os.path.isdir(name):
            directory = InstanceDirectory(name).load()
            problems += directory.problems()
            if reader and directory.path == config.instance_dir:
                warnings += _closed_to(*reader, directory)
            for instance in directory.instances():
                catalog.put(instance.file, instance)
            continue
        if not os.path.lexists(name) and ("/" in name or instance_file.is_instance_file(name)):
            raise InputError(f"{name}: no such file or directory")
        try:
            instance = (
                instance_file.read(os.path.abspath(name))
                if os.path.lexists(name)
                else search.find_served(config.instance_dir, name)
            )
            catalog.put(instance.file, instance)
        except InputError as error:
            if not os.path.lexists(name):
                raise
            problems.append(str(error))
    valid = [each for file, each in catalog.by_file.items() if not catalog.is_refused(file)]
    warnings += [f"{each.file}: {doubt}" for each in valid for doubt in _doubts(each)]
    return Findings(valid, problems + catalog.disputes(), warnings)


def _closed_to(uid: int, gid: int, directory: InstanceDirectory) -> list[str]:
    """As root, try the files as another user: only the kernel knows all that bears on access."""
    paths = sorted(filter(os.path.exists, directory.needed_files()))
    own_groups, own_gid = os.getgroups(), os.getegid()
    try:
        os.setgroups([])
        os.setegid(gid)
        os.seteuid(uid)
        if not os.access(directory.path, os.R_OK | os.X_OK, effective_ids=True):
            paths = [str(directory.path)]
        else:
            paths = [path for path in paths if not os.access(path, os.R_OK, effective_ids=True)]
        return [encoding.unreadable(path, PermissionError()) for path in paths]
    except OSError:  # root in a user namespace, which may have no other user
        return []
    finally:
        os.seteuid(0)
        os.setegid(own_gid)
        with contextlib.suppress(OSError):
            os.setgroups(own_groups)


def _doubts(instance: Instance) -> Iterator[str]:
    by_slot: dict[tuple[str, ...], str] = {}
    for device in instance.devices:
        slot = devices.slot(device)
        if slot in by_slot:
            yield f"{devices.label(device)} has the address of {by_slot[slot]}"
        elif slot:
            by_slot[slot] = devices.label(device)
    for nic in instance.nics:
        static = {instance_file.is_ipv6(each) for each in nic.addresses if "/" in each}
        for via in [*nic.gateway, *(route.via for route in nic.routes)]:
            if instance_file.is_ipv6(via) not in static:
                yield (
                    f"{devices.label(nic)} is not told of its route via {via}, as it has no "
                    "address with a prefix length in that IP version"
                )
    if instance.user_data and instance.user_data.startswith((b"\xef\xbb\xbf#", b"\xff\xfe#")):
        yield "its user data starts with a byte-order mark, which cloud-init does not expect"
    if (
        instance.user_data
        and instance.user_data.startswith(b"#!")
        and (instance.user_data.partition(b"\n")[0].endswith(b"\r"))
    ):
        yield "its user data is a script with CRLF line endings, which Linux cannot start"
