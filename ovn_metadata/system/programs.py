"""Finds and runs the programs that we need. No shell is involved."""

from __future__ import annotations

import contextlib
import os
import shutil
import subprocess

from ovn_metadata.errors import HostError

# An ordinary user's PATH, or a unit's, often lacks these.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
TIMEOUT_S = 30


def find(name: str) -> str:
    directories = f"{os.environ.get('PATH', '/bin')}:{_SYSTEM_PATH}".split(":")
    found = filter(None, (shutil.which(name, path=directory) for directory in directories))
    # kolla-ansible and edpm-ansible put a script of this name first, which starts a container.
    path = min(found, key=_is_script, default=None) if name == "haproxy" else next(found, None)
    if not path:
        raise HostError(f"cannot find the program {name}; install it")
    return path


def _is_script(path: str) -> bool:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        return file.read(2) == b"#!"
    return False


def run(name: str, *arguments: str, stdin: str = "") -> str:
    """Return what a program prints, or raise HostError with its complaint."""
    try:
        done = subprocess.run(
            [find(name), *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise HostError(f"{name} did not finish in {TIMEOUT_S} s") from None
    if done.returncode:
        raise HostError(f"{name} failed: {' '.join(done.stderr.split())[:500]}")
    return done.stdout
