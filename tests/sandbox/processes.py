"""What /proc says of the processes in the sandbox."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int = field(compare=False)
    name: str = field(compare=False)
    command: str = field(compare=False)
    status: dict[str, str] = field(compare=False, repr=False)  # the lines of /proc/PID/status

    @property
    def uids(self) -> set[int]:
        """The real, effective, saved and file system user ids."""
        return set(map(int, self.status["Uid"].split()))

    @property
    def capabilities(self) -> int:
        """The capabilities that it holds or would pass on, as a mask."""
        mask = 0
        for kind in ("CapInh", "CapPrm", "CapEff", "CapAmb"):
            mask |= int(self.status[kind], 16)
        return mask

    def descriptors(self) -> list[str]:
        """Return what each open descriptor refers to."""
        targets = []
        for link in Path(f"/proc/{self.pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                targets.append(os.readlink(link))
        return targets

    def pss_mib(self) -> float:
        rollup = Path(f"/proc/{self.pid}/smaps_rollup").read_text()
        return int(rollup.split("Pss:")[1].split()[0]) / 1024

    def cpu_s(self) -> float:
        """Return the time that its threads have run. The id is clock_getcpuclockid's."""
        return time.clock_gettime(~self.pid << 3 | 2)

    def is_alive(self) -> bool:
        return read(self.pid) is not None


def read(pid: int) -> Process | None:
    """Return a process, unless it has ended."""
    try:
        lines = Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines()
        command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return None
    status = {key: value.strip() for key, _, value in (line.partition(":") for line in lines)}
    if status["State"][0] in "ZX" and int(status["Threads"]) <= 1:
        return None
    return Process(
        pid, int(status["PPid"]), status["Name"], command.replace("\0", " ").strip(), status
    )


def living() -> list[Process]:
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return [process for process in map(read, pids) if process]
