"""The passwords that guests post: one file for each instance, written once."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from pathlib import Path

from ovn_metadata.errors import Error

FORMAT = 1
MAX_PASSWORD_BYTES = 1020  # Nova's limit


class Passwords:
    """Safe among threads and processes. `directory` may be relative, and is never resolved."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _path(self, instance: str) -> Path:
        return self._directory / f"{instance}.json"  # an instance file's id is safe in a path

    def get(self, instance: str) -> bytes:
        path = self._path(instance)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] == FORMAT:
                return base64.b64decode(stored["password_base64"], validate=True)
        except FileNotFoundError:
            return b""
        except (ValueError, KeyError, TypeError):
            pass
        raise Error(f"{path}: not a password file of format {FORMAT}; remove it to start afresh")

    def add(self, instance: str, password: bytes) -> bool:
        """Store a password durably, unless there is one. Return whether it was stored."""
        content = {"format": FORMAT, "password_base64": base64.b64encode(password).decode()}
        staged = self._directory / f".{os.urandom(8).hex()}"
        try:
            # Not files.replace, whose temporary path is absolute: the proxy cannot walk that.
            with open(staged, "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(json.dumps(content).encode())
                file.flush()
                os.fsync(file.fileno())
            os.link(staged, self._path(instance))  # unlike a rename, this fails if it is there
        except FileExistsError:
            return False
        finally:
            with contextlib.suppress(OSError):
                staged.unlink()
        descriptor = os.open(self._directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
        return True
