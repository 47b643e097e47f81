"""Whether the state directory can be written. Serving does without it; the next start does not."""

from __future__ import annotations

import os
from pathlib import Path

from ovn_metadata.system import conditions

FULL_BELOW_BYTES = 64 * 1024


def look(path: Path) -> None:
    if problem := _problem(path):
        conditions.set("state_directory", f"nothing can be stored in {path}: {problem}")
    else:
        conditions.clear("state_directory")


def _problem(path: Path) -> str:
    try:
        disk = os.statvfs(path)
    except OSError as error:
        return str(error.strerror)
    if disk.f_flag & os.ST_RDONLY:
        return "its file system is read-only"
    has_no_blocks = disk.f_blocks and disk.f_bavail * disk.f_frsize < FULL_BELOW_BYTES
    return (
        "its file system is full" if has_no_blocks or (disk.f_files and not disk.f_favail) else ""
    )
