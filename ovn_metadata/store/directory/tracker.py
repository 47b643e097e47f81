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
from pathlib import Path

from ovn_metadata.store.directory import reading
from ovn_metadata.store.directory.assembly import Assembly
from ovn_metadata.store.directory.reading import ANYBODY, Reading
from ovn_metadata.store.directory.watches import DIRECTORY, Watches
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Domain, Instance
from ovn_metadata.system import conditions, log_once, watcher

LOG = logging.getLogger(__name__)

SAVE_GRACE_S = 0.2  # editors and deploy tools remove a file and then write it anew
POLL_S = 0.5  # for what inotify refuses to watch
SWEEP_S = 30  # for what it cannot see: a new mount, or another host's writes to a shared one
BATCH_S = 0.02  # of skimming and of parsing, in one pass
PAUSE_S = 0.01  # between passes that nobody waits for, so that other threads get the interpreter
EARLY_S = 3  # the pauses are longer at first, while the agent sets up its guests
CATCH_UP_S = 0.25  # the longest wait for inotify's events to be taken
HUNG_AFTER_S = 3
MAX_LOGGED = 100  # problems, at one change

_FOLDERS = (DIRECTORY, PROFILES)


class Tracker:
    """The half of `InstanceDirectory` that reads files. Its lock is never held during I/O."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).absolute()
        self._prefix = prefix = os.path.join(self.path, "")
        self._lock = threading.Condition()
        self._assembly = Assembly(prefix)
        self._backlog: dict[str, bytes] = {}  # each name with its skim
        self._is_starting = False  # the files that were there at the start are not all parsed
        # Called before inotify's events are taken, and before a changed instance can be seen.
        self.on_change: Callable[[], object] = lambda: None
        self._subscribers: list[Callable[[list[Instance]], object]] = []
        self.changed_at = -math.inf  # when an instance last changed, by `time.monotonic`
        self._reader = reading.Reader(prefix)
        self._task: watcher.Task | None = None
        self._asked: set[str] = set()  # keys to look at
        self._unskimmed: set[str] = set()
        self._wanted: set[str] = set()  # to be parsed first
        self._postponed: dict[str, float] = {}  # until when
        self._had_grace: set[str] = set()  # were postponed, and have not changed since
        self._absent: set[bytes] = set()  # needles that no skim has
        self._logged: set[str] = set()  # problems
        self._warn = log_once.LogOnce(LOG, log_once.FLOOD_S).warn
        self._is_listed = True
        self._passes = 0  # odd during one
        self._began_at, self._swept_at = math.inf, -math.inf

    @functools.cached_property
    def watches(self) -> Watches:
        return Watches(self._prefix)

    def start(self) -> None:
        """Read the files in the background, and follow them from then on."""
        self._is_starting, self._is_listed = True, False
        self._task = watcher.Task(self._make_pass)
        for descriptor in self.watches.descriptors:
            self._task.follow(descriptor)
        self._task.wake()

    def subscribe(self, callback: Callable[[list[Instance]], object]) -> None:
        """Have the old and new value of each changed instance reported, in any thread.

        Even with an empty list, a look-up that found nothing may now have another outcome.
        """
        self._subscribers.append(callback)

    def set_domains(self, changed: Mapping[str, Domain | None]) -> None:
        """Take in libvirt's domains by UUID; None for one that is gone."""
        self._commit({}, changed)

    @property
    def is_settled(self) -> bool:
        """Whether every file that a look-up has waited for is read."""
        with self._lock:
            is_skimmed = self._is_listed and not self._unskimmed
            return is_skimmed and self._wanted <= self._postponed.keys()

    def hang(self) -> str:
        """Return a message if the file system has held up the present pass, and else ""."""
        if time.monotonic() < self._began_at + HUNG_AFTER_S:
            return ""
        conditions.set("instance_directory", problem := f"{self._prefix} does not answer")
        return problem

    def catch_up(self) -> None:
        """Wait a moment, at most, until all that inotify has queued has entered the backlog."""
        # Not under the lock, where a system call has all requests queue. And before `_passes`:
        # events that are gone by now were taken by a pass that has begun.
        has_events = self._task and self.watches.has_events()
        with self._lock:
            if self._task and (has_events or self._passes % 2) and not self.hang():
                awaited = self._passes + self._passes % 2 + (2 if has_events else 0)
                self._task.wake()
                self._lock.wait_for(lambda: self._passes >= awaited, CATCH_UP_S)

    def _awaits(self, names: Iterable[str]) -> bool:
        """Return whether one of these is in the backlog, and put those first. Hold the lock."""
        found = self._backlog.keys() & names
        if self._task and found - self._wanted:
            self._wanted |= found
            self._task.wake()
        return bool(found)

    def _may_name(self, words: Iterable[str]) -> bool:
        """Like `_awaits`, for the files that may hold one of these ids, names, ports or MACs."""
        if not self._is_listed or self._unskimmed:
            return True
        names = []
        for needle in set(map(reading.needle, words)) - self._absent if self._backlog else ():
            found = [name for name, at in self._backlog.items() if needle in at or at is ANYBODY]
            names += found
            self._absent.update([] if found else [needle])
        return self._awaits(names)

    def _commit(
        self,
        readings: Mapping[str, Reading | None],
        domains: Mapping[str, Domain | None] | None = None,
    ) -> None:
        """Apply files or domains, log what is newly wrong, and tell the subscribers."""
        with self._lock:
            changed, outdated = self._assembly.update(readings, domains)
            if changed:
                self.changed_at = time.monotonic()
                self.on_change()
            for name in readings:
                self._backlog.pop(name, None)
            self._wanted.difference_update(readings)
            self._backlog.update(dict.fromkeys(outdated - self._backlog.keys(), b""))
            self._is_starting &= bool(self._backlog) or not self._is_listed
            is_done = self._task and len(self._backlog) <= len(self._postponed)
            problems = self._assembly.problems() if is_done else []
            unlogged = [line for line in problems if line not in self._logged]
            self._logged = set(problems) if is_done else self._logged
            by_file = self._assembly.catalog.by_file
            current = (each for each in changed if by_file.get(each.file, each) is each)
            warnings = self._assembly.warnings(current) if self._task else []
            self._lock.notify_all()
        for line in unlogged[:MAX_LOGGED]:
            LOG.warning("%s", line)
        if len(unlogged) > MAX_LOGGED:
            LOG.warning("%d more; see 'ovn-metadata instance validate'", len(unlogged) - MAX_LOGGED)
        for line in warnings:
            self._warn("warning", line)
        for callback in self._subscribers:
            callback(changed)

    def _changed_names(self) -> set[str]:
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
        self._assembly.listing_problem, known = problem, self._assembly.readings
        changed = {name for name, each in known.items() if not each.is_current()}
        changed.update(self._assembly.index.having("unopened"))
        return changed | (set(filter(_is_read, names)) - known.keys())

    def _read(self, name: str) -> Reading | None:
        return self._reader.read(name, self._assembly.readings.get(name))

    def _make_pass(self) -> float:
        with self._lock:
            self._passes, self._began_at = self._passes + 1, time.monotonic()
            keys, self._asked = self._asked, set()
        try:
            return self._advance(keys)
        except Exception:
            LOG.exception("failed to follow %s; trying again", self._prefix)
            self._swept_at = -math.inf
            return POLL_S
        finally:
            with self._lock:
                self._passes, self._began_at = self._passes + 1, math.inf
                conditions.clear("instance_directory")
                self._lock.notify_all()

    def _advance(self, keys: set[str]) -> float:
        """Do one pass's work, and return the seconds until the next is due."""
        if time.monotonic() >= self._sweep_at:
            keys.add(DIRECTORY)
        before = self._is_listed, self._assembly.listing_problem
        self._enqueue(keys)
        has_skimmed = self._skim()
        readings = {} if self._unskimmed else self._parse()
        is_listed_anew = before != (self._is_listed, self._assembly.listing_problem)
        if readings or is_listed_anew or (has_skimmed and not self._unskimmed):
            self._commit(readings)
        for path in list(self._reader.named) if readings and not self._backlog else ():
            if ("names", path) not in self._assembly.index:
                del self._reader.named[path]
                self.watches.unfollow(path)
        if not self.is_settled:
            return 0
        if len(self._backlog) > len(self._postponed):
            is_early = self._is_starting and time.monotonic() < self._swept_at + EARLY_S
            return PAUSE_S * (10 if is_early else 1)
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
            paths |= self._reader.failed()
            names |= self._changed_names() - self._backlog.keys()
            self._swept_at = time.monotonic()
        for path in paths & self._reader.named.keys():
            self._reader.named[path].clear()
        users = set(self._assembly.index.having(*(("names", path) for path in paths)))
        with self._lock:
            self._wanted.update(name for name in names if name.startswith(PROFILES))
            self._backlog.update(dict.fromkeys((names | users) - self._backlog.keys(), b""))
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
            with self._lock:
                self._backlog.update(skims)
                self._unskimmed.difference_update(skims)
                self._absent.clear()
        return bool(skims)

    def _parse(self) -> dict[str, Reading | None]:
        """Parse for a while, and return the readings of the files that held still meanwhile."""
        now, readings, known = time.monotonic(), {}, self._assembly.readings
        with self._lock:
            self._postponed = {name: at for name, at in self._postponed.items() if at > now}
            queue = dict.fromkeys([*self._wanted, *self._backlog])
        for name in (name for name in queue if name not in self._postponed):
            readings[name] = found = self._read(name)
            if found and os.path.islink(self._prefix + name):  # its folder's watch is not enough
                self.watches.follow(name)
            else:
                self.watches.unfollow(name)
            for path in found.named if found else ():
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
        keys, before = [name, *(found.named if found else ())], self._assembly.readings.get(name)
        if any(map(self.watches.is_being_written, keys)) or (found and not found.is_current()):
            return True
        if self._is_starting or name in self._had_grace or (before and before.problem):
            return False
        if not found:
            return before is not None
        return bool(found.problem) or any(at[:1] == (0,) for at in found.stamps.values())


def _is_read(name: str) -> bool:
    return instance_file.is_instance_file(name.removeprefix(PROFILES))
