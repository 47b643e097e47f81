"""Tells through inotify which paths may have changed, through any depth of symbolic links.

A path changes when any directory entry that is used in resolving it does. Each such entry is
watched, so a directory that appears or a link that is switched needs no case of its own.
"""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Iterable, Iterator

from inotify_simple import INotify, flags

from ovn_metadata.guest_table import is_readable
from ovn_metadata.store.directory.catalog import Index

# A writer that keeps a file open and silent for this long is taken to have finished.
WRITER_TIMEOUT_S = 30
_MAX_LINKS = 40  # as in the kernel

_ENTRIES = (
    flags.CREATE
    | flags.DELETE
    | flags.MOVED_FROM
    | flags.MOVED_TO
    | flags.ATTRIB
    | flags.ONLYDIR
    | flags.EXCL_UNLINK
    | flags.MASK_ADD
)
_CONTENTS = _ENTRIES | flags.MODIFY | flags.CLOSE_WRITE
_EVERY_NAME = "/"

# A key is a file's path below the directory, or the whole path of a file that one of those names.
# One that is empty or ends in "/" stands for a folder.
DIRECTORY = ""

_Entry = tuple[int, str]  # a watch descriptor, and a name in its directory, or "" for itself


def _steps(directory: str, path: str) -> Iterator[tuple[str, str, bool]]:
    """Yield each directory and name on the way to `path`, and whether it is the last.

    A step is yielded before it is examined, so that it can be watched first.
    """
    pending, links = path.split("/")[::-1], 0
    directory = "/" if path.startswith("/") else directory
    while pending and links < _MAX_LINKS:
        name = pending.pop()
        if name == "..":
            directory = os.path.dirname(directory)
        elif name not in ("", "."):
            yield directory, name, not pending
            try:
                target = os.readlink(os.path.join(directory, name))
            except FileNotFoundError:
                return
            except OSError:
                directory = os.path.join(directory, name)
                continue
            links += 1
            pending += target.split("/")[::-1]
            directory = "/" if target.startswith("/") else directory


class Watches:
    """The inotify watches of one directory. For one thread, except `has_events`."""

    def __init__(self, directory: str) -> None:
        self.unwatched: set[str] = set()  # keys that the kernel refuses to watch
        self._directory = self._real_directory = directory
        self._keys = Index()  # by entry
        self._entries: dict[str, tuple[_Entry, ...]] = {}
        self._written_at: dict[str, float] = {}  # keys whose file is still open
        try:
            self._inotify = INotify()
        except OSError:  # this user has used up fs.inotify.max_user_instances
            self._inotify = None
        self.descriptors = [self._inotify.fileno()] if self._inotify else []

    def follow_folder(self, key: str) -> None:
        """Report `key` when the folder is replaced, and the key of each entry that changes."""
        path = os.path.join(self._directory, key)

        def steps() -> Iterator[tuple[str, str, bool]]:
            # Writes to the directory's neighbours, such as logs, are of no interest.
            for directory, name, _ in _steps("/", path):
                yield directory, name, False
            self._real_directory = os.path.realpath(self._directory)
            yield os.path.realpath(path), _EVERY_NAME, True

        self._watch(key, steps())

    def follow(self, key: str) -> None:
        """Report `key` whenever what it leads to changes."""
        below = key.removeprefix(os.path.join(self._directory, ""))
        self._watch(key, _steps(self._real_directory, below))

    def unfollow(self, key: str) -> None:
        self._watch(key, ())

    def _watch(self, key: str, steps: Iterable[tuple[str, str, bool]]) -> None:
        entries: set[_Entry] = set()
        self.unwatched.discard(key)
        for directory, name, is_last in steps:
            try:
                if not self._inotify:
                    raise OSError
                watch = self._inotify.add_watch(directory, _CONTENTS if is_last else _ENTRIES)
            except (FileNotFoundError, NotADirectoryError):
                break  # the step before this one tells when that changes
            except OSError:
                self.unwatched.add(key)
                continue
            entries |= {(watch, name), (watch, "")}
        before = self._entries.pop(key, ())
        self._keys.move(key, before, entries)
        if entries:
            self._entries[key] = tuple(entries)
        for watch, name in before:
            if not name and (watch, name) not in self._keys:
                with contextlib.suppress(OSError):  # the watch went with its directory
                    self._inotify.rm_watch(watch)

    def has_events(self) -> bool:
        return any(map(is_readable, self.descriptors))

    def changed(self) -> set[str]:
        """Return the keys that were touched since last time."""
        keys: set[str] = set()
        for watch, mask, _, name in self._inotify.read(0):
            if mask & flags.Q_OVERFLOW:
                self._written_at.clear()  # the end of a write may be among what was lost
                keys.add(DIRECTORY)
            folders = self._keys.having((watch, _EVERY_NAME))
            for key in [*self._keys.having((watch, name)), *(at + name for at in folders)]:
                keys.add(key)
                if mask & flags.MODIFY:
                    self._written_at[key] = time.monotonic()
                elif not mask & flags.ATTRIB:
                    self._written_at.pop(key, None)
        return keys

    def is_being_written(self, key: str) -> bool:
        """Return whether a file of `key` was written to, and has not been closed since."""
        return time.monotonic() < self._written_at.get(key, -math.inf) + WRITER_TIMEOUT_S
