"""A command's change to one instance file: under a lock, checked first, and written atomically."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.directory import catalog, search
from ovn_metadata.store.editing.draft import Draft
from ovn_metadata.store.editing.draft import Path as DraftPath
from ovn_metadata.store.editing.rendering import flow
from ovn_metadata.store.format import document, encoding, instance_file
from ovn_metadata.store.format.document import Fault
from ovn_metadata.store.instance import Disk, Instance, Nic
from ovn_metadata.system import files

LOCK_TIMEOUT_S = 60


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keep other commands out. The lock is on the directory, as files are replaced."""
    try:
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise InputError(encoding.unreadable(str(directory), error)) from None
    try:
        deadline = time.monotonic() + LOCK_TIMEOUT_S
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise Error(
                    f"{directory}: locked by another process for {LOCK_TIMEOUT_S} s; "
                    "'lslocks' shows which"
                )
            time.sleep(0.02)
        yield
    finally:
        os.close(descriptor)


def create_directory(path: Path) -> None:
    """Make it readable by the proxy's user, whatever the caller's umask is."""
    if not path.exists():
        create_directory(path.parent)
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            path.chmod(0o755)


def device_from(type: str, fields: dict[str, Any]) -> Nic | Disk:
    """Return the device that these keys of an instance file describe."""
    kind = instance_file.NIC if type == "nic" else instance_file.DISK
    try:
        text = flow(fields, as_json=True).encode().decode()
        device: Nic | Disk = kind.read(document.parse(text, is_json=True), type)
    except Fault as fault:
        raise InputError(str(fault)) from None
    except UnicodeError:
        raise InputError("an argument is not UTF-8 text") from None
    return device


class Edit:
    """Hold `locked` from before this is made until after `save`."""

    def __init__(self, path: str, new_text: str | None = None) -> None:
        """Start from the file at `path`, or from `new_text` if it is to be created."""
        self.path, self.is_new = path, new_text is not None
        self._saved = self._read() if new_text is None else new_text.encode()
        self._original = encoding.text_of(self._saved, path)
        self.before = instance_file.parse(self._original, path)
        self.draft = Draft(self._original, is_json=instance_file.is_json(path))

    def _read(self) -> bytes:
        return encoding.read_bytes(self.path, instance_file.MAX_FILE_BYTES)

    @property
    def is_changed(self) -> bool:
        return self.is_new or self.draft.text != self._original

    @contextlib.contextmanager
    def changing(self) -> Iterator[Draft]:
        try:
            yield self.draft
        except Fault as fault:
            raise InputError(f"{self.path}:{fault.line}: {fault}") from None

    def place_of(self, key: str, index: int) -> DraftPath:
        """Return where the device with this index in `nics` or `disks` stands in the draft."""
        listed = self.draft.data[key]
        if not isinstance(listed, list):
            return (key,)
        return key, [place for place, item in enumerate(listed) if item is not None][index]

    def result(self) -> Instance:
        """Return the instance as it will be, or raise InputError if it would not be served."""
        try:
            after = instance_file.parse(self.draft.text, self.path)
        except InputError as error:
            raise InputError(f"{error}; nothing was changed") from None
        if len(encoding.encode_like(self._saved, self.draft.text)) > instance_file.MAX_FILE_BYTES:
            raise InputError(f"{self.path}: would grow past the limit of its size")
        new = set(catalog.claims(after)) - set(catalog.claims(self.before))
        if new:
            others = search.mentioning(Path(self.path).parent, *(name for _, name in new))
            for claim in sorted(new):
                for rival in others.claimants(claim):
                    raise InputError(
                        f"{self.path} cannot take the {claim[0]} {claim[1]}, "
                        f"which {rival} has; nothing was changed"
                    )
        return after

    def save(self) -> Instance:
        after = self.result()
        if self.is_changed:
            if not self.is_new and self._read() != self._saved:
                raise Error(f"{self.path}: was changed by another program meanwhile; try again")
            content = encoding.encode_like(self._saved, self.draft.text)
            try:
                _write(Path(os.path.realpath(self.path)), content)
            except OSError as error:
                raise Error(f"{self.path}: cannot be written: {error.strerror}") from None
        return after


def _write(path: Path, content: bytes) -> None:
    """Replace a file, keeping who may read it. A new one takes after its directory."""
    is_new = not path.exists()
    like = (path.parent if is_new else path).stat()
    staged = path.with_name(f".{os.urandom(8).hex()}")
    try:
        files.replace(staged, content, 0o600, durable=True)
        _give(staged, like, is_new=is_new)
        if is_new:
            staged.chmod(like.st_mode & 0o664)
        else:
            shutil.copystat(path, staged)  # with ACLs and security labels
            staged.touch()
        staged.replace(path)
    finally:
        staged.unlink(missing_ok=True)


def _give(path: Path, like: os.stat_result, *, is_new: bool) -> None:
    """Copy the owner and group. Only root may give a file away; others keep what they can."""
    for owner in [-1, like.st_uid]:
        with contextlib.suppress(OSError):
            os.chown(path, owner, like.st_gid)
    got = path.stat()
    is_kept = (
        got.st_gid == like.st_gid if like.st_mode & stat.S_IRGRP else got.st_uid == like.st_uid
    )
    if not (is_new or is_kept or like.st_mode & stat.S_IROTH):
        raise PermissionError(0, "its owner and group cannot be kept; run this as root")
