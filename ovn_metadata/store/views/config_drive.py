"""An instance's metadata as a config drive: a small file system with the label config-2."""

from __future__ import annotations

import io
import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

import pycdlib

from ovn_metadata.errors import HostError
from ovn_metadata.store.instance import Instance
from ovn_metadata.store.views import trees
from ovn_metadata.system import programs

LABEL = "config-2"

_EC2_VERSIONS = ("2009-04-04", "latest")  # Nova leaves the older ones out
_VFAT_KIB = 64 << 10  # Nova's size
_LABELS = [  # the offset and size of a label, and what marks its file system
    (0x8028, 32, 0x8001, b"CD001"),
    (43, 11, 54, b"FAT"),  # FAT12 and FAT16
    (71, 11, 82, b"FAT32"),
]


def is_replaceable(path: Path) -> bool:
    """Return whether a file is empty, as mktemp leaves it, or a file system with our label."""
    with open(path, "rb") as file:
        head = file.read(0x8800)
    return not head or any(
        head.startswith(mark, mark_at) and head[at : at + size].strip().lower() == LABEL.encode()
        for at, size, mark_at, mark in _LABELS
        if head.startswith(b"FAT", mark_at) or not any(head[:512])  # not a disk that holds an ISO
    )


def contents(instance: Instance) -> dict[str, bytes]:
    """Return the drive's files by path."""
    files = {
        f"openstack/{version}/{name}": body
        for version in trees.OPENSTACK_VERSIONS
        for name, body in trees.openstack_files(instance, version).items()
    }
    for version in _EC2_VERSIONS:
        tree = trees.ec2_tree(instance, version)
        files[f"ec2/{version}/meta-data.json"] = json.dumps(tree["meta-data"]).encode()
        if "user-data" in tree:
            files[f"ec2/{version}/user-data"] = tree["user-data"]
    return files


def iso9660(files: Mapping[str, bytes]) -> bytes:
    """Return an image with the real names twice: Rock Ridge for Unix, Joliet for Windows."""
    iso = pycdlib.PyCdlib()
    iso.new(interchange_level=3, joliet=3, rock_ridge="1.09", vol_ident=LABEL)
    for directory in sorted({at for path in files for at in PurePosixPath(path).parents[:-1]}):
        iso.add_directory(_plain_name(directory), directory.name, f"/{directory}")
    for name, body in files.items():
        path = PurePosixPath(name)
        plain = f"{_plain_name(path.with_suffix(''))}.{path.suffix[1:].upper()};1"
        iso.add_fp(io.BytesIO(body), len(body), plain, path.name, f"/{path}")
    image = io.BytesIO()
    iso.write_fp(image)
    iso.close()
    return image.getvalue()


def _plain_name(path: PurePosixPath) -> str:
    return re.sub(r"[^A-Z0-9/]", "_", f"/{path}".upper())


def vfat(files: Mapping[str, bytes]) -> bytes:
    """Return an image made without mounting it, and so without root."""
    needed_kib = sum(map(len, files.values())) // 1000 + (8 << 10)  # with tables and slack
    with tempfile.TemporaryDirectory(prefix="config-drive-") as directory:
        image, root = Path(directory, "image"), Path(directory, "root")
        for name, body in files.items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(body)
        size_kib = str(max(_VFAT_KIB, needed_kib))
        try:
            programs.run("mkfs.vfat", "-n", LABEL, "-C", str(image), size_kib)
            programs.run("mcopy", "-sQ", "-i", str(image), *map(str, sorted(root.iterdir())), "::")
        except HostError as error:
            raise HostError(f"{error} (a vfat drive needs dosfstools and mtools)") from None
        return image.read_bytes()


BUILDERS = {"iso9660": iso9660, "vfat": vfat}
