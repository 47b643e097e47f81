"""What guests post, a password or a boot report: one file for each instance, written once."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ovn_metadata.errors import Error
from ovn_metadata.store.instance import Instance

FORMAT = 1
MAX_PASSWORD_BYTES = 1020  # Nova's limit

T = TypeVar("T")


class Boot(NamedTuple):
    time: str
    address: str  # that the request came from; may be empty
    host_keys: list[str]  # each a type and base64


class _Records:
    """Safe among threads and processes. `directory` may be relative, and is never resolved."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def path(self, instance: str) -> Path:
        return self._directory / f"{instance}.json"  # an instance file's id is safe in a path

    def domains(self) -> dict[str, str]:
        """Return the name of the domain that posted each record, or "", by instance id."""
        found = {}
        for path in self._directory.glob("*.json"):
            found[path.stem] = ""
            with contextlib.suppress(Error, OSError):
                found[path.stem] = self._get(path.stem, "", lambda at: str(at["domain"])) or ""
        return found

    def _get(self, instance: str, what: str, convert: Callable[[Any], T]) -> T | None:
        path = self.path(instance)
        try:
            stored = json.loads(path.read_bytes())
            if stored["format"] == FORMAT:
                return convert(stored)
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            pass
        raise Error(f"{path}: not a {what} of format {FORMAT}; remove it to start afresh")

    def _add(self, instance: Instance, content: dict[str, Any]) -> bool:
        """Store a record durably, unless there is one. Return whether it was stored."""
        if instance.domain_id:  # by which it is found once that domain is gone
            content["domain"] = instance.domain
        staged = self._directory / f".{os.urandom(8).hex()}"
        try:
            # Not files.replace, whose temporary path is absolute: the proxy cannot walk that.
            with open(staged, "xb") as file:
                os.fchmod(file.fileno(), 0o644)
                file.write(json.dumps({"format": FORMAT, **content}).encode())
                file.flush()
                os.fsync(file.fileno())
            os.link(staged, self.path(instance.id))  # unlike a rename, this fails if it is there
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


class Passwords(_Records):
    def get(self, instance: str) -> bytes:
        def convert(stored: Any) -> bytes:
            return base64.b64decode(stored["password_base64"], validate=True)

        return self._get(instance, "password file", convert) or b""

    def add(self, instance: Instance, password: bytes) -> bool:
        return self._add(instance, {"password_base64": base64.b64encode(password).decode()})


class Boots(_Records):
    def get(self, instance: str) -> Boot | None:
        return self._get(instance, "boot report", lambda at: Boot(*(at[k] for k in Boot._fields)))

    def add(self, instance: Instance, boot: Boot) -> bool:
        return self._add(instance, boot._asdict())
