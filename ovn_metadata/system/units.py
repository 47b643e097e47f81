"""The agent's systemd unit, with the operator's drop-ins. systemd need not be running."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

NAME = "ovn-metadata-agent.service"
# The first that has a file of some name hides the others'.
DIRECTORIES = [Path(top, "systemd/system") for top in ("/etc", "/run", "/usr/lib", "/lib")]


def _files(pattern: str) -> list[Path]:
    found = {
        path.relative_to(directory): path
        for directory in reversed(DIRECTORIES)
        for path in directory.glob(pattern)
    }
    return [found[name] for name in sorted(found)]


def _assignments(path: Path) -> Iterator[tuple[str, str]]:
    try:
        text = path.read_text("utf-8", "replace")
    except OSError:  # a dangling link, or a file that only root may read
        return
    lines = [line.strip() for line in text.splitlines() if not line.lstrip().startswith(("#", ";"))]
    yield from re.findall(r"^(\w+) *= *(.*)", "\n".join(lines).replace("\\\n", " "), re.MULTILINE)


def settings(unit: str) -> dict[str, str]:
    """Return the last value of each setting of a unit and its drop-ins; none if it is missing."""
    if not (main := _files(unit)):
        return {}
    paths = [*main, *_files(f"{unit}.d/*.conf")]
    return dict(each for path in paths for each in _assignments(path))


def drop_ins(setting: str, pattern: str) -> list[Path]:
    """Return the drop-ins of any service in which a value of `setting` matches."""
    return [
        path
        for path in _files("*.service.d/*.conf")
        if any(name == setting and re.search(pattern, value) for name, value in _assignments(path))
    ]


def user() -> str:
    return settings(NAME).get("User") or "root"


def config_flags() -> list[tuple[str, str]]:
    """Return each flag of the unit's command that selects config files, with its path."""
    command = settings(NAME).get("ExecStart", "")
    return re.findall(r"""(--config-(?:file|dir))[= ]+["']?([^\s"']+)""", command)


def is_running() -> bool:
    return Path("/run/systemd/system").is_dir()
