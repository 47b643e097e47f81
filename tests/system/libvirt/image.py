"""Builds a Debian disk with systemd and cloud-init: python -m tests.system.libvirt.image

This needs the package mirror, so it runs before anything is sealed. It installs nothing here.
"""

import subprocess
import tempfile
from pathlib import Path

from tests.system.qemu import image as busybox_guest

DISK = busybox_guest.DIRECTORY.with_name("libvirt-guest") / "debian-systemd.img"
PACKAGES = "cloud-init openssh-server isc-dhcp-client iproute2 netbase sudo e2fsprogs"
SYSTEMD = "systemd-sysv udev dbus netplan.io"  # as in Debian's cloud images
UNNEEDED = ["/usr/share/doc/*", "/usr/share/man/*", "/usr/share/locale/*"]


def build():
    release = subprocess.check_output(
        ". /etc/os-release; echo $VERSION_CODENAME", shell=True, text=True
    ).strip()
    DISK.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DISK.parent) as scratch:
        root, disk = Path(scratch, "root"), Path(scratch, "disk")
        busybox_guest.run(
            "mmdebstrap",
            "--quiet",
            "--variant=essential",
            f"--include={PACKAGES} {SYSTEMD}",
            "--dpkgopt=force-unsafe-io",
            *(f"--dpkgopt=path-exclude={pattern}" for pattern in UNNEEDED),
            release,
            root,
            "http://deb.debian.org/debian",
        )
        for key in root.glob("etc/ssh/ssh_host_*"):
            key.unlink()
        # As in Debian's cloud images.
        (root / "etc/default/locale").write_text("LANG=C.UTF-8\n")
        # An RSA key takes an emulated guest a minute or two.
        (root / "etc/cloud/cloud.cfg.d/keys.cfg").write_text("ssh_genkeytypes: [ecdsa, ed25519]\n")
        busybox_guest.run("mke2fs", "-q", "-t", "ext4", "-d", root, disk, "600M")
        disk.replace(DISK)


if __name__ == "__main__":
    if not busybox_guest.INITRD.exists():
        busybox_guest.build()
    if not DISK.exists():
        build()
