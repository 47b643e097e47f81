"""The entry points that notice and end a proxy or a helper that hangs."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
from pathlib import Path

from ovn_metadata.host.helper import privileged
from ovn_metadata.system import process_name


@functools.cache
def _take_name() -> None:
    process_name.take(process_name.HELPER)


@privileged
def ping() -> int:
    """Return the helper's pid."""
    _take_name()
    return os.getpid()


@privileged
def kill(pid: int) -> None:
    """End a process, if it calls itself a proxy or a helper of ours."""
    with contextlib.suppress(ProcessLookupError, FileNotFoundError):
        process = os.pidfd_open(pid)  # first, so that the name read is no successor's
        try:
            name = Path(f"/proc/{pid}/comm").read_bytes().rstrip(b"\n")
            if name in (process_name.HELPER, process_name.PROXY):
                signal.pidfd_send_signal(process, signal.SIGKILL)
        finally:
            os.close(process)
