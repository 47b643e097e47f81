"""The directory of instance files and profiles, read once or followed as it changes."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from ovn_metadata.errors import InputError
from ovn_metadata.store.directory import catalog
from ovn_metadata.store.directory.assembly import Assembly
from ovn_metadata.store.directory.catalog import Claim
from ovn_metadata.store.directory.reading import Reading, Stamp, stamp, take
from ovn_metadata.store.directory.watches import DIRECTORY, Watches
from ovn_metadata.store.format import encoding, instance_file
from ovn_metadata.store.format.document import quote
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Domain, Instance, canonical_id, fold_uuid

LOG = logging.getLogger(__name__)

REPLACEMENT_GRACE_S = 0.2  # editors and deploy tools remove a file and then write it anew
POLL_S = 0.5  # for what inotify refuses to watch
SWEEP_S = 30  # for what it cannot see: a new mount, or another host's writes to a shared one
CATCH_UP_S = 1  # the longest that a request waits for a changed file to be read
WAIT_TIMEOUT_S = 7  # and for one that may be its first; cloud-init gives up after 10 s
MAX_LOGGED = 100  # problems and warnings, at one change

_FOLDERS = (DIRECTORY, PROFILES)


class InstanceDirectory:
    """Call `load` or `watch` first. The look-ups are safe in any thread."""

    def __init__(self, path: Path | str, on_change: Callable[[], object] | None = None) -> None:
        self.path = Path(path).absolute()
        # Set before `watch` if libvirt is followed. It reads the domain with this UUID again.
        self.ask_libvirt: Callable[[str], object] | None = None
        self._prefix = os.path.join(self.path, "")
        self._on_change = on_change
        self._subscribers: list[Callable[[list[Instance]], object]] = []
        self._lock = threading.Condition()
        self._assembly = Assembly(self._prefix)
        self._catalog, self._readings = self._assembly.catalog, self._assembly.readings
        self._asked: set[str] = set()
        self._has_domains = False
        self._is_behind = False  # some file is new or changed, and not read yet
        self._has_missed = False  # so somebody wants to know when that changes
        self._listing_problem = ""
        self._profiles_stamp: Stamp = None
        self._polled: list[object] = []
        self._logged: set[str] = set()
        self._watches: Watches | None = None
        self._thread: threading.Thread | None = None
        self._passes_begun = self._passes_done = 0

    def load(self, only: Callable[[str], bool] | None = None) -> InstanceDirectory:
        """Read the files once; with `only`, the profiles and those whose path it accepts."""
        self._commit(
            {
                name: take(self._prefix, name)
                for name in self._stale()
                if not only or name.startswith(PROFILES) or only(self._prefix + name)
            }
        )
        return self

    def load_file(self, path: Path) -> None:
        """Read the profiles, and one file that may lie elsewhere and have any name."""
        self.load(lambda _: False)
        name = str(path).removeprefix(self._prefix)
        self._commit({name: take(self._prefix, name)})

    def watch(self) -> InstanceDirectory:
        """Read the files, and from then on follow them in a thread."""
        self._watches = watches = Watches(str(self.path))
        pending = self._update(watches, {DIRECTORY})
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

    def subscribe(self, callback: Callable[[list[Instance]], object]) -> None:
        """Have the old and new value of each changed instance reported, in any thread.

        With an empty list, what `why_pending` says may have changed.
        """
        self._subscribers.append(callback)

    def set_domains(self, changed: Mapping[str, Domain | None]) -> None:
        """Take in libvirt's domains by UUID; None for one that is gone."""
        self._commit({}, changed)

    @property
    def is_empty(self) -> bool:
        return not self._readings

    def get(self, id: str) -> Instance | None:
        """Return the instance with this id, or that of the domain with this UUID."""
        return self._owner(("id", id))

    def by_domain(self, uuid: str) -> Instance | None:
        return self._owner(("domain id", uuid))

    def by_port(self, name: str) -> Instance | None:
        return self._owner(("port", name))

    def by_mac(self, mac: str) -> Instance | None:
        """Return the instance with this macvtap NIC. The MAC of any other NIC may repeat."""
        return self._owner(("macvtap MAC", mac.lower()))

    def by_tap(self, name: str) -> Instance | None:
        return self._owner(("tap", name))

    def with_mac(self, mac: str) -> list[Instance]:
        """Return all, refused ones too, with a NIC that has no port and these last five octets."""
        with self._lock:
            files = [] if self._awaits_libvirt else self._catalog.claimants(catalog.mac_ending(mac))
            return [self._with_refusal(file) for file in files]

    def _with_refusal(self, file: str) -> Instance:
        instance, refusal = self._catalog.by_file[file], self._catalog.refusal(file)
        return dataclasses.replace(instance, refusal=refusal) if refusal else instance

    @property
    def _awaits_libvirt(self) -> bool:
        return self.ask_libvirt is not None and not self._has_domains

    def _owner(self, claim: Claim) -> Instance | None:
        with self._lock:
            return None if self._awaits_libvirt else self._catalog.owner(_canonical(claim))

    def why_pending(self, claim: Claim) -> str:
        """After a look-up found nothing, return why it may yet be somebody's, or "" if not."""
        kind, name = claim = _canonical(claim)
        with self._lock:
            self._has_missed = True
            if self._awaits_libvirt:
                return "libvirt has not answered yet"
            files = self._catalog.claimants(catalog.mac_ending(name) if kind == "mac" else claim)
            causes = [
                *map(self._catalog.refusal, files),
                self._assembly.why_pending(name),
                self._listing_problem,
                f"several instances have the {kind} {name}" if len(files) > 1 else "",
                f"not all files in {self.path} have been read yet" if self._is_behind else "",
            ]
        return next(filter(None, causes), "")

    def catch_up(self, timeout_s: float = CATCH_UP_S, *names: str) -> bool:
        """Wait until all that inotify has queued, and `names`, are read. False: not in time."""
        # Not under the lock, where a system call has all requests queue. And before `is_busy`: news
        # that is gone by now was taken by a pass that has begun.
        has_events = (watches := self._watches) and watches.has_events()
        with self._lock:
            is_busy = self._is_behind or self._passes_begun > self._passes_done
            if not self._watches or not (names or is_busy or has_events):
                return True
            self._asked.update(names)
            self._watches.wake()
            awaited = self._passes_begun + 1
            return self._lock.wait_for(lambda: self._passes_done >= awaited, timeout_s)

    def latest(self, id: str) -> Instance | None:
        """Like `get`, but a change that was complete before this call is sure to be seen."""
        with self._lock:
            instance, profiles_stamp = self.get(id), self._profiles_stamp
            layers = instance.layers if instance else ()
            names = [layer.source.removeprefix(self._prefix) for layer in layers]
            readings = {name: self._readings[name] for name in names if name in self._readings}
        stale = [name for name, reading in readings.items() if not reading.is_current()]
        if stamp(self._prefix + PROFILES) != profiles_stamp:
            stale.append(PROFILES)
        if instance and instance.file:
            self.catch_up(CATCH_UP_S, *stale)
            return self.get(id)
        if not instance and self.ask_libvirt:
            self.ask_libvirt(id)
            with self._lock:
                if not self._lock.wait_for(lambda: self._has_domains, WAIT_TIMEOUT_S):
                    return None
        # Its file may be among those that are not read yet.
        if self.catch_up(WAIT_TIMEOUT_S, *stale):
            return self.get(id)
        with self._lock:
            self._is_behind = True  # the pass that is under way takes this back
            return found if (found := self.get(id)) and found.file else None

    def find(self, id_or_name: str, *, even_refused: bool = False) -> Instance:
        """Return the instance that an operator means, or raise InputError."""
        name = unicodedata.normalize("NFC", id_or_name)  # macOS stores accents apart
        with self._lock:
            files = (
                self._catalog.claimants(("id", canonical_id(id_or_name)))
                or sorted(
                    file
                    for file, each in self._catalog.by_file.items()
                    if unicodedata.normalize("NFC", each.name) == name
                )
                or self._catalog.claimants(("domain", id_or_name))
            )
            if len(files) == 1 and even_refused:
                return self._catalog.by_file[files[0]]
            for file in files:
                if refusal := self._catalog.refusal(file):
                    raise InputError(refusal)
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

    def instances(self, *, even_refused: bool = False) -> list[Instance]:
        """Return the instances that are served, in the order of their names."""
        with self._lock:
            found = (
                [] if self._awaits_libvirt else list(map(self._with_refusal, self._catalog.by_file))
            )
        return sorted(
            (each for each in found if even_refused or not each.refusal),
            key=lambda instance: (instance.name, instance.id),
        )

    def claimants(self, claim: Claim) -> list[str]:
        """Return the files that make a claim, even if they are refused for it."""
        with self._lock:
            return list(self._catalog.claimants(claim))

    def problems(self) -> list[str]:
        """Return one line for each thing that is wrong, starting with the file's path."""
        with self._lock:
            return [*filter(None, [self._listing_problem]), *self._assembly.problems()]

    def warnings(self) -> list[str]:
        """Return one line for each thing that is served, and will not work."""
        with self._lock:
            return self._assembly.warnings()

    def _stale(self) -> set[str]:
        """Return the names of the files that are new, changed or gone."""
        names, problem = [], ""
        for folder in _FOLDERS:
            try:
                names += [folder + name for name in os.listdir(self._prefix + folder)]
            except FileNotFoundError:
                pass
            except OSError as error:
                if folder == DIRECTORY:
                    problem = encoding.unreadable(str(self.path), error)
                    break
                if not isinstance(error, NotADirectoryError):
                    names.append(f"{PROFILES}default.yaml")  # may be there, and fails as this did
        self._listing_problem = problem
        new = set(filter(_is_read, names)) - self._readings.keys()
        return new | self._outdated(self._readings)

    def _outdated(self, names: Iterable[str]) -> set[str]:
        return {
            name
            for name in names
            if (reading := self._readings.get(name))
            and (name in self._assembly.broken or not reading.is_current())
        }

    def _commit(
        self,
        readings: Mapping[str, Reading | None],
        domains: Mapping[str, Domain | None] | None = None,
        *,
        is_behind: bool | None = None,
        is_news: bool = False,
    ) -> None:
        with self._lock:
            is_news |= domains is not None and not self._has_domains
            self._has_domains |= domains is not None
            self._lock.notify_all()
            self._assembly.follows_libvirt = self._has_domains or self.ask_libvirt is not None
            is_news |= any(
                _outcome(self._readings.get(name)) != _outcome(reading)
                for name, reading in readings.items()
            )
            changed = (
                self._assembly.update(readings, domains or {})
                if readings or is_news or domains
                else []
            )
            unlogged = self._unlogged() if self._watches and (is_news or domains) else []
            if is_behind not in (None, self._is_behind):
                self._is_behind = bool(is_behind)
                is_news, self._has_missed = is_news or self._has_missed, False
        for line in unlogged[:MAX_LOGGED]:
            LOG.warning("%s", line)
        if len(unlogged) > MAX_LOGGED:
            LOG.warning("%d more; see 'ovn-metadata instance validate'", len(unlogged) - MAX_LOGGED)
        if is_news or changed:
            for callback in self._subscribers:
                callback(changed)
            if self._on_change and self._thread:
                self._on_change()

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
        if not keys.isdisjoint(_FOLDERS):
            # Two changes within a tick of the clock leave one stamp, so look once more after each.
            self._polled = [*self._polled[-2:], tuple(stamp(self._prefix + f) for f in _FOLDERS)]
            if len(self._polled) < 3 or len(set(self._polled)) > 1:
                changed.add(DIRECTORY)
        return changed

    def _update(self, watches: Watches, keys: set[str]) -> set[str]:
        """Read what `keys` stand for, and return the keys that need another look."""
        listing_problem = self._listing_problem
        profiles_stamp = stamp(self._prefix + PROFILES)
        if profiles_stamp != self._profiles_stamp:
            keys.add(PROFILES)
        names = self._names(watches, keys)
        if any(
            name not in self._readings or not self._readings[name].is_current() for name in names
        ):
            self._commit({}, is_behind=True)
        if any(map(self._is_in_flux, names - self._assembly.broken)):
            time.sleep(REPLACEMENT_GRACE_S)
            names |= self._names(watches, watches.changed())
        readings = {
            name: take(self._prefix, name, self._readings.get(name))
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
        self._commit(
            {name: readings[name] for name in readings.keys() - unsettled},
            is_behind=any(map(_is_read, again | unsettled)),
            is_news=listing_problem != self._listing_problem,
        )
        self._profiles_stamp = profiles_stamp
        return again | unsettled

    def _is_in_flux(self, name: str) -> bool:
        """Return whether a file has just gone, or has just been created and is still empty."""
        try:
            return not os.path.getsize(self._prefix + name) and name not in self._readings
        except OSError:
            return name in self._readings

    def _names(self, watches: Watches, keys: set[str]) -> set[str]:
        names = set(filter(_is_read, keys))
        if not keys.isdisjoint(_FOLDERS):
            for folder in _FOLDERS:
                watches.follow_folder(folder)
            names |= self._stale()
        return names

    def _unlogged(self) -> list[str]:
        lines = [*self.problems(), *self.warnings()]
        logged, self._logged = self._logged, set(lines)
        return [line for line in lines if line not in logged]


def _is_read(name: str) -> bool:
    return instance_file.is_instance_file(name.removeprefix(PROFILES))


def _outcome(reading: Reading | None) -> object:
    return reading and (reading.layer, reading.problem, reading.names)


def _canonical(claim: Claim) -> Claim:
    kind, name = claim
    spell = {"id": canonical_id, "domain id": canonical_id, "port": fold_uuid}.get(kind, str)
    return kind, spell(name)
