"""Which file goes where, and what it says for a given user and place of our programs."""

from __future__ import annotations

import hashlib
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

LIBVIRT_CONFIG = "etc/ovn-metadata-libvirt.conf"
_SOURCES = {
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

# How the SHA-256 of each file of an earlier release starts: for the default user, then for root.
_RELEASED = {
    "1.0.0": """
        5592b9ad77f334e3 8f9501f36d301f94 6dc074ab0a1f35ef 32edbcfb4f918aef 34779c49d4c59230
        a558bb7dd0854a56 5e55b679f0b3be8d 9224393128a0e7b8 a14f55d7500a8607
        79204d3e46844932 2eab8c7224d829ca 0513c42dbc7b0f74 a60cab40b7a19ebd
    """,
}


class Target(NamedTuple):
    """What the files are written for."""

    user: str = DEFAULT_USER
    bin_dir: str = DEFAULT_BIN_DIR
    systemd: int = 0  # its version


class File(NamedTuple):
    path: Path
    content: bytes
    mode: int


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
        File(path, _content(path, target).encode(), _MODES.get(path, 0o644)) for path in _SOURCES
    ]


def source(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _rename(path: Path, text: str, user: str, to: str) -> str:
    name = rf"(?<![\w/-]){re.escape(user)}(?![\w/.-])"
    return re.sub(name, to, text) if path in _NAMING_THE_USER else text


def _content(path: Path, target: Target) -> str:
    text = _rename(path, source(_SOURCES[path]), DEFAULT_USER, target.user)
    if target.systemd < _FILTERS_SINCE_SYSTEMD:
        text = _FILTERS.sub("", text)
    return text.replace(DEFAULT_BIN_DIR, target.bin_dir)


def installed(root: Path) -> Target:
    """Return what the files below `root` were written for."""
    try:
        text = below(root, SUDOERS).read_text("utf-8", "replace")
    except OSError:
        return Target()
    found = re.search(r"^([\w-]+) ALL = .* (/\S+)/ovn-metadata-rootwrap ", text, re.MULTILINE)
    return Target(found[1], found[2]) if found else Target()


def is_unedited(root: Path, path: Path, target: Target) -> bool:
    """Whether a file is as this release or an earlier one wrote it for `target`."""
    there = below(root, path)
    if there.is_symlink() or not there.is_file():
        return False
    try:
        text = there.read_bytes().decode("utf-8", "replace")
    except PermissionError:
        return False
    ours = [_content(path, target._replace(systemd=each)) for each in (0, _FILTERS_SINCE_SYSTEMD)]
    if text in ours or (path == CONFIG and text == source(LIBVIRT_CONFIG)):
        return True
    text = text.replace(target.bin_dir, DEFAULT_BIN_DIR)
    if target.user != "root":  # a word that the files have for other reasons too
        text = _rename(path, text, target.user, DEFAULT_USER)
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return any(digest in digests for digests in _RELEASED.values())
