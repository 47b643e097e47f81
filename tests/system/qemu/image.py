"""Builds the test guest from Debian's kernel and busybox: python -m tests.system.qemu.image

This needs the package mirror, so it runs before anything is sealed. It installs nothing.
"""

import lzma
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

DIRECTORY = Path(__file__).parents[3] / "build/qemu-guest"
KERNEL, INITRD = DIRECTORY / "vmlinuz", DIRECTORY / "initrd.cpio"
KERNEL_PACKAGE = "linux-image-cloud-amd64"
DRIVERS = ["virtio_pci", "virtio_net", "virtio_blk", "virtio_scsi", "sd_mod"]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, **options).stdout


def kernel_packages():
    """Return the packages that hold the current kernel and its modules."""
    found, pending = [], [KERNEL_PACKAGE]
    while pending:
        depends = run("apt-cache", "depends", pending.pop(), text=True)
        pending += re.findall(r"Depends: (linux-(?:image|binary|modules)-\d\S+)", depends)
        found += [name for name in pending if name not in found]
    if not found:
        sys.exit(
            f"apt knows no {KERNEL_PACKAGE}; this test needs Debian on amd64, and 'apt-get update'"
        )
    return found


def unpack(packages, into):
    run("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", *packages, cwd=into)
    for package in into.glob("*.deb"):
        run("dpkg-deb", "--extract", package, into)


def modules_in_order(tree):
    """Return the drivers that are not built in, each after those that it needs."""
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in tree.rglob("*.ko*")}
    ordered = {}

    def add(name):
        if name in files and name not in ordered:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                add(needed.replace("-", "_"))
            ordered[name] = code

    for driver in DRIVERS:
        add(driver)
    return ordered


def build():
    with tempfile.TemporaryDirectory() as scratch:
        tree, root = Path(scratch, "tree"), Path(scratch, "root")
        for directory in (tree, root / "bin", root / "modules"):
            directory.mkdir(parents=True)
        unpack([*kernel_packages(), "busybox-static"], tree)
        busybox = shutil.copy(next(tree.rglob("bin/busybox")), root / "bin")
        for number, (name, code) in enumerate(modules_in_order(tree).items()):
            (root / f"modules/{number:02}-{name}.ko").write_bytes(code)
        Path(shutil.copy(Path(__file__).with_name("init"), root)).chmod(0o755)
        names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
        DIRECTORY.mkdir(parents=True, exist_ok=True)
        shutil.copy(next(tree.rglob("vmlinuz*")), KERNEL)
        INITRD.write_bytes(run(busybox, "cpio", "-o", "-H", "newc", input=names.encode(), cwd=root))


if __name__ == "__main__":
    build()
