"""A guest on a tap, served from the store, whose client runs in a root file system of its own."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from ovn_metadata.sandbox.lan import TapGuest
from ovn_metadata.sandbox.ports import Port
from tests.system.clients.prepare import unpacked

# Programs come from this machine, read-only. Its /etc, /var and disks are out of sight.
_ENTER_ROOT = """
    root=$1; programs=$2; shift 2
    for path in $programs; do mkdir -p $root$path; mount --bind -o ro $path $root$path; done
    cp -af /dev/null /dev/zero /dev/random /dev/urandom $root/dev
    mount -t proc -o ro proc $root/proc
    mount --bind -o ro /sys $root/sys
    exec chroot $root "$@"
"""
_FILES = {
    "etc/passwd": "root:x:0:0::/root:/bin/sh\nsystemd-network:x:998:998::/:/bin/false\n",
    "etc/group": "root:x:0:\nsystemd-network:x:998:\n",
    "etc/shadow": "root:*:1::::::\n",
    "etc/hosts": "127.0.0.1 localhost\n",
    "etc/os-release": 'ID=debian\nVERSION_ID="12"\n',
    "etc/ssh/sshd_config": "",
    "etc/sudoers": "#includedir /etc/sudoers.d\n",
}


class Guest(TapGuest):
    def __init__(self, agent, port):
        super().__init__(port)
        self.agent, self.root = agent, self.directory / "root"
        for name in ["dev", "home", "proc", "root", "run/tmp", "sys", "tmp", "var/log", "var/tmp"]:
            (self.root / name).mkdir(parents=True)
        for name in ["bin", "lib", "lib64", "sbin"]:
            (self.root / name).symlink_to(f"usr/{name}")
        for name, text in _FILES.items():
            self.write(name, text)
        shutil.copytree("/etc/alternatives", self.root / "etc/alternatives", symlinks=True)

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def in_root(self, *command):
        """Run a program in the guest's root. It may fail."""
        paths = ["/usr", sys.prefix, sys.base_prefix, os.path.dirname(__file__), *sys.path]
        programs = " ".join(sorted({path for path in paths if os.path.isdir(path)}))
        private = ["unshare", "--mount", "--uts", "--pid", "--fork", "--kill-child"]
        clean = ["env", "-i", f"PATH={Path(sys.executable).parent}:/usr/sbin:/usr/bin"]
        enter = ["sh", "-ec", _ENTER_ROOT, "sh", self.root, programs]
        return self.attempt([*private, *clean, *enter, *command], timeout_s=120)

    def serve(self, profile="", **keys):
        """Start the agent with this default profile and these keys, and plug the guest in."""
        (self.agent.instance_dir / "profiles").mkdir(exist_ok=True)
        (self.agent.instance_dir / "profiles/default.yaml").write_text(profile or "format: 1")
        self.agent.write_instance(self.instance_file() | keys)
        self.agent.start({"metadata.datapaths": "tap", "metadata.backend": "local"})
        self.attach(self.agent.host)
        self.wait_served()


@pytest.fixture
def guest(agent, need):
    need("nft", "ethtool", "ssh-keygen", "useradd")
    if not unpacked("trixie").exists():
        pytest.skip("'tox -e clients' fetches the clients")
    made = Guest(agent, Port(["10.0.0.10/24", "fd00::10/64"]))
    yield made
    made.close()
