"""Answers from the instance files."""

from __future__ import annotations

from pathlib import Path

from ovn_metadata.config import State
from ovn_metadata.proxy import backends
from ovn_metadata.proxy.settings import Settings


def _load(libvirt_uri: str = "") -> backends.Make:
    from ovn_metadata.proxy.backends.local.backend import LocalBackend
    from ovn_metadata.store.directory.instances import InstanceDirectory

    if libvirt_uri:
        from ovn_metadata.libvirt import following

    passwords = Path(State(Path()).passwords.name)  # the proxy works in the shared directory
    made: list[LocalBackend] = []

    def make(settings: Settings) -> LocalBackend:
        if not made:  # it follows its files by itself
            directory = InstanceDirectory(Path(settings.instance_dir))
            if libvirt_uri:
                following.follow(libvirt_uri, directory)
            made.append(LocalBackend(directory.watch(), passwords))
        return made[0]

    return make


DESCRIPTOR = backends.Descriptor(_load)
