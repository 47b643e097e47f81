"""Reads the instances for a command: the files, and libvirt's domains if it is followed."""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path

from ovn_metadata.config import Config
from ovn_metadata.errors import InputError
from ovn_metadata.store.directory import search
from ovn_metadata.store.directory.catalog import Catalog
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance

_PROFILES = instance_file.PROFILES.rstrip("/")


def _fresh(config: Config, path: Path) -> InstanceDirectory:
    """Return a directory whose files are not read yet."""
    directory = InstanceDirectory(path)
    if config.libvirt_uri:
        from ovn_metadata.libvirt import following

        following.read_once(config.libvirt_uri, directory)
    return directory


def load(config: Config) -> InstanceDirectory:
    return _fresh(config, config.instance_dir).load()


def instances(config: Config) -> list[Instance]:
    """Return all instances, refused ones too."""
    return load(config).instances(even_refused=True)


def find(config: Config, id_or_name: str, *, even_refused: bool = False) -> Instance:
    if config.libvirt_uri:
        return load(config).find(id_or_name, even_refused=even_refused)
    return (search.find if even_refused else search.find_served)(config.instance_dir, id_or_name)


def check(config: Config, names: list[str]) -> tuple[int, list[str], list[str]]:
    """Return how many of the instances in these files and directories are valid, and what is wrong.

    That is the problems, and the warnings. A name may be an instance's; none means `instance_dir`.
    """
    instance_dir, load = config.instance_dir, functools.cache(lambda at: _fresh(config, at).load())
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
            directory = _fresh(config, home if (home / _PROFILES).exists() else instance_dir)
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
    count = sum(not catalog.refusal(file) for file in catalog.by_file)
    problems += catalog.disputes()
    return count, list(dict.fromkeys(problems)), list(dict.fromkeys(warnings))


def _about(path: Path, instances: list[Instance], lines: list[str]) -> list[str]:
    """Return the lines that are about this path, or about what these instances are made of."""
    sources = {f"{layer.source}:" for each in instances for layer in each.layers}
    starts = (*sources, *(each.refusal for each in instances if each.refusal))
    named = re.compile(re.escape(str(path)) + "[/: ]")
    return [line for line in lines if named.search(line) or line.startswith(starts)]
