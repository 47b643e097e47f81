"""Unpacks a config drive with libarchive or mtools, since mounting one needs kernel support."""

import subprocess


def unpack(image, directory):
    """Return the files, by path, that are now in `directory`."""
    directory.mkdir(parents=True)
    with open(image, "rb") as file:
        file.seek(32769)
        is_iso = file.read(5) == b"CD001"
    subprocess.run(
        ["bsdtar", "-xf", image, "-C", directory]
        if is_iso
        else ["mcopy", "-s", "-i", image, "::*", directory],
        check=True,
    )
    return {
        str(path.relative_to(directory)): path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file()
    }
