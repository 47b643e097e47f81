"""Which file goes where, and what it says for a given user and place of our programs."""

from __future__ import annotations

import os
import re
from importlib import resources
from pathlib import Path
from typing import NamedTuple

from ovn_metadata.errors import InputError

# The files in the repository are written for these.
DEFAULT_USER = "ovn-metadata"
DEFAULT_BIN_DIR = "/opt/ovn-metadata/bin"
PROXY_USER = "ovn-metadata-proxy"
USERS = (DEFAULT_USER, PROXY_USER)

CONFIG = Path("/etc/ovn-metadata/ovn-metadata-agent.conf")
UNIT = Path("/etc/systemd/system/ovn-metadata-agent.service")
SYSUSERS = Path("/etc/sysusers.d/ovn-metadata.conf")
TMPFILES = Path("/etc/tmpfiles.d/ovn-metadata.conf")
SUDOERS = Path("/etc/sudoers.d/ovn-metadata")
STATE = Path("/var/lib/ovn-metadata")
INSTANCES = STATE / "instances"
REPLACED = CONFIG.with_name("replaced")  # copies of what somebody else had put in our files' place

LIBVIRT_CONFIG = "etc/ovn-metadata-libvirt.conf"
SOURCES = {
    CONFIG: "etc/ovn-metadata-agent.conf",
    Path(f"{CONFIG}.sample"): "etc/ovn-metadata-agent.conf.sample",
    CONFIG.with_name("alerts.yaml"): "etc/ovn-metadata-alerts.yaml",
    UNIT: "etc/ovn-metadata-agent.service",
    SYSUSERS: "etc/ovn-metadata.sysusers",
    TMPFILES: "etc/ovn-metadata.tmpfiles",
    CONFIG.with_name("rootwrap.conf"): "rootwrap/rootwrap.conf",
    CONFIG.with_name("rootwrap.d") / "ovn-metadata.filters": "rootwrap/ovn-metadata.filters",
    SUDOERS: "rootwrap/sudoers",
}
_MODES = {CONFIG: 0o640, SUDOERS: 0o440}  # the config is to hold the shared secret
_NAMING_THE_USER = (UNIT, SYSUSERS, TMPFILES, SUDOERS)
_FILTERS_SINCE_SYSTEMD = 255
_FILTERS = re.compile(rf"^# Before systemd {_FILTERS_SINCE_SYSTEMD} .*\n(.+\n)+\n", re.MULTILINE)

# The first line of each file but the config, which is the operator's.
_MARK = "# Written by 'ovn-metadata install', which replaces this file: do not edit it.\n"


class Target(NamedTuple):
    """What the files are written for."""

    user: str = DEFAULT_USER
    bin_dir: str = DEFAULT_BIN_DIR
    systemd: int = 0  # its version


class File(NamedTuple):
    path: Path
    content: bytes
    mode: int = 0o640


def below(root: Path, path: Path) -> Path:
    return root / path.relative_to("/")


def packaged(path: Path) -> Path:
    """Return where a distribution's package has one of systemd's files, which ours would hide."""
    return "/usr/lib" / path.relative_to(path.parents[-2])


def files(target: Target) -> list[File]:
    # Both go unquoted into a unit, a sudoers line and a filter.
    if not re.fullmatch(r"[a-z_][a-z0-9_-]{0,30}", target.user):
        raise InputError(f"--user: {target.user!r} is not the name of a system user")
    if not re.fullmatch(r"(/[\w@+.-]+)+", target.bin_dir, re.ASCII):
        raise InputError(
            f"cannot name {target.bin_dir!r} in a unit and in sudoers: the programs' directory "
            "must be an absolute path of letters, digits and @+._- alone"
        )
    return [
        File(path, _content(path, target).encode(), _MODES.get(path, 0o644)) for path in SOURCES
    ]


def source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _content(path: Path, target: Target) -> str:
    text = source(SOURCES[path])
    if path in _NAMING_THE_USER:
        text = re.sub(rf"(?<![\w/-]){DEFAULT_USER}(?![\w/.-])", target.user, text)
    if target.systemd < _FILTERS_SINCE_SYSTEMD:
        text = _FILTERS.sub("", text)
    return ("" if path == CONFIG else _MARK) + text.replace(DEFAULT_BIN_DIR, target.bin_dir)


def installed(root: Path) -> Target:
    """Return what the files below `root` were written for."""
    try:
        text = below(root, SUDOERS).read_text("utf-8", "replace")
    except OSError:
        return Target()
    found = re.search(r"^([\w-]+) ALL = .* (/\S+)/ovn-metadata-rootwrap ", text, re.MULTILINE)
    return Target(found[1], found[2]) if found else Target()


def is_ours(root: Path, path: Path) -> bool:
    """Whether `install` wrote this file; of the config, whether nobody has edited it since."""
    there = below(root, path)
    if there.is_symlink() or not there.is_file() or not os.access(there, os.R_OK):
        return False
    text = there.read_text("utf-8", "replace")
    if path == CONFIG:
        return text in (source(SOURCES[CONFIG]), source(LIBVIRT_CONFIG))
    return text.startswith(_MARK)
