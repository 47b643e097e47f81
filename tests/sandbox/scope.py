"""A fresh sandbox for each test, within one sealed process."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from ovn_metadata.sandbox import seal
from ovn_metadata.system import watcher
from tests.sandbox import processes

CLONE_FS = 0x200


@contextlib.contextmanager
def scope() -> Iterator[None]:
    """Give this thread, and those that it starts, an empty network and an empty /run.

    At the end its processes are killed, and its links, mounts and files in /run go with them.
    """
    seal.require()
    older = {process.pid for process in processes.living()}
    with seal.returning("net"), _returning_to_mounts():
        seal.renew()
        watcher._create.cache_clear()  # its pool of threads would stay in an earlier scope
        try:
            yield
        finally:
            while younger := {process.pid for process in processes.living()} - older:
                for pid in younger:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
                time.sleep(0.005)
            # The kernel gives each macvtap a node in the machine's /dev, for as long as it exists.
            for device in Path("/sys/class/net").glob("*/macvtap"):
                subprocess.run(["ip", "link", "del", device.parent.name], check=False)


@contextlib.contextmanager
def _returning_to_mounts() -> Iterator[None]:
    """Return to this mount namespace, and to our root and working directory, which that resets."""
    # Not by name: the working directory may lie in the /run that ours hides.
    root, directory = os.open("/", os.O_PATH), os.open(".", os.O_PATH)
    try:
        with seal.returning("mnt"):
            try:
                yield
            finally:  # only a thread that shares those with no other may go back
                seal.unshare(CLONE_FS)
    finally:
        os.fchdir(root)
        os.close(root)
        os.chroot(".")
        os.fchdir(directory)
        os.close(directory)
