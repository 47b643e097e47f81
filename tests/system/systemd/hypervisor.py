"""Debian, booted by systemd-nspawn inside the sandbox, so with no uplink."""

import contextlib
import os
import subprocess
import tempfile
from pathlib import Path

from ovn_metadata.sandbox.machine import Machine, wait
from tests.system.systemd import debian

WAIT_TIMEOUT_S = 120
CGROUPS = Path("/sys/fs/cgroup")
UNIT = "ovn-metadata-agent"

# Its root is a cgroup of its own, and its kernel is the machine's: no clock and no modules.
NSPAWN = """echo $$ >{cgroup}/cgroup.procs
    exec unshare --cgroup --pid --kill-child --mount-proc sh -ec '
        umount /sys/fs/cgroup; mount -t cgroup2 cgroup2 /sys/fs/cgroup
        SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1 exec systemd-nspawn --quiet --directory={root} --boot \
            --register=no --keep-unit --private-network --console=passive --link-journal=no \
            --resolv-conf=off --timezone=off --capability=CAP_IPC_LOCK --bind-ro={built}:/out \
            --system-call-filter="landlock_create_ruleset landlock_add_rule landlock_restrict_self"'
"""


class Hypervisor(Machine):
    def __init__(self, scratch, cgroup):
        super().__init__(scratch.name, [], "")
        self.run(f"mount -t tmpfs tmpfs {scratch}; {debian.overlay(scratch)}")
        self._nspawn = NSPAWN.format(cgroup=cgroup, root=scratch / "root", built=debian.BUILT)
        self._cgroup = cgroup
        self.boot()

    def boot(self):
        self.prefix = []
        self.container = self.spawn("nspawn", self._nspawn)
        first = self._cgroup / "payload/init.scope/cgroup.procs"
        self.container.wait_for(lambda: first.exists() and first.read_text(), "systemd")
        pid = min(map(int, first.read_text().split()))
        self.root, self.netns = Path(f"/proc/{pid}/root"), f"/proc/{pid}/ns/net"
        self.prefix = ["nsenter", f"--target={pid}", "--all", "--root", "--wd", "env", "-i"]
        self.prefix += ["PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin", "HOME=/root"]
        self.wait_for("systemctl is-system-running | grep -Eqx 'running|degraded'")

    def halt(self):
        self.attempt("systemctl poweroff")
        self.container.process.wait(WAIT_TIMEOUT_S)

    def run(self, command, stdin="", timeout_s=WAIT_TIMEOUT_S):
        return super().run(command, stdin, timeout_s)

    def wait_for(self, command):
        wait(lambda: not self.attempt(command).returncode, command, WAIT_TIMEOUT_S)

    def file(self, path):
        return self.root / str(path).lstrip("/")

    def show(self, name):
        return self.run(["systemctl", "show", "--value", f"--property={name}", UNIT])

    def journal(self, *flags):
        self.run("journalctl --sync")
        return self.run(["journalctl", "--quiet", "--output=cat", f"--unit={UNIT}", *flags])


@contextlib.contextmanager
def booted():
    subprocess.run(["mount", "-t", "cgroup2", "cgroup2", CGROUPS], check=True)
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    with tempfile.TemporaryDirectory(dir=debian.CACHE, prefix="debian-") as name:
        scratch = Path(name)
        cgroup = CGROUPS / own / f"ovn-metadata-{scratch.name}"
        cgroup.mkdir()
        try:
            yield Hypervisor(scratch, cgroup)
        finally:
            (cgroup / "cgroup.kill").write_text("1")
            wait(lambda: "populated 0" in (cgroup / "cgroup.events").read_text(), "all to end")
            for directory, _, _ in os.walk(cgroup, topdown=False):
                os.rmdir(directory)
            subprocess.run(["umount", "--lazy", scratch, CGROUPS], check=False)
