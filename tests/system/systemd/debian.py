"""A Debian root file system with Open vSwitch and OVN as its packages leave them.

    python -m tests.system.systemd.debian             make it, and build our .deb and wheels in it
    python -m tests.system.systemd.debian lint        have lintian check that .deb
    python -m tests.system.systemd.debian COMMAND...  run a command there, in a copy of this tree

All need the package mirror and PyPI, so they are not sealed, and no service starts in them.
DEBIAN_MIRROR chooses another mirror, and DEBIAN_SUITE=bookworm Debian 12 in the place of 13.
"""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

TOP = Path(__file__).parents[3]
SUITE = os.environ.get("DEBIAN_SUITE", "trixie")
LAST_RELEASE = "f975c43"
MIRROR = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
BUILT = TOP / "build" / SUITE  # /out, for a command that runs in the root

INSTALLED = "busybox curl dbus ethtool openvswitch-switch ovn-central ovn-host python3-venv systemd"
# Fetched but not installed, so that the .deb has to ask for them.
FETCHED = "haproxy iproute2 nftables sudo" + " sudo-rs" * (SUITE == "trixie")
LIBVIRT = "libvirt-clients libvirt-daemon-system qemu-system-x86"
_DIGEST = hashlib.sha256(f"{INSTALLED} {FETCHED} {LIBVIRT}".encode()).hexdigest()[:8]
CACHE = Path("/var/cache/ovn-metadata-tests", f"{SUITE}-{_DIGEST}")  # checkouts may share it
ROOT = CACHE / "root"
APT_GET = "apt-get -qq --no-install-recommends -o Dpkg::Use-Pty=0"

BUILD = """find /out -mindepth 1 -maxdepth 1 ! -name last -exec rm -r {} +
    cp -a . /out/clone; python3 -m venv /tmp/venv
    /tmp/venv/bin/pip wheel --quiet --wheel-dir /out/wheels '.[identity]' setuptools
    rm /out/wheels/ovn_metadata_agent-*
    PIP_NO_INDEX=1 PIP_FIND_LINKS=/out/wheels tools/build-deb /out"""
LINT = f"""{APT_GET} install lintian >/dev/null 2>&1; lintian --allow-root /out/*.deb"""

_ENTER = """
    mount --make-rprivate /
    mount -t proc proc proc; mount -t sysfs sysfs sys; mount -t tmpfs tmpfs run
    mount --rbind /dev dev; mount -t tmpfs tmpfs dev/shm
    touch run/resolv.conf; cp /etc/resolv.conf run/; mount --bind run/resolv.conf etc/resolv.conf
    printf '#!/bin/sh\\nexit 101\\n' >usr/sbin/policy-rc.d; chmod +x usr/sbin/policy-rc.d
    trap 'rm usr/sbin/policy-rc.d' EXIT
    export DEBIAN_FRONTEND=noninteractive HOME=/root LC_ALL=C.UTF-8 TMPDIR=/tmp
    unset PIP_FIND_LINKS PIP_CONSTRAINT
    export PATH=/usr/sbin:/usr/bin:/sbin:/bin
"""


def apart(script):
    subprocess.run(["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", script], check=True)


def overlay(scratch):
    """Return the commands that mount a copy of the root at `scratch`/root."""
    return f"""mkdir -p {scratch}/upper {scratch}/work {scratch}/root
        mount -t overlay overlay {scratch}/root \
            -o lowerdir={ROOT},upperdir={scratch}/upper,workdir={scratch}/work"""


def make():
    CACHE.parent.mkdir(exist_ok=True)
    with (CACHE.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (CACHE / "complete").exists():
            _bootstrap()
            (CACHE / "complete").touch()


def _bootstrap():
    shutil.rmtree(CACHE, ignore_errors=True)
    CACHE.mkdir()
    CACHE.chmod(0o700)  # it holds set-uid programs, which nobody updates
    apart(f"debootstrap --variant=minbase {SUITE} {ROOT} {MIRROR} >{CACHE}/debootstrap.log")
    (ROOT / "etc/dpkg/dpkg.cfg.d/no-sync").write_text("force-unsafe-io\n")
    (ROOT / "etc/hostname").write_text("hypervisor\n")
    (ROOT / "etc/hosts").write_text("127.0.0.1 localhost hypervisor\n")
    apart(f"""cd {ROOT}; {_ENTER}
        chroot . {APT_GET} install {INSTALLED} >{CACHE}/apt.log 2>&1
        chroot . {APT_GET} --download-only install {FETCHED} {LIBVIRT}""")


def run(command, scratch):
    """Run a shell command in a copy of the root, whose changes stay in `scratch`."""
    BUILT.mkdir(parents=True, exist_ok=True)
    apart(f"""{overlay(scratch)}
        cd {scratch}/root; {_ENTER}
        mkdir -p src out /var/cache/ovn-metadata-tests/pip root/.cache/pip
        mount --bind /var/cache/ovn-metadata-tests/pip root/.cache/pip
        mount --bind {shlex.quote(str(BUILT))} out
        tar -C {shlex.quote(str(TOP))} -c --exclude='./.*' --exclude=./build --exclude=./venv \
            --exclude=__pycache__ --exclude='*.egg-info' . | tar -C src -x --no-same-owner
        # pip is to find the index and trust the authorities that it does outside.
        for file in /etc/pip.conf /etc/ssl/certs/ca-certificates.crt; do
            [ ! -f $file ] || cp $file .$file
        done
        chroot . env --chdir=/src sh -ec {shlex.quote(command)}""")


def run_once(command):
    make()
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        run(command, scratch)


def build_last_release():
    """Put its source, its .deb and its wheels in /out/last, once."""
    if not any((last := BUILT / "last").glob("*.deb")):
        last.mkdir(parents=True, exist_ok=True)
        git = ["git", "-c", f"safe.directory={TOP}", "-C", TOP]
        archive = subprocess.check_output([*git, "archive", LAST_RELEASE])
        subprocess.run(["tar", "-x", "-C", last], input=archive, check=True)
        run_once("""cd /out/last; python3 -m venv /tmp/venv
            /tmp/venv/bin/pip wheel --quiet --find-links /out/wheels --wheel-dir wheels \
                '.[identity]' setuptools
            PIP_NO_INDEX=1 PIP_FIND_LINKS=/out/last/wheels tools/build-deb .""")


if __name__ == "__main__":
    try:
        run_once(LINT if sys.argv[1:] == ["lint"] else shlex.join(sys.argv[1:]) or BUILD)
        if not sys.argv[1:]:
            build_last_release()
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)
