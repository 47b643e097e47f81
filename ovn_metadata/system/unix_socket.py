"""UNIX sockets at paths of any length; an address itself holds only 107 bytes."""

from __future__ import annotations

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def _short_name(path: Path) -> Iterator[str]:
    directory = os.open(path.parent, os.O_PATH | os.O_DIRECTORY)
    try:
        yield str(path) if len(bytes(path)) < 100 else f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def listen(path: Path, mode: int, backlog: int = 128) -> socket.socket:
    """Listen at `path`. It replaces an earlier socket at once, so that nobody is refused."""
    temporary = path.with_name(f".{path.name}")
    temporary.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    with contextlib.ExitStack() as on_failure, _short_name(temporary) as name:
        on_failure.enter_context(listener)
        listener.bind(name)
        temporary.chmod(mode)
        listener.listen(backlog)
        temporary.replace(path)
        on_failure.pop_all()
    return listener


def connect(path: Path, timeout_s: float) -> socket.socket:
    client = socket.socket(socket.AF_UNIX)
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(client)
        client.settimeout(timeout_s)
        with _short_name(path) as name:
            client.connect(name)
        on_failure.pop_all()
    return client
