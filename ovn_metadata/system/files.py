"""Replaces a file so that no reader ever sees half of it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

STAGED_SUFFIX = ".ovn-metadata-new"  # of the hidden file that a killed writer leaves


def replace(
    path: Path,
    content: bytes,
    mode: int | Callable[[Path], object] = 0o644,
    *,
    durable: bool = False,
) -> None:
    """Put `content` at `path` atomically; if `durable`, also on disk before returning.

    `mode` may be a function that sets the access to the new file before it takes its place.
    A relative path is never resolved, since the proxy cannot walk to its own directory.
    """
    staged = path.with_name(f".{os.urandom(8).hex()}{STAGED_SUFFIX}")
    descriptor = os.open(staged, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            if callable(mode):
                mode(staged)
            else:
                os.fchmod(descriptor, mode)
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(staged, path)
    except BaseException:
        with contextlib.suppress(OSError):
            staged.unlink()
        raise
    if durable:
        descriptor = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
