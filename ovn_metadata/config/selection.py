"""Which config files are read, and in what order: those named by flags, and the implicit ones."""

from __future__ import annotations

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from oslo_config import cfg

from ovn_metadata.system import compat

FILE, DIRECTORY = "--config-file", "--config-dir"
# oslo.config derives the implicit ones from a project's name and a program's.
OURS = ("ovn-metadata", "ovn-metadata-agent")
NEUTRONS = ("neutron", "neutron-ovn-metadata-agent")
SUCCESSORS = ("neutron", "neutron-ovn-agent")


def runs_as(names: tuple[str, str]) -> bool:
    """Whether this process was started under that program's name, as in our image."""
    return Path(sys.argv[0]).name == names[1]


def named(argv: Sequence[str]) -> list[tuple[str, Path]]:
    """Return each flag that names a file or a directory, with its absolute path."""
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    for flag in (FILE, DIRECTORY):
        parser.add_argument(flag, dest="named", action="append", type=partial(_with_path, flag))
    with contextlib.suppress(argparse.ArgumentError):  # oslo.config will report it
        return parser.parse_known_args(argv)[0].named or []
    return []


def _with_path(flag: str, text: str) -> tuple[str, Path]:
    return flag, Path(os.path.expanduser(text)).absolute()


def implicit(argv: Sequence[str]) -> list[str]:
    """Return the flags for what is read besides, and before, all that `argv` names.

    Under the name of one of Neutron's agents, or given neutron.conf, that is what it would read.
    """
    given = named(argv)
    names = {path.name for flag, path in given if flag == FILE}
    project = NEUTRONS if "neutron.conf" in names else OURS
    project = next(filter(runs_as, [NEUTRONS, SUCCESSORS]), project)
    # The image's defaults are in our own directory, which lies beneath all of Neutron's files.
    found = [(DIRECTORY, path) for path in cfg.find_config_dirs(*OURS) if project != OURS]
    if not names:
        found += [(FILE, path) for path in cfg.find_config_files(*project)]
    if all(flag != DIRECTORY for flag, _ in given):
        found += [(DIRECTORY, path) for path in cfg.find_config_dirs(*project)]
    return [word for flag in found for word in flag]


def files(chosen: Sequence[tuple[str, Path]]) -> list[Path]:
    return [
        each
        for flag, path in chosen
        for each in ([path] if flag == FILE else sorted(path.glob("[!.]*.conf")))
    ]


def read_by(conf: Any) -> list[tuple[str, Path]]:
    """Return what a parsed ConfigOpts was given."""
    return named(compat.command_line_of(conf))
