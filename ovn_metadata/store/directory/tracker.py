"""Keeps an assembly up to date with the files of a directory.

A file that is new or may have changed enters the backlog. It is first skimmed, which tells whom it
may concern, and then parsed: at once if somebody waits for it, and otherwise when its turn comes.
All this is done in short passes, so no guest waits for files that are not its own.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping

from ovn_metadata.store.directory import reading
from ovn_metadata.store.directory.assembly import Assembly
from ovn_metadata.store.directory.reading import ANYBODY, Reading
from ovn_metadata.store.directory.watches import DIRECTORY, Watches
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Domain, Instance
from ovn_metadata.system import conditions, watcher

LOG = logging.getLogger(__name__)

SAVE_GRACE_S = 0.2  # editors and deploy tools remove a file and then write it anew
POLL_S = 0.5  # for what inotify refuses to watch
SWEEP_S = 30  # for what it cannot see: a new mount, or another host's writes to a shared one
BATCH_S = 0.02  # of skimming and of parsing, in one pass
PAUSE_S = 0.01  # between passes that nobody waits for, so that other threads get the interpreter
HUNG_AFTER_S = 3
MAX_LOGGED = 100  # problems and warnings, at one change

_FOLDERS = (DIRECTORY, PROFILES)


class Tracker:
    """The files' side of an `InstanceDirectory`. `lock` is never held during I/O."""

    def __init__(self, prefix: str) -> None:
        self.lock = threading.Condition()
        self.assembly = Assembly(prefix)
        self.backlog: dict[str, bytes] = {}  # each name with its skim
        self.is_starting = False  # the files that were there at the start are not all parsed
        # Called before inotify's events are taken, and before a changed instance can be seen.
        self.on_change: Callable[[], object] = lambda: None
        self.subscribers: list[Callable[[list[Instance]], object]] = []
        self.changed_at = -math.inf  # when an instance last changed, by `time.monotonic`
        self._prefix = prefix
        self._reader = reading.Reader(prefix)
        self._task: watcher.Task | None = None
        self._asked: set[str] = set()  # keys to look at
        self._unskimmed: set[str] = set()
        self._wanted: set[str] = set()  # to be parsed first
        self._postponed: dict[str, float] = {}  # until when
        self._had_grace: set[str] = set()  # were postponed, and have not changed since
        self._absent: set[bytes] = set()  # needles that no skim has
        self._followed: set[str] = set()  # named files
        self._logged: set[str] = set()
        self._is_listed = True
        self._passes = 0  # odd during one
        self._began_at, self._swept_at = math.inf, -math.inf

    @functools.cached_property
    def watches(self) -> Watches:
        return Watches(self._prefix)

    def load(self, names: Iterable[str]) -> None:
        """Read these files in the caller's thread."""
        while True:
            self.commit({name: self._read(name) for name in names})
            if not (names := list(self.backlog)):
                return

    def start(self) -> None:
        self.is_starting, self._is_listed = True, False
        self._task = watcher.Task(self._make_pass)
        for descriptor in self.watches.descriptors:
            self._task.follow(descriptor)
        self._task.wake()

    def close(self) -> None:
        with self.lock:
            task, self._task = self._task, None
            if task:
                task.close()
                self.lock.wait_for(lambda: self._passes % 2 == 0)
                self.watches.close()

    @property
    def is_following(self) -> bool:
        return self._task is not None

    @property
    def is_settled(self) -> bool:
        """Whether every file that a look-up has waited for is read."""
        with self.lock:
            is_skimmed = self._is_listed and not self._unskimmed
            return is_skimmed and self._wanted <= self._postponed.keys()

    def hang(self) -> str:
        """Return a message if the file system has held up the present pass, and else ""."""
        if time.monotonic() < self._began_at + HUNG_AFTER_S:
            return ""
        conditions.set("instance_directory", problem := f"{self._prefix} does not answer")
        return problem

    def catch_up(self, timeout_s: float) -> None:
        """Wait until every change that inotify has queued is in the backlog, or beyond."""
        # Not under the lock, where a system call has all requests queue. And before `_passes`:
        # events that are gone by now were taken by a pass that has begun.
        has_events = self._task and self.watches.has_events()
        with self.lock:
            if self._task and (has_events or self._passes % 2) and not self.hang():
                awaited = self._passes + self._passes % 2 + (2 if has_events else 0)
                self._task.wake()
                self.lock.wait_for(lambda: self._passes >= awaited, timeout_s)

    def ask(self, keys: Iterable[str]) -> None:
        """Have files read again that changed without an event. Hold the lock."""
        self._asked.update(keys)
        if self._task:
            self._task.wake()

    def awaits(self, names: Iterable[str]) -> bool:
        """Return whether one of these is in the backlog, and put those first. Hold the lock."""
        found = self.backlog.keys() & names
        if self._task and found - self._wanted:
            self._wanted |= found
            self._task.wake()
        return bool(found)

    def may_name(self, words: Iterable[str]) -> bool:
        """Like `awaits`, for the files that may hold one of these ids, names, ports or MACs."""
        if not self._is_listed or self._unskimmed:
            return True
        names = []
        for needle in set(map(reading.needle, words)) - self._absent if self.backlog else ():
            found = [name for name, at in self.backlog.items() if needle in at or at is ANYBODY]
            names += found
            self._absent.update([] if found else [needle])
        return self.awaits(names)

    def commit(
        self,
        readings: Mapping[str, Reading | None],
        domains: Mapping[str, Domain | None] | None = None,
    ) -> None:
        """Apply files or domains, log what is newly wrong, and tell the subscribers."""
        with self.lock:
            changed, outdated = self.assembly.update(readings, domains)
            if changed:
                self.changed_at = time.monotonic()
                self.on_change()
            for name in readings:
                self.backlog.pop(name, None)
            self._wanted.difference_update(readings)
            self.backlog.update(dict.fromkeys(outdated - self.backlog.keys(), b""))
            self.is_starting &= bool(self.backlog) or not self._is_listed
            is_done = self._task and len(self.backlog) <= len(self._postponed)
            lines = [*self.assembly.problems(), *self.assembly.warnings()] if is_done else []
            unlogged = [line for line in lines if line not in self._logged]
            self._logged = set(lines) if is_done else self._logged
            self.lock.notify_all()
        for line in unlogged[:MAX_LOGGED]:
            LOG.warning("%s", line)
        if len(unlogged) > MAX_LOGGED:
            LOG.warning("%d more; see 'ovn-metadata instance validate'", len(unlogged) - MAX_LOGGED)
        for callback in self.subscribers:
            callback(changed)

    def changed_names(self) -> set[str]:
        """List the directory, and return the files that are new, changed or gone."""
        names, problem = [], ""
        for folder in _FOLDERS:
            try:
                names += [folder + name for name in os.listdir(self._prefix + folder)]
            except FileNotFoundError:
                pass
            except OSError as error:
                if folder == DIRECTORY:
                    problem = encoding.unreadable(os.path.dirname(self._prefix), error)
                    break
                if not isinstance(error, NotADirectoryError):
                    names.append(f"{PROFILES}default.yaml")  # may be there, and fails as this did
        self.assembly.listing_problem, known = problem, self.assembly.readings
        changed = {name for name, each in known.items() if not each.is_current()}
        return changed | self.assembly.unopened() | (set(filter(_is_read, names)) - known.keys())

    def _read(self, name: str) -> Reading | None:
        return self._reader.read(name, self.assembly.readings.get(name))

    def _make_pass(self) -> float | None:
        with self.lock:
            if not self._task:
                return None
            self._passes, self._began_at = self._passes + 1, time.monotonic()
            keys, self._asked = self._asked, set()
        try:
            return self._advance(keys)
        except Exception:
            LOG.exception("failed to follow %s; trying again", self._prefix)
            self._swept_at = -math.inf
            return POLL_S
        finally:
            with self.lock:
                self._passes, self._began_at = self._passes + 1, math.inf
                conditions.clear("instance_directory")
                self.lock.notify_all()

    def _advance(self, keys: set[str]) -> float:
        """Do one pass's work, and return the seconds until the next is due."""
        if time.monotonic() >= self._sweep_at:
            keys.add(DIRECTORY)
        before = self._is_listed, self.assembly.listing_problem
        self._enqueue(keys)
        has_skimmed = self._skim()
        readings = {} if self._unskimmed else self._parse()
        is_listed_anew = before != (self._is_listed, self.assembly.listing_problem)
        if readings or is_listed_anew or (has_skimmed and not self._unskimmed):
            self.commit(readings)
            for path in self._followed - self.assembly.users.keys():
                self._followed.remove(path)
                self.watches.unfollow(path)
                self._reader.forget(path)
        if not self.is_settled:
            return 0
        if len(self.backlog) > len(self._postponed):
            return PAUSE_S
        return min([self._sweep_at, *self._postponed.values()]) - time.monotonic()

    @property
    def _sweep_at(self) -> float:
        return self._swept_at + (POLL_S if self.watches.unwatched else SWEEP_S)

    def _enqueue(self, keys: set[str]) -> set[str]:
        """Put what `keys` and the queued events stand for in the backlog, and return its names."""
        if self.watches.has_events():
            self.on_change()
            keys |= self.watches.changed()
        paths = set(filter(os.path.isabs, keys))
        names = set(filter(_is_read, keys - paths))
        if not keys.isdisjoint(_FOLDERS):
            for folder in _FOLDERS:
                self.watches.follow_folder(folder)
            paths |= self._reader.outdated()
            names |= self.changed_names() - self.backlog.keys()
            self._swept_at = time.monotonic()
        for path in paths:
            self._reader.forget(path)
        users = set(self.assembly.users.having(paths))
        with self.lock:
            self._wanted.update(name for name in names if name.startswith(PROFILES))
            self.backlog.update(dict.fromkeys((names | users) - self.backlog.keys(), b""))
            self._unskimmed |= names
            self._is_listed = True
            for name in names | users:
                self._postponed.pop(name, None)
                self._had_grace.discard(name)
        return names | users

    def _skim(self) -> bool:
        """Skim for a while, and return whether there was anything to skim."""
        skims, deadline = {}, time.monotonic() + BATCH_S
        for name in self._unskimmed:
            is_profile = name.startswith(PROFILES)
            skims[name] = ANYBODY if is_profile else reading.skim(self._prefix + name)
            if time.monotonic() > deadline:
                break
        if skims:
            with self.lock:
                self.backlog.update(skims)
                self._unskimmed.difference_update(skims)
                self._absent.clear()
        return bool(skims)

    def _parse(self) -> dict[str, Reading | None]:
        """Parse for a while, and return the readings of the files that held still meanwhile."""
        now, readings, known = time.monotonic(), {}, self.assembly.readings
        with self.lock:
            self._postponed = {name: at for name, at in self._postponed.items() if at > now}
            queue = dict.fromkeys([*self._wanted, *self.backlog])
        for name in (name for name in queue if name not in self._postponed):
            readings[name] = found = self._read(name)
            if found and os.path.islink(self._prefix + name):  # its folder's watch is not enough
                self.watches.follow(name)
            else:
                self.watches.unfollow(name)
            for path in found.named if found else ():
                self._followed.add(path)
                self.watches.follow(path)
            if time.monotonic() > now + BATCH_S:
                break
        changed_again = self._enqueue(set()) if readings else set()
        for name, found in list(readings.items()):
            if name in changed_again:
                del readings[name]
            elif self._may_be_half_saved(name, found):
                del readings[name]
                self._postponed[name] = time.monotonic() + SAVE_GRACE_S
                self._had_grace.add(name)
        # A renamed file gives up its old name at once.
        digests = {found.digest for found in readings.values() if found}
        for name in self._postponed.keys() & known.keys():
            if known[name].digest in digests and not os.path.lexists(self._prefix + name):
                readings[name] = None
                del self._postponed[name]
        self._had_grace.difference_update(readings)
        return readings

    def _may_be_half_saved(self, name: str, found: Reading | None) -> bool:
        """A file that has just gone, broken or become empty gets one moment to come back."""
        keys, before = [name, *(found.named if found else ())], self.assembly.readings.get(name)
        if any(map(self.watches.is_being_written, keys)) or (found and not found.is_current()):
            return True
        if self.is_starting or name in self._had_grace or (before and before.problem):
            return False
        if not found:
            return before is not None
        return bool(found.problem) or any(at and not at.size for at in found.stamps.values())


def _is_read(name: str) -> bool:
    return instance_file.is_instance_file(name.removeprefix(PROFILES))
