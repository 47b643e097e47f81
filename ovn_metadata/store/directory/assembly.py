"""Works out which profiles, domain and file belong together, and keeps the catalog of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory.catalog import Catalog
from ovn_metadata.store.directory.reading import Reading
from ovn_metadata.store.format import instance_file, merging
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Domain, Instance, Layer


class _Known(NamedTuple):
    domain: Domain
    layers: list[Layer]  # its own keys, if it has any
    problem: str


class _Parts(NamedTuple):
    """The arguments of `merging.merge`."""

    layers: list[Layer]
    file: str
    domain: Domain | None
    refusal: str


def _known(domain: Domain) -> _Known:
    source = f"<metadata> of domain {domain.name!r}"
    try:
        layers = [instance_file.layer(domain.keys, source, "domain")] if domain.keys else []
    except InputError as error:
        return _Known(domain, [], str(error))
    return _Known(domain, layers, domain.problem)


class Assembly:
    """Not thread-safe. A name is a file's path below the directory."""

    def __init__(self, prefix: str) -> None:
        self.catalog = Catalog()
        self.readings: dict[str, Reading] = {}  # by name
        self.broken: set[str] = set()
        self.follows_libvirt = False
        self._prefix = prefix
        self._domains: dict[str, _Known] = {}  # by UUID
        self._profiles: dict[str, list[str]] = {}  # the names of the files that give each
        self._parts: dict[str, _Parts] = {}  # by the catalog's key, as are the next two
        self._refusals: dict[str, str] = {}
        self._warnings: dict[str, list[str]] = {}

    def update(
        self, readings: Mapping[str, Reading | None], domains: Mapping[str, Domain | None]
    ) -> list[Instance]:
        """Apply all at once, so a renamed file is never its own rival.

        Return the old and the new value of each instance that changed.
        """
        for name, reading in readings.items():
            self.readings.pop(name, None)
            self.broken.discard(name)
            if reading:
                self.readings[name] = reading
                self.broken.update([name] if reading.problem else [])
        for id, domain in domains.items():
            self._domains.pop(id, None)
            if domain:
                self._domains[id] = _known(domain)
        if self.follows_libvirt or any(n.startswith(PROFILES) for n in (*readings, *self.broken)):
            wanted = dict.fromkeys(self._parts) | dict(self._all())
        else:
            wanted = {self._path(name): self._of_file(name, None) for name in readings}
        return [each for key, parts in wanted.items() for each in self._put(key, parts)]

    def _path(self, name: str) -> str:
        return os.path.join(self._prefix, name)

    def _put(self, key: str, parts: _Parts | None) -> Iterable[Instance]:
        if self._parts.get(key) == parts:
            return ()
        old, new = self.catalog.by_file.get(key), merging.merge(*parts) if parts else None
        self.catalog.put(key, new)
        for by_key in (self._parts, self._refusals, self._warnings):
            by_key.pop(key, None)
        if parts and new:
            self._parts[key] = parts
            # A file may wait for its domain.
            if new.refusal and (new.domain_id or not (new.domain and self.follows_libvirt)):
                self._refusals[key] = new.refusal
            if warnings := [*(w for at in new.layers for w in at.warnings), *merging.warnings(new)]:
                self._warnings[key] = warnings
        return filter(None, [old, new]) if old != new else ()

    def _all(self) -> Iterator[tuple[str, _Parts | None]]:
        self._profiles, files = {}, []
        user_data = self.broken - self._broken().keys()
        for name in self.readings:
            if name in user_data and not self.readings[name].layer:
                continue
            if name.startswith(PROFILES):
                profile = name.removeprefix(PROFILES).rpartition(".")[0]
                self._profiles.setdefault(profile, []).append(name)
            else:
                files.append(name)
        by_name = {each.domain.name: each for each in self._domains.values()}
        by_mac: dict[str, list[tuple[_Known, str]]] = {}
        for known in self._domains.values():
            for nic in known.domain.nics if known.domain.is_running else ():
                by_mac.setdefault(nic.mac, []).append((known, nic.port))
        without_file = dict(self._domains)
        for name in files:
            values = layer.values if (layer := self.readings[name].layer) else {}
            if values.get("domain"):
                found = by_name.get(values["domain"])
            elif is_uuid(
                values.get("id", "")
            ):  # it may be a deleted domain's, so a MAC is no proof
                found = self._domains.get(values["id"])
            else:
                fitting = {
                    known.domain.id: known
                    for nic in values.get("nics", ())
                    for known, port in by_mac.get(nic.mac, ())
                    if nic.port in ("", port)
                }
                found = fitting.popitem()[1] if len(fitting) == 1 else None
            without_file.pop(found.domain.id if found else "", None)
            yield self._path(name), self._of_file(name, found)
        broken = self._broken_files()
        for id, known in without_file.items():
            # Without what its file was to say, the guest would be set up wrongly, and for good.
            words = [id, known.domain.name]
            why_pending = next(
                (each.problem for each in broken if any(map(each.may_name, words))), ""
            )
            yield f"domain {id}", self._with_profiles(known.layers, "", known, why_pending)

    def _of_file(self, name: str, known: _Known | None) -> _Parts | None:
        if not (reading := self.readings.get(name)) or not (layer := reading.layer):
            return None
        refusal, domain = "", layer.values.get("domain")
        if domain and not known and self.follows_libvirt:
            refusal = f"{layer.source}: libvirt has no domain {domain!r}"
        elif domain and not known and not layer.values.get("id"):
            line = layer.lines["domain"]
            refusal = f"{layer.source}:{line}: domain: needs [libvirt] uri, or else an 'id'"
        layers = [*(known.layers if known else ()), layer]
        return self._with_profiles(layers, layer.source, known, refusal)

    def _with_profiles(
        self, layers: list[Layer], file: str, known: _Known | None, refusal: str
    ) -> _Parts:
        lister = next((each for each in reversed(layers) if "profiles" in each.values), None)
        listed = lister.values["profiles"] if lister else ()
        profiles, causes = [], [known.problem if known else "", refusal]
        for profile in dict.fromkeys(["default", *listed]):
            readings = [self.readings[name] for name in sorted(self._profiles.get(profile, ()))]
            if len(readings) > 1:
                paths = " and ".join(next(iter(each.stamps)) for each in readings)
                causes.append(f"{paths} are the same profile; keep one")
            elif readings and readings[0].layer:
                profiles.append(readings[0].layer)
            elif readings:
                causes.append(readings[0].problem)
            elif lister and profile in listed:
                causes.append(
                    f"{lister.source}:{lister.lines['profiles']}: there is no profile "
                    f"{profile!r} in {self._prefix}{PROFILES}"
                )
        domain = known.domain if known else None
        return _Parts([*profiles, *layers], file, domain, next(filter(None, causes), ""))

    def _broken(self) -> dict[str, Reading]:
        # User data is often YAML too, and may lie among the instance files.
        named = {
            os.path.normpath(path)
            for reading in (self.readings.values() if self.broken else ())
            for path in list(reading.stamps)[1:]
        }
        return {
            name: self.readings[name]
            for name in sorted(self.broken)
            if os.path.normpath(self._path(name)) not in named
        }

    def _broken_files(self) -> list[Reading]:
        return [each for name, each in self._broken().items() if not name.startswith(PROFILES)]

    def why_pending(self, word: str) -> str:
        """Return what is wrong with a file that may be meant for the guest known by `word`."""
        if not any(self.readings[name].may_name(word) for name in self.broken):
            return ""
        return next((each.problem for each in self._broken_files() if each.may_name(word)), "")

    def problems(self) -> list[str]:
        broken = [
            each.problem + (" (its last good content is still served)" if each.layer else "")
            for each in self._broken().values()
        ]
        refusals = sorted(self._refusals.values())
        return list(dict.fromkeys([*broken, *refusals, *self.catalog.disputes()]))

    def warnings(self) -> list[str]:
        profiles = (self.readings[name].layer for each in self._profiles.values() for name in each)
        found = [warning for layer in profiles if layer for warning in layer.warnings]
        found += [warning for key in sorted(self._warnings) for warning in self._warnings[key]]
        return list(dict.fromkeys(found))
