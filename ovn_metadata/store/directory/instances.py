"""The directory of instance files, read once or followed as it changes."""

from __future__ import annotations

import logging
import os
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable
from pathlib import Path

from ovn_metadata.errors import InputError
from ovn_metadata.store.directory.catalog import Catalog, Claim
from ovn_metadata.store.directory.reading import Reading, stamp, take
from ovn_metadata.store.directory.watches import DIRECTORY, Watches
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.format.document import quote
from ovn_metadata.store.instance import Instance, canonical_id, fold_uuid

LOG = logging.getLogger(__name__)

REPLACEMENT_GRACE_S = 0.2  # editors and deploy tools remove a file and then write it anew
POLL_S = 0.5  # for what inotify refuses to watch
SWEEP_S = 30  # for what it cannot see: a new mount, or another host's writes to a shared one
CATCH_UP_S = 1  # the longest that a request waits for a changed file to be read


class InstanceDirectory:
    """Call `load` or `watch` first. The look-ups are safe in any thread."""

    def __init__(self, path: Path | str, on_change: Callable[[], object] | None = None) -> None:
        self.path = Path(path).absolute()
        self._prefix = os.path.join(self.path, "")
        self._on_change = on_change
        self._lock = threading.Condition()
        self._catalog = Catalog()
        self._readings: dict[str, Reading] = {}  # by name, as are the next two
        self._broken: set[str] = set()
        self._asked: set[str] = set()
        self._listing_problem = ""
        self._polled: list[object] = []
        self._logged: set[str] = set()
        self._watches: Watches | None = None
        self._thread: threading.Thread | None = None
        self._passes_begun = self._passes_done = 0

    def load(self, only: Callable[[str], bool] | None = None) -> InstanceDirectory:
        """Read the files once; with `only`, just those whose path it accepts."""
        self._commit(
            {
                name: take(self._prefix + name)
                for name in self._stale()
                if not only or only(self._prefix + name)
            }
        )
        return self

    def watch(self) -> InstanceDirectory:
        """Read the files, and from then on follow them in a thread."""
        self._watches = watches = Watches(str(self.path))
        pending = self._update(watches, {DIRECTORY}, is_first=True)
        self._thread = threading.Thread(
            target=self._follow, args=[watches, pending], name="instance-files", daemon=True
        )
        self._thread.start()
        return self

    def close(self) -> None:
        """Stop following."""
        with self._lock:
            watches, self._watches = self._watches, None
        if watches and self._thread:
            watches.wake()
            self._thread.join()
            watches.close()

    def get(self, id: str) -> Instance | None:
        return self._owner(("id", canonical_id(id)))

    def by_port(self, name: str) -> Instance | None:
        return self._owner(("port", fold_uuid(name)))

    def by_mac(self, mac: str) -> Instance | None:
        """Return the instance with this macvtap NIC. The MAC of any other NIC may repeat."""
        return self._owner(("macvtap MAC", mac.lower()))

    def _owner(self, claim: Claim) -> Instance | None:
        with self._lock:
            return self._catalog.owner(claim)

    def latest(self, id: str) -> Instance | None:
        """Like `get`, but a change that was complete before this call is sure to be seen."""
        with self._lock:
            instance = self.get(id)
            name = instance.file.removeprefix(self._prefix) if instance else ""
            reading = self._readings.get(name)
        if reading and reading.is_current():
            return instance
        with self._lock:
            self._asked.update([name] if name else [])
            self._await_pass()
            return self.get(id)

    def catch_up(self) -> bool:
        """Return whether `on_change` has been called for each change that was complete before."""
        with self._lock:
            return self._await_pass()

    def _await_pass(self) -> bool:
        if not self._watches:
            return True
        self._watches.wake()
        awaited = self._passes_begun + 1
        return self._lock.wait_for(lambda: self._passes_done >= awaited, CATCH_UP_S)

    def find(self, id_or_name: str) -> Instance:
        """Return the instance that an operator means, or raise InputError."""
        name = unicodedata.normalize("NFC", id_or_name)  # macOS stores accents apart
        with self._lock:
            files = self._catalog.claimants(("id", canonical_id(id_or_name))) or sorted(
                file
                for file, each in self._catalog.by_file.items()
                if unicodedata.normalize("NFC", each.name) == name
            )
            for file in files:
                if disputes := self._catalog.disputes(file):
                    raise InputError(disputes[0])
            if len(files) == 1:
                return self._catalog.by_file[files[0]]
        if files:
            raise InputError(
                f"{' and '.join(files[:5])} have the same name, {quote(id_or_name)}; "
                "give the id instead"
            )
        message = f"no instance in {self.path} has the id or name {quote(id_or_name)}"
        if problems := self.problems():
            nearest = next((each for each in problems if id_or_name in each), problems[0])
            message += f"; it may be in a file that is refused: {nearest}"
        raise InputError(message)

    def instances(self) -> list[Instance]:
        """Return the instances that are served, in the order of their names."""
        with self._lock:
            served = [
                instance
                for file, instance in self._catalog.by_file.items()
                if not self._catalog.is_refused(file)
            ]
        return sorted(served, key=lambda instance: (instance.name, instance.id))

    def claimants(self, claim: Claim) -> list[str]:
        """Return the files that make a claim, even if they are refused for it."""
        with self._lock:
            return list(self._catalog.claimants(claim))

    def needed_files(self) -> set[str]:
        """Return the paths of the instance files, and of the user data that they name."""
        with self._lock:
            return {path for reading in self._readings.values() for path in reading.stamps}

    def problems(self) -> list[str]:
        """Return one line for each thing that is wrong, starting with the file's path."""
        with self._lock:
            # User data is often YAML too, and may lie among the instance files.
            user_data = (
                {
                    os.path.normpath(path)
                    for reading in self._readings.values()
                    for path in list(reading.stamps)[1:]
                }
                if self._broken
                else set()
            )
            broken = [
                self._readings[name].problem
                + (
                    " (its last good content is still served)"
                    if self._prefix + name in self._catalog.by_file
                    else ""
                )
                for name in sorted(self._broken)
                if os.path.normpath(self._prefix + name) not in user_data
            ]
            return [*filter(None, [self._listing_problem]), *broken, *self._catalog.disputes()]

    def _stale(self) -> set[str]:
        """Return the names of the files that are new, changed or gone."""
        self._listing_problem, names = "", []
        try:
            names = os.listdir(self.path)
        except FileNotFoundError:
            pass
        except OSError as error:
            self._listing_problem = encoding.unreadable(str(self.path), error)
        return {
            name
            for name in names
            if name not in self._readings and instance_file.is_instance_file(name)
        } | self._outdated(self._readings)

    def _outdated(self, names: Iterable[str]) -> set[str]:
        return {
            name
            for name in names
            if (reading := self._readings.get(name))
            and (name in self._broken or not reading.is_current())
        }

    def _commit(self, readings: dict[str, Reading | None]) -> bool:
        """Apply readings all at once, so a renamed file is never its own rival."""
        changed = False
        with self._lock:
            for name, reading in readings.items():
                old = self._readings.pop(name, None)
                changed |= (old and old.outcome) != (reading and reading.outcome)
                self._broken.discard(name)
                if reading:
                    self._readings[name] = reading
                if reading and reading.problem:
                    self._broken.add(name)
                else:
                    self._catalog.put(self._prefix + name, reading.instance if reading else None)
        return changed

    def _follow(self, watches: Watches, pending: set[str]) -> None:
        next_sweep, next_poll = time.monotonic() + SWEEP_S, 0.0
        while self._watches:
            if all(map(watches.is_being_written, pending)):
                due = next_poll if pending or watches.blind else next_sweep
                watches.wait(due - time.monotonic())
            with self._lock:
                self._passes_begun += 1
                pending, self._asked = pending | self._asked, set()
            now = time.monotonic()
            if now >= next_poll:
                pending |= self._poll(watches.blind)
                next_poll = now + POLL_S
            if now >= next_sweep:
                pending.add(DIRECTORY)
                next_sweep = now + SWEEP_S
            try:
                pending = self._update(watches, pending | watches.changed())
            except Exception:
                LOG.exception("failed to follow %s; trying again", self.path)
                pending = {DIRECTORY}
                time.sleep(POLL_S)
            with self._lock:
                self._passes_done = self._passes_begun
                self._lock.notify_all()

    def _poll(self, keys: set[str]) -> set[str]:
        changed = self._outdated(keys)
        if DIRECTORY in keys:
            # Two changes within a tick of the clock leave one stamp, so look once more after each.
            self._polled = [*self._polled[-2:], stamp(str(self.path))]
            if len(self._polled) < 3 or len(set(self._polled)) > 1:
                changed.add(DIRECTORY)
        return changed

    def _update(self, watches: Watches, keys: set[str], *, is_first: bool = False) -> set[str]:
        """Read what `keys` stand for, and return the keys that need another look."""
        listing_problem = self._listing_problem
        names = self._names(watches, keys)
        if any(map(self._is_in_flux, names - self._broken)):
            time.sleep(REPLACEMENT_GRACE_S)
            names |= self._names(watches, watches.changed())
        readings = {
            name: take(self._prefix + name, self._readings.get(name))
            for name in names
            if not watches.is_being_written(name)
        }
        for name, reading in readings.items():
            watches.follow(name, reading.stamps if reading else ())
        # A file that changed while it was read may have been read in part.
        again = watches.changed() | (names - readings.keys())
        unsettled = {
            name
            for name, reading in readings.items()
            if watches.is_being_written(name) or (reading and not reading.is_current())
        }
        changed = self._commit({name: readings[name] for name in readings.keys() - unsettled})
        if changed or listing_problem != self._listing_problem:
            self._log_problems()
            if self._on_change and not is_first:
                self._on_change()
        return again | unsettled

    def _is_in_flux(self, name: str) -> bool:
        """Return whether a file has just gone, or has just been created and is still empty."""
        try:
            return not os.path.getsize(self._prefix + name) and name not in self._readings
        except OSError:
            return name in self._readings

    def _names(self, watches: Watches, keys: set[str]) -> set[str]:
        names = set(filter(instance_file.is_instance_file, keys))
        if DIRECTORY in keys:
            watches.follow_directory()
            names |= self._stale()
        return names

    def _log_problems(self) -> None:
        problems = self.problems()
        for problem in problems:
            if problem not in self._logged:
                LOG.warning("%s", problem)
        self._logged = set(problems)
