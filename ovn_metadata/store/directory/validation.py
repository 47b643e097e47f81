"""Checks instance files before they are relied on, also for what is allowed but will not work."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.store.directory.catalog import Catalog
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance

_PROFILES = instance_file.PROFILES.rstrip("/")


class Findings(NamedTuple):
    """The valid instances, and a line for each problem and warning."""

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
        is_path = os.path.lexists(path) or not names
        if not is_path and ("/" in name or instance_file.is_instance_file(name)):
            raise InputError(f"{name}: no such file or directory")
        if path.is_dir() or not (is_path and names):
            home = path.parent if path.name == _PROFILES else path
            directory = load(home if is_path else instance_dir)
        else:  # with the profiles beside it, if there are any, and else with the agent's
            home = path.parents[path.parent.name == _PROFILES]
            directory = fresh(home if (home / _PROFILES).exists() else instance_dir)
            directory.load_file(path)
        given = directory.instances(even_refused=True) if is_path else [directory.find(name)]
        lines = directory.problems(), directory.warnings()
        if names and path != instance_dir:  # libvirt's other domains were not asked about
            given = [each for each in given if not is_path or Path(each.file).is_relative_to(path)]
            lines = _about(path, given, lines[0]), _about(path, given, lines[1])
        problems += lines[0]
        warnings += lines[1]
        if not given and (path / "meta-data").exists():
            problems.append(f"{name}: is a NoCloud seed, which 'instance import-nocloud' reads")
        for instance in (each for each in given if not each.refusal):
            catalog.put(instance.file or instance.id, instance)
    valid = [each for file, each in catalog.by_file.items() if not catalog.refusal(file)]
    problems += catalog.disputes()
    return Findings(valid, list(dict.fromkeys(problems)), list(dict.fromkeys(warnings)))


def _about(path: Path, instances: list[Instance], lines: list[str]) -> list[str]:
    """Return the lines that are about this path, or about what these instances are made of."""
    sources = {f"{layer.source}:" for each in instances for layer in each.layers}
    starts = (*sources, *(each.refusal for each in instances if each.refusal))
    named = re.compile(re.escape(str(path)) + "[/: ]")
    return [line for line in lines if named.search(line) or line.startswith(starts)]
