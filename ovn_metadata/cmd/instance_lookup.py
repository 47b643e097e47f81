"""The instances as a command sees them: the files, and libvirt's domains if it is followed."""

from __future__ import annotations

from pathlib import Path

from ovn_metadata.config import Config
from ovn_metadata.store.directory import search
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Instance


def typed(argument: str) -> str:
    """Return an argument that is no path as UTF-8 text, even under an ASCII locale."""
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def fresh(config: Config, path: Path) -> InstanceDirectory:
    """Return a directory whose files are not read yet."""
    directory = InstanceDirectory(path)
    if config.libvirt_uri:
        from ovn_metadata.libvirt import following

        following.read_once(config.libvirt_uri, directory)
    return directory


def load(config: Config) -> InstanceDirectory:
    return fresh(config, config.instance_dir).load()


def find(config: Config, id_or_name: str, *, even_refused: bool = False) -> Instance:
    if config.libvirt_uri:
        return load(config).find(id_or_name, even_refused=even_refused)
    return (search.find if even_refused else search.find_served)(config.instance_dir, id_or_name)
