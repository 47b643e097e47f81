"""Builds a disk with Debian, its kernel and our package: python -m tests.system.kernel.image

This needs the package mirror, so it runs before anything is sealed, and after systemd/debian.py.
"""

import tempfile

from tests.system.systemd import debian

DISK, KERNEL, INITRD = (debian.BUILT / name for name in ["disk.img", "vmlinuz", "initrd.img"])
OVN_UNITS = ["openvswitch-switch.service", "ovn-central.service", "ovn-host.service"]

_INSTALL = f"""
    mkdir -p /etc/initramfs-tools/conf.d
    printf 'MODULES=list\\nCOMPRESS=gzip\\n' >/etc/initramfs-tools/conf.d/small
    printf 'virtio_pci\\nvirtio_blk\\next4\\ncrc32c_generic\\n' >/etc/initramfs-tools/modules
    {debian.APT_GET} update
    {debian.APT_GET} -o DPkg::Options::=--force-confold install \
        linux-image-amd64 udev apparmor {debian.LIBVIRT} /out/*.deb >/tmp/apt.log 2>&1
    python3 -m venv /tmp/venv
    /tmp/venv/bin/pip install --quiet --target /opt/pytest pytest pytest-timeout
    python3 -m compileall -q ovn_metadata tests
    cp /boot/vmlinuz-* /out/vmlinuz; cp /boot/initrd.img-* /out/initrd.img
    apt-get clean

    # Emulation is slow, so each story starts only what it needs.
    systemctl disable apparmor haproxy libvirtd libvirt-guests 2>/dev/null
    systemctl enable --quiet libvirtd.socket libvirtd-ro.socket
    cd /etc/systemd/system/multi-user.target.wants; rm {" ".join(OVN_UNITS)}; cd /src
    cp tests/system/kernel/story@.service /etc/systemd/system/
"""


def build():
    with tempfile.TemporaryDirectory(dir=debian.CACHE) as scratch:
        debian.run(_INSTALL, scratch)
        debian.apart(f"{debian.overlay(scratch)}; mkfs.ext4 -q -d {scratch}/root {DISK} 3G")


if __name__ == "__main__":
    build()
