"""The agent's systemd unit, with the operator's drop-ins. systemd need not be running."""

from __future__ import annotations

import re
from pathlib import Path

from ovn_metadata.errors import HostError
from ovn_metadata.system import programs

NAME = "ovn-metadata-agent.service"


def settings(root: Path = Path("/")) -> dict[str, str]:
    """Return the last value of each of its settings; none if it is not installed."""
    try:
        text = programs.run(
            "systemd-analyze", f"--root={root}", "cat-config", f"systemd/system/{NAME}"
        )
    except HostError:  # as in a container
        return {}
    lines = [line.strip() for line in text.splitlines() if not line.lstrip().startswith(("#", ";"))]
    return dict(re.findall(r"^(\w+) *= *(.*)", "\n".join(lines).replace("\\\n", " "), re.MULTILINE))


def config_flags(unit: dict[str, str]) -> list[tuple[str, str]]:
    """Return each flag of the unit's command that selects config files, with its path."""
    return re.findall(r"""(--config-(?:file|dir))[= ]+["']?([^\s"']+)""", unit.get("ExecStart", ""))


def reload() -> None:
    """Have systemd, if it runs, read its files again."""
    if is_running():
        programs.run("systemctl", "daemon-reload")


def is_running() -> bool:
    return Path("/run/systemd/system").is_dir()
