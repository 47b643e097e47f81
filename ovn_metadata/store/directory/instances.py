"""The directory of instance files and profiles, read once or followed as it changes."""

from __future__ import annotations

import dataclasses
import threading
import time
import unicodedata
from collections.abc import Callable, Mapping
from pathlib import Path

from ovn_metadata.errors import InputError
from ovn_metadata.guest_table import strictest
from ovn_metadata.model import Guard
from ovn_metadata.store.directory import catalog, reading
from ovn_metadata.store.directory.catalog import Claim
from ovn_metadata.store.directory.tracker import Tracker
from ovn_metadata.store.format.document import quote
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Instance, canonical_id, fold_uuid

WAIT_TIMEOUT_S = 7  # for an instance's own files; cloud-init gives up after 10 s
RECHECK_S = 0.05
MOST_CHECKING = 16  # threads of `latest` that a hanging file system can hold

_NO_LIBVIRT = "libvirt has not answered yet"


class InstanceDirectory(Tracker):
    """The instances of one directory. Call `load`, `start` or `watch` first.

    The look-ups are safe in any thread, and only `latest` touches the disk or waits.
    """

    def __init__(self, path: Path | str) -> None:
        super().__init__(path)
        # Set before `start` if libvirt is followed. It reads the domain with this UUID again.
        self.ask_libvirt: Callable[[str], object] | None = None
        self._unread = f"not all files in {self.path} have been read yet"
        self._catalog = self._assembly.catalog
        self._checking = threading.Semaphore(MOST_CHECKING)

    def load(self, only: Callable[[str], bool] | None = None) -> InstanceDirectory:
        """Read the files once; with `only`, the profiles and those whose path it accepts."""
        names = self._changed_names()
        if only:
            names = {at for at in names if at.startswith(PROFILES) or only(self._prefix + at)}
        self._commit({name: self._read(name) for name in names})
        return self

    def load_file(self, path: Path) -> None:
        """Read the profiles, and one file that may lie elsewhere and have any name."""
        name = str(path).removeprefix(self._prefix)
        self.load(lambda _: False)._commit({name: self._read(name)})

    def watch(self) -> InstanceDirectory:
        """Like `start`, but return only once all files are read."""
        self.start()
        with self._lock:
            self._lock.wait_for(lambda: not self._is_starting)
        return self

    @property
    def is_loaded(self) -> bool:
        """Whether the files that were there at the start are read, and libvirt has answered."""
        return not (self._is_starting or self._awaits_libvirt)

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
            files = self._catalog.claimants(catalog.mac_ending(mac))
            if self._awaits_libvirt or self._is_incomplete(mac, files):
                return []
            return list(map(self._with_refusal, files))

    def _with_refusal(self, file: str) -> Instance:
        instance, refusal = self._catalog.by_file[file], self._catalog.refusal(file)
        return dataclasses.replace(instance, refusal=refusal) if refusal else instance

    @property
    def _awaits_libvirt(self) -> bool:
        return self.ask_libvirt is not None and not self._assembly.has_domains

    def _owner(self, claim: Claim) -> Instance | None:
        claim = _canonical(claim)
        with self._lock:
            files = self._catalog.claimants(claim)
            if self._awaits_libvirt or self._is_incomplete(claim[1], files):
                return None
            is_owned = len(files) == 1 and not self._catalog.refusal(files[0])
            return self._catalog.by_file[files[0]] if is_owned else None

    def _is_incomplete(self, name: str, files: list[str]) -> bool:
        """Return whether a file that is not parsed yet may change who has `name`.

        After the start, what is served stays so until the file is parsed, which is then done first.
        """
        return (self._is_starting or not files) and self._may_be_named(name, files)

    def _may_be_named(self, name: str, files: list[str]) -> bool:
        words = [name]
        for each in map(self._catalog.by_file.__getitem__, files):
            words += [each.domain_id, *(claimed for _, claimed in catalog.claims(each))]
            # Numbered MACs look alike in a skim, so only one that identifies the guest is sought.
            words += [nic.mac for nic in each.nics if each.domain_id or not nic.port]
        is_named = self._may_name(filter(None, words))
        return self._awaits(file.removeprefix(self._prefix) for file in files) or is_named

    def why_pending(self, claim: Claim, *, named_only: bool = False) -> str:
        """After a look-up found nothing, return why it may yet be somebody's, or "" if not.

        With `named_only`, a file counts only if it is known to name the guest.
        """
        kind, name = claim = _canonical(claim)
        with self._lock:
            files = self._catalog.claimants(catalog.mac_ending(name) if kind == "mac" else claim)
            causes = [
                _NO_LIBVIRT if self._awaits_libvirt and not named_only else "",
                *map(self._catalog.refusal, files),
                self._assembly.problem_naming(name),
                f"several instances have the {kind} {name}" if len(files) > 1 else "",
            ]
            if not (named_only or any(causes)):
                if self._may_be_named(name, files):
                    return self._unread
                unopened = map(self._assembly.problem_of, self._assembly.index.having("unopened"))
                causes = [self._assembly.listing_problem, *unopened]
        return next(filter(None, causes), "")

    def guard_of(self, id: str, last_file: str | None, *, is_new: bool) -> tuple[Guard, str] | str:
        """Return a guest's guard and the file that gives it, or else why that is not known.

        `last_file` gave it a guard before. Without one, only a new guest waits for unread files,
        and not if they hang: it may be Nova's, and need no file at all.
        """
        with self._lock:
            files = self._catalog.claimants(("id", canonical_id(id)))
            found = [self._catalog.by_file[file] for file in files]
            causes = [each.refusal for each in found] or [self._assembly.problem_naming(id)]
            if self._is_incomplete(id, files) and (
                last_file is not None or (is_new and not self.hang())
            ):
                causes.append(self._unread)
            if last_file is not None and not files:
                name = last_file.removeprefix(self._prefix)
                causes += [self._assembly.problem_of(name), self._assembly.listing_problem]
                causes += [self._unread if self._awaits([name]) else ""]
                causes += [_NO_LIBVIRT if self._awaits_libvirt else ""]
        guard = strictest(*(each.guard for each in found))  # of a file and its copies
        return next(filter(None, causes), "") or (guard, found[0].file if found else "")

    def latest(self, id: str) -> Instance | str:
        """Return an instance with every change that was complete before this call.

        Or else return why its guest has to wait; "" if no file may be meant for it.
        """
        id, deadline = canonical_id(id), time.monotonic() + WAIT_TIMEOUT_S
        self.catch_up()
        if self.ask_libvirt and not self.get(id):
            self.ask_libvirt(id)
        while True:
            with self._lock:
                outcome = self.get(id) or self.why_pending(("id", id))
                readings = self._readings_behind(id) if self._task else {}
            stale = self._stale(readings, deadline) if readings else []
            if readings is not None and not stale:
                return outcome
            if time.monotonic() > deadline:
                return _NO_LIBVIRT if self._awaits_libvirt else self.hang() or self._unread
            with self._lock:
                self._asked.update(stale)
                if stale and self._task:
                    self._task.wake()
                self._lock.wait(RECHECK_S)

    def _readings_behind(self, id: str) -> dict[str, reading.Reading] | None:
        """Return what an instance was made of, by name; None while any of it is to be read."""
        files = self._catalog.claimants(("id", id))
        instances = [self._catalog.by_file[file] for file in files]
        names = [at.source.removeprefix(self._prefix) for each in instances for at in each.layers]
        profiles = {"default", *(name for each in instances for name in each.profiles)}
        names += [
            name
            for name in self._backlog
            if name.startswith(PROFILES) and reading.stem(name) in profiles
        ]
        may_get_a_file = self._is_starting or not any(each.file for each in instances)
        if (
            self._awaits(names)
            or self._awaits_libvirt
            or (may_get_a_file and self._may_be_named(id, files))
        ):
            return None
        known = self._assembly.readings
        return {name: known[name] for name in names if name in known}

    def _stale(self, readings: Mapping[str, reading.Reading], deadline: float) -> list[str]:
        """Return which of these have changed: inotify does not see another host's writes."""
        if not self._checking.acquire(timeout=max(deadline - time.monotonic(), 0)):
            return list(readings)
        try:
            return [name for name, each in readings.items() if not each.is_current()]
        finally:
            self._checking.release()

    def find(self, id_or_name: str, *, even_refused: bool = False) -> Instance:
        """Return the instance that an operator means, or raise InputError."""

        def having(spell: Callable[[Instance], str]) -> list[str]:
            found = self._catalog.by_file.items()
            return sorted(file for file, each in found if _nfc(spell(each)) == _nfc(id_or_name))

        with self._lock:
            files = (
                self._catalog.claimants(("id", canonical_id(id_or_name)))
                or having(lambda each: each.name)
                or self._catalog.claimants(("domain", id_or_name))
                or having(lambda each: reading.stem(each.file) if each.domain_uuid else "")
            )
            refusal = next(filter(None, map(self._catalog.refusal, files)), "")
            if len(files) == 1 and (even_refused or not refusal):
                return self._catalog.by_file[files[0]]
            if refusal:
                raise InputError(refusal)
            problems = [self._assembly.problem_naming(id_or_name), *self._assembly.problems()]
        if files:
            raise InputError(
                f"{' and '.join(files[:5])} have the same name, {quote(id_or_name)}; "
                "give the id instead"
            )
        message = f"no instance in {self.path} has the id or name {quote(id_or_name)}"
        if nearest := next(filter(None, problems), ""):
            message += f"; it may be in a file that is refused: {nearest}"
        raise InputError(message)

    def instances(self, *, even_refused: bool = False) -> list[Instance]:
        """Return the instances that are served, in the order of their names."""
        with self._lock:
            files = () if self._awaits_libvirt else self._catalog.by_file
            found = list(map(self._with_refusal, files))
        return sorted(
            (each for each in found if even_refused or not each.refusal),
            key=lambda instance: (instance.name, instance.id),
        )

    def claimants(self, claim: Claim) -> list[str]:
        """Return the files that make a claim, even if they are refused for it."""
        with self._lock:
            return self._catalog.claimants(claim)

    def problems(self) -> list[str]:
        """Return one line for each thing that is wrong, starting with the file's path."""
        with self._lock:
            return [*filter(None, [self.hang()]), *self._assembly.problems()]

    def warnings(self) -> list[str]:
        """Return one line for each thing that is served, and will not work."""
        with self._lock:
            return self._assembly.warnings(at for _, at in sorted(self._catalog.by_file.items()))


def _nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS stores accents apart


def _canonical(claim: Claim) -> Claim:
    kind, name = claim
    spell = {"id": canonical_id, "domain id": canonical_id, "port": fold_uuid}.get(kind, str)
    return kind, spell(name)
