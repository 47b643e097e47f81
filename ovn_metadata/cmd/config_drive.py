"""Write an instance's metadata as a config drive, for a guest that has no network at boot.

Attach the image as a CD-ROM or a read-only disk. It is a snapshot, and cloud-init prefers it to
the metadata service. It holds the user data, so a new image is readable by its owner alone.
"""

from __future__ import annotations

import argparse
import os
import stat
from pathlib import Path

from ovn_metadata.cmd import instance_lookup, output
from ovn_metadata.config import reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.views import config_drive
from ovn_metadata.system import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("instance", metavar="INSTANCE", help="an id or a name")
    parser.add_argument("out", metavar="OUT", help="the image file to write or replace")
    parser.add_argument(
        "--filesystem",
        choices=list(config_drive.BUILDERS),
        default="iso9660",
        help="vfat needs dosfstools and mtools (default: iso9660)",
    )
    parser.add_argument(
        "--force", action="store_true", help="replace OUT even if it is not a config drive"
    )
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    config = reading.load(args.config_flags)
    instance = instance_lookup.find(config, instance_lookup.typed(args.instance))
    path = Path(os.path.realpath(args.out))
    if not path.parent.is_dir():
        raise InputError(f"cannot write {args.out}: there is no directory {path.parent}")
    if path.exists() and not path.is_file():
        raise InputError(f"{args.out} is not a regular file; name an image file")
    if path.exists() and instance.file and path.samefile(instance.file):
        raise InputError(f"{args.out} is the instance's own file; name an image file")
    if path.exists() and not (args.force or config_drive.is_replaceable(path)):
        raise InputError(
            f"{args.out} exists, and is not a config drive; name a new file, or give --force"
        )
    image = config_drive.BUILDERS[args.filesystem](config_drive.contents(instance))
    try:
        _replace(path, image)
    except OSError as error:
        raise Error(f"cannot write {args.out}: {error.strerror}") from None
    output.report(
        args,
        {
            "instance": instance.id,
            "path": str(path),
            "label": config_drive.LABEL,
            "filesystem": args.filesystem,
            "bytes": len(image),
        },
        f"wrote the {args.filesystem} config drive of {instance.name} to {args.out}",
    )
    return 0


def _replace(path: Path, image: bytes) -> None:
    """Replace the image, so that whoever could read the old one, such as QEMU, still can."""
    old = path.stat() if path.exists() else None
    files.replace(path, image, stat.S_IMODE(old.st_mode) if old else 0o600, durable=True)
    if old and not os.geteuid():
        os.chown(path, old.st_uid, old.st_gid)
