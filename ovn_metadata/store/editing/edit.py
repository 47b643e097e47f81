"""A command's change to one instance file: under a lock, checked first, and written atomically."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ovn_metadata.config import Config
from ovn_metadata.errors import Error, InputError
from ovn_metadata.store.directory import catalog, search
from ovn_metadata.store.editing import access
from ovn_metadata.store.editing.draft import Draft
from ovn_metadata.store.editing.draft import Path as DraftPath
from ovn_metadata.store.editing.rendering import flow
from ovn_metadata.store.format import document, encoding, instance_file, merging
from ovn_metadata.store.format.document import Fault
from ovn_metadata.store.instance import Disk, Instance, Nic
from ovn_metadata.system import files

LOCK_TIMEOUT_S = 60

# The other two endings are those of release 1.
_LEFTOVER = re.compile(rf"\.\.?[0-9a-f]{{16}}({re.escape(files.STAGED_SUFFIX)}|\.\w{{8}}|)")


@contextlib.contextmanager
def locked(config: Config) -> Iterator[None]:
    """Keep other commands out of the instance directory, which is made if it is missing."""
    directory = config.instance_dir
    try:
        access.make_directory(directory, config.state)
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
        _remove_leftovers(directory)
        yield
    finally:
        os.close(descriptor)


def _remove_leftovers(directory: Path) -> None:
    """Remove the copies that killed edits left, also beside the targets of symbolic links."""
    folders = {directory, directory / instance_file.PROFILES}
    links = (path for folder in folders for path in folder.glob("*") if path.is_symlink())
    for folder in folders | {Path(os.path.realpath(link)).parent for link in links}:
        for path in folder.glob(".*"):
            if _LEFTOVER.fullmatch(path.name):
                with contextlib.suppress(OSError):
                    path.unlink()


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
    """A change to an instance file or a profile. Hold `locked` from its start until `save`."""

    def __init__(self, path: str, new_text: str | None = None, role: str = "instance") -> None:
        """Start from the file at `path`, or from `new_text` if it is to be created."""
        self.path, self.is_new, self._role = path, new_text is not None, role
        self._saved = self._read() if new_text is None else new_text.encode()
        self._original = encoding.text_of(self._saved, path)
        self.before = self._parse(self._original)
        self.draft = Draft(self._original, is_json=instance_file.is_json(path))

    def _parse(self, text: str) -> Instance:
        return merging.merge([instance_file.layer(text, self.path, self._role)], self.path)

    def _read(self) -> bytes:
        return encoding.read_bytes(self.path, instance_file.MAX_FILE_BYTES)

    @property
    def is_changed(self) -> bool:
        return self.is_new or self.draft.text != self._original

    @property
    def outcome(self) -> str:
        return "created" if self.is_new else "updated" if self.is_changed else "unchanged"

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
            after = self._parse(self.draft.text)
        except InputError as error:
            raise InputError(f"{error}; nothing was changed") from None
        if len(encoding.encode_like(self._saved, self.draft.text)) > instance_file.MAX_FILE_BYTES:
            raise InputError(f"{self.path}: would grow past the limit of its size")
        new = set(catalog.claims(after)) - set([] if self.is_new else catalog.claims(self.before))
        if new:
            others = search.mentioning(Path(self.path).parent, *(name for _, name in new))
            for claim in sorted(new):
                for rival in others.claimants(claim):
                    raise InputError(
                        f"{self.path} cannot take the {claim[0]} {claim[1]}, "
                        f"which {rival} has; nothing was changed"
                    )
        return after

    def save(self, config: Config) -> Instance:
        """Write the file if it has changed, and return what it now says by itself."""
        after = self.result()
        if self.is_changed:
            if not self.is_new and self._read() != self._saved:
                raise Error(f"{self.path}: was changed by another program meanwhile; try again")
            content = encoding.encode_like(self._saved, self.draft.text)
            try:
                access.make_directory(Path(self.path).parent, config.state)
                access.write(Path(os.path.realpath(self.path)), content, config.state)
            except OSError as error:
                raise Error(f"{self.path}: cannot be written: {error.strerror}") from None
        return after
