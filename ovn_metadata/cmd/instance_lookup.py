"""The instances as a command sees them: the files, and libvirt's domains if it is followed."""

from __future__ import annotations

from pathlib import Path

from ovn_metadata.config import Config
from ovn_metadata.store.directory.instances import InstanceDirectory


def fresh(config: Config, path: Path) -> InstanceDirectory:
    """Return a directory whose files are not read yet."""
    return InstanceDirectory(path)
