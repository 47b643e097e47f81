"""Answers from the instance files."""

from __future__ import annotations

from pathlib import Path

from ovn_metadata.config import State
from ovn_metadata.proxy import backends
from ovn_metadata.proxy.settings import Settings


def _load() -> backends.Make:
    from ovn_metadata.proxy.backends.local.backend import LocalBackend
    from ovn_metadata.store.directory.instances import InstanceDirectory

    passwords = Path(State(Path()).passwords.name)  # the proxy works in the shared directory
    made: list[LocalBackend] = []

    def make(settings: Settings) -> LocalBackend:
        if not made:  # it follows its files by itself
            made.append(
                LocalBackend(InstanceDirectory(Path(settings.instance_dir)).watch(), passwords)
            )
        return made[0]

    return make


DESCRIPTOR = backends.Descriptor(_load)
