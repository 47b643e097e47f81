"""Write an instance's metadata as a config drive, for a guest that has no network at boot.

Attach the image as a CD-ROM or a read-only disk. It is a snapshot, and cloud-init prefers it to
the metadata service. It holds the user data, so a new image is readable by its owner alone.
"""

from __future__ import annotations

import argparse
import os
import stat
from pathlib import Path

from ovn_metadata.cmd import arguments, instance_lookup, output
from ovn_metadata.config import reading
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.views import config_drive
from ovn_metadata.system import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = arguments.adder(parser)
    add("instance INSTANCE", "an id or a name")
    add("out OUT", "the image file to write or replace", type=str)
    what = "vfat needs dosfstools and mtools (default: iso9660)"
    add("--filesystem", what, choices=list(config_drive.BUILDERS), default="iso9660")
    add("--force", "replace OUT even if it is not a config drive")
    output.add_format(parser)


def run(args: argparse.Namespace) -> int:
    instance = instance_lookup.find(reading.load(args.config_flags), args.instance)
    path = Path(os.path.realpath(args.out))
    old = path.stat() if path.exists() else None
    if not path.parent.is_dir():
        raise InputError(f"cannot write {args.out}: there is no directory {path.parent}")
    if old and not path.is_file():
        raise InputError(f"{args.out} is not a regular file; name an image file")
    if old and instance.file and path.samefile(instance.file):
        raise InputError(f"{args.out} is the instance's own file; name an image file")
    if old and not (args.force or config_drive.is_replaceable(path)):
        advice = "name a new file, or give --force"
        raise InputError(f"{args.out} exists, and is not a config drive; {advice}")
    image = config_drive.BUILDERS[args.filesystem](config_drive.contents(instance))
    try:  # whoever could read the old image, such as QEMU, still can
        files.replace(path, image, stat.S_IMODE(old.st_mode) if old else 0o600, durable=True)
        if old and not os.geteuid():
            os.chown(path, old.st_uid, old.st_gid)
    except OSError as error:
        raise Error(f"cannot write {args.out}: {error.strerror}") from None
    data = {"instance": instance.id, "path": str(path), "label": config_drive.LABEL}
    text = f"wrote the {args.filesystem} config drive of {instance.name} to {args.out}"
    output.report(args, {**data, "filesystem": args.filesystem, "bytes": len(image)}, text)
    return 0
