"""Builds a disk with Debian, its kernel and our package: python -m tests.system.kernel.image

This needs the package mirror, so it runs before anything is sealed, and after systemd/debian.py.
"""

import tempfile

from tests.system.systemd import debian

DISK, KERNEL, INITRD = (debian.BUILT / name for name in ["disk.img", "vmlinuz", "initrd.img"])

_INSTALL = f"""
    mkdir -p /etc/initramfs-tools/conf.d
    printf 'MODULES=list\\nCOMPRESS=gzip\\n' >/etc/initramfs-tools/conf.d/small
    printf 'virtio_pci\\nvirtio_blk\\next4\\ncrc32c_generic\\n' >/etc/initramfs-tools/modules
    {debian.APT_GET} update
    {debian.APT_GET} -o DPkg::Options::=--force-confold install \
        linux-image-amd64 udev /out/*.deb >/tmp/apt.log
    cp /boot/vmlinuz-* /out/vmlinuz; cp /boot/initrd.img-* /out/initrd.img
    apt-get clean

    # Without KVM, a start takes some twenty times as long.
    mkdir /etc/systemd/system.conf.d
    printf '[Manager]\\nDefaultTimeoutStartSec=600\\n' >/etc/systemd/system.conf.d/slow.conf
    cp tests/system/kernel/story.service /etc/systemd/system/
    systemctl enable story
"""


def build():
    with tempfile.TemporaryDirectory(dir=debian.CACHE) as scratch:
        debian.run(_INSTALL, scratch)
        debian.apart(f"{debian.overlay(scratch)}; mkfs.ext4 -q -d {scratch}/root {DISK} 2G")


if __name__ == "__main__":
    build()
