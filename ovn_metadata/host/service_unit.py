"""The agent's systemd unit as it is on this host, with the operator's changes."""

from __future__ import annotations

import re
from pathlib import Path

from ovn_metadata.system import units

NAME = "ovn-metadata-agent.service"


def user() -> str:
    return units.settings(NAME).get("User") or "root"


def config_flags() -> list[tuple[str, str]]:
    """Return each flag of the unit's command that selects config files, with its path."""
    command = units.settings(NAME).get("ExecStart", "")
    return re.findall(r"""(--config-(?:file|dir))[= ]+["']?([^\s"']+)""", command)


def socket_drop_ins() -> list[Path]:
    """Return the drop-ins that open a database's socket to us, as the manual of 1.0.0 advised.

    When such a command fails, because the socket or our group is not there, so does its unit.
    """
    group = re.escape(user())
    return units.drop_ins("ExecStartPost", rf"chgrp +(ovn-metadata|{group}) +\S+db\.sock")
