"""Tells through inotify which paths may have changed, through any depth of symbolic links.

A path changes when any directory entry that is used in resolving it does. Each such entry is
watched, so a directory that appears or a link that is switched needs no case of its own.
"""

from __future__ import annotations

import os
import select
import time
from collections.abc import Iterable, Iterator

from inotify_simple import INotify, flags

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

# A key is a path below the directory. One that is empty or ends in "/" stands for a whole folder.
DIRECTORY = ""

_Entry = tuple[int, str]  # a watch descriptor, and a name in its directory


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
    """For one thread, except `wake` and `has_events`.

    Keys that the kernel will not watch are kept in `blind`.
    """

    def __init__(self, directory: str) -> None:
        self._directory = self._real_directory = directory
        self._keys: dict[int, dict[str, set[str]]] = {}
        self._entries: dict[str, tuple[_Entry, ...]] = {}
        self._last_writes: dict[_Entry, float] = {}
        self.blind: set[str] = set()
        self._wakeup = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._poller = select.poll()
        self._poller.register(self._wakeup, select.POLLIN)
        try:
            self._inotify = INotify()
            self._poller.register(self._inotify, select.POLLIN)
        except OSError:  # this user has used up fs.inotify.max_user_instances
            self._inotify = None

    def close(self) -> None:
        os.close(self._wakeup)
        if self._inotify:
            self._inotify.close()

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

    def follow(self, key: str, paths: Iterable[str]) -> None:
        """Report `key` whenever one of `paths` changes, in place of those given before."""
        prefix = os.path.join(self._directory, "")
        self._watch(
            key,
            (
                step
                for path in paths
                for step in _steps(self._real_directory, path.removeprefix(prefix))
            ),
        )

    def _watch(self, key: str, steps: Iterable[tuple[str, str, bool]]) -> None:
        entries = set()
        self.blind.discard(key)
        for directory, name, is_last in steps:
            try:
                if not self._inotify:
                    raise OSError
                watch = self._inotify.add_watch(directory, _CONTENTS if is_last else _ENTRIES)
            except (FileNotFoundError, NotADirectoryError):
                break  # the step before this one tells when that changes
            except OSError:
                self.blind.add(key)
                continue
            entries.add((watch, name))
            self._keys.setdefault(watch, {}).setdefault(name, set()).add(key)
        for entry in set(self._entries.pop(key, ())) - entries:
            self._release(key, *entry)
        if entries:
            self._entries[key] = tuple(entries)

    def _release(self, key: str, watch: int, name: str) -> None:
        names = self._keys[watch]
        names[name].discard(key)
        if not names[name]:
            del names[name]
        if not names:
            del self._keys[watch]
            try:
                self._inotify.rm_watch(watch)
            except OSError:
                return  # the watch went with its directory

    def wake(self) -> None:
        os.eventfd_write(self._wakeup, 1)

    def has_events(self) -> bool:
        """Return whether `changed` may have something to tell."""
        if not self._inotify:
            return True
        poller = select.poll()
        poller.register(self._inotify, select.POLLIN)
        return bool(poller.poll(0))

    def wait(self, timeout_s: float) -> None:
        if self._wakeup in dict(self._poller.poll(max(timeout_s, 0) * 1000)):
            os.eventfd_read(self._wakeup)

    def changed(self) -> set[str]:
        """Return the keys that were touched since last time."""
        keys, now = set(), time.monotonic()
        for watch, mask, _, name in self._inotify.read(0) if self._inotify else ():
            names = self._keys.get(watch, {})
            if mask & flags.Q_OVERFLOW:
                self._last_writes.clear()  # the end of a write may be among what was lost
                keys.add(DIRECTORY)
            elif not name:  # the watched directory itself: its mode changed, or it is gone
                keys.update(*names.values())
            elif name in names or _EVERY_NAME in names:
                keys.update(names.get(name, ()), (at + name for at in names.get(_EVERY_NAME, ())))
                if mask & flags.MODIFY:
                    self._last_writes[watch, name] = now
                elif not mask & flags.ATTRIB:
                    self._last_writes.pop((watch, name), None)
        self._last_writes = {
            entry: then
            for entry, then in self._last_writes.items()
            if now - then < WRITER_TIMEOUT_S
        }
        return keys

    def is_being_written(self, key: str) -> bool:
        """Return whether a file of `key` was written to, and has not been closed since."""
        return any(entry in self._last_writes for entry in self._entries.get(key, ()))
