"""Checks instance files before they are relied on, also for what is allowed but will not work."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.store.directory.catalog import Catalog
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.format import instance_file, merging
from ovn_metadata.store.instance import Instance

_PROFILES = instance_file.PROFILES.rstrip("/")


class Findings(NamedTuple):
    instances: list[Instance]
    problems: list[str]
    warnings: list[str]


def check(
    names: Sequence[str], instance_dir: Path, fresh: Callable[[Path], InstanceDirectory]
) -> Findings:
    """Check files, directories and instances together; with none named, `instance_dir`.

    `fresh` returns a directory that is not loaded yet.
    """
    load = functools.cache(lambda path: fresh(path).load())
    catalog, problems, warnings = Catalog(), [], []
    for name in names or [str(instance_dir)]:
        path = Path(os.path.abspath(name))
        is_profile = path.parent.name == _PROFILES
        if path.is_dir() or not names:
            directory = load(path.parent if path.name == _PROFILES else path)
            found = directory.instances()
            problems += directory.problems()
            warnings += [*directory.warnings(), *_shadowed(directory)]
        elif os.path.lexists(path):
            # With the profiles beside it, if there are any, and else with the agent's.
            home = path.parents[is_profile]
            directory = fresh(home if (home / _PROFILES).exists() else instance_dir)
            directory.load_file(path)
            found = [each for each in directory.instances() if each.file == str(path)]
            problems += directory.problems()
            warnings += directory.warnings()
        elif "/" in name or instance_file.is_instance_file(name):
            raise InputError(f"{name}: no such file or directory")
        else:
            found = [load(instance_dir).find(name)]
            warnings += [
                *(w for at in found[0].layers for w in at.warnings),
                *merging.warnings(found[0]),
            ]
        for instance in found:
            catalog.put(instance.file or instance.id, instance)
    valid = [each for file, each in catalog.by_file.items() if not catalog.refusal(file)]
    return Findings(valid, _unique(problems + catalog.disputes()), _unique(warnings))


def _unique(lines: list[str]) -> list[str]:
    return list(dict.fromkeys(lines))


def _shadowed(directory: InstanceDirectory) -> Iterator[str]:
    instances = directory.instances()
    running = {nic.mac: each for each in instances if each.is_running for nic in each.nics}
    for instance in (each for each in instances if not each.domain_id):
        for nic in (nic for nic in instance.nics if nic.mac in running):
            domain = running[nic.mac].domain
            yield (
                f"{instance.file}: is not given to domain {domain!r}, which has the MAC {nic.mac} "
                f"but another UUID; if it is meant for it, add 'domain: {domain}'"
            )
