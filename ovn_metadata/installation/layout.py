"""Which file goes where, and what it says for a given user and place of our programs."""

from __future__ import annotations

import re
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.errors import InputError

# The files in the repository are written for these, and so work as they are.
DEFAULT_USER = "ovn-metadata"
DEFAULT_BIN_DIR = "/opt/ovn-metadata/bin"

CONFIG = Path("/etc/ovn-metadata/ovn-metadata-agent.conf")
SYSUSERS = Path("/etc/sysusers.d/ovn-metadata.conf")
TMPFILES = Path("/etc/tmpfiles.d/ovn-metadata.conf")

_FILES = [
    ("etc/ovn-metadata-agent.conf", str(CONFIG), 0o640),  # it is to hold the shared secret
    ("etc/ovn-metadata-agent.conf.sample", f"{CONFIG}.sample", 0o644),
    ("etc/ovn-metadata-alerts.yaml", "/etc/ovn-metadata/alerts.yaml", 0o644),
    ("etc/ovn-metadata-agent.service", "/etc/systemd/system/ovn-metadata-agent.service", 0o644),
    ("etc/ovn-metadata.sysusers", str(SYSUSERS), 0o644),
    ("etc/ovn-metadata.tmpfiles", str(TMPFILES), 0o644),
    ("rootwrap/rootwrap.conf", "/etc/ovn-metadata/rootwrap.conf", 0o644),
    ("rootwrap/ovn-metadata.filters", "/etc/ovn-metadata/rootwrap.d/ovn-metadata.filters", 0o644),
    ("rootwrap/sudoers", "/etc/sudoers.d/ovn-metadata", 0o440),
]
_NAMING_THE_USER = (".service", ".sysusers", ".tmpfiles", "sudoers")
_USER = re.compile(rf"(?<![\w/-]){DEFAULT_USER}(?![\w/.-])")


class File(NamedTuple):
    path: Path
    content: bytes
    mode: int


def files(user: str, bin_dir: str) -> list[File]:
    # Both go unquoted into a unit, a sudoers line and a filter.
    if not re.fullmatch(r"[a-z_][a-z0-9_-]{0,30}", user):
        raise InputError(f"--user: {user!r} is not the name of a system user")
    if not re.fullmatch(r"(/[\w@+.-]+)+", bin_dir, re.ASCII):
        raise InputError(
            f"cannot name {bin_dir!r} in a unit and in sudoers: the programs' directory must be "
            "an absolute path of letters, digits and @+._- alone"
        )
    return [File(Path(path), _content(name, user, bin_dir), mode) for name, path, mode in _FILES]


def _content(name: str, user: str, bin_dir: str) -> bytes:
    text = resources.files(__package__).joinpath(name).read_text("utf-8")
    if name.endswith(_NAMING_THE_USER):
        text = _USER.sub(user, text)
    return text.replace(DEFAULT_BIN_DIR, bin_dir).encode()
