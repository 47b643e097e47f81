"""Works out which profiles, domain and file belong together, and keeps the catalog of them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

from ovn_metadata.errors import InputError
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory.catalog import Catalog
from ovn_metadata.store.directory.reading import Reading, stem, word
from ovn_metadata.store.format import instance_file, merging
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Domain, Instance, Layer


class _Domain(NamedTuple):
    domain: Domain
    layers: list[Layer]  # its own keys, if it has any
    problem: str
    words: list[str]  # by which a broken file may name it


class _Parts(NamedTuple):
    """The arguments of `merging.merge`."""

    layers: list[Layer]
    file: str
    domain: Domain | None
    refusal: str


class _Index(dict[str, set[str]]):
    """The names of files, by something that they have."""

    def move(self, name: str, old: Iterable[str], new: Iterable[str]) -> None:
        for key in set(old):
            self[key].remove(name)
            if not self[key]:
                del self[key]
        for key in new:
            self.setdefault(key, set()).add(name)

    def having(self, keys: Iterable[str]) -> list[str]:
        return sorted({name for key in keys for name in self.get(key, ())})


def _parsed(domain: Domain) -> _Domain:
    source = f"<metadata> of domain {domain.name!r}"
    words = [word(each) for each in [domain.id, domain.name, *(nic.mac for nic in domain.nics)]]
    try:
        layers = [instance_file.layer(domain.keys, source, "domain")] if domain.keys else []
    except InputError as error:
        return _Domain(domain, [], str(error), words)
    return _Domain(domain, layers, domain.problem, words)


def _selectors(reading: Reading) -> list[str]:
    """Return what a file chooses its domain by."""
    values = reading.layer.values if reading.layer else {}
    if uuid := values.get("domain_uuid"):
        return [f"uuid {uuid}"]
    if name := values.get("domain"):
        return [f"name {name}"]
    macs = [f"{nic.mac} {nic.port}" for nic in values.get("nics", ())]
    if is_uuid(id := values.get("id", "")):  # it may be a deleted domain's, so a MAC is no proof
        return [f"uuid {id}", *(f"unproven {mac}" for mac in macs)]
    return macs


def _mac_selectors(domain: Domain) -> list[str]:
    nics = domain.nics if domain.is_running else ()
    return [f"{nic.mac} {port}" for nic in nics for port in {"", nic.port}]


class Assembly:
    """Makes instances of readings and domains. Not thread-safe.

    A name is a file's path below the directory. An update's cost follows the files in it and the
    number of domains and profiles, never the number of files.
    """

    def __init__(self, prefix: str) -> None:
        self.catalog = Catalog()
        self.readings: dict[str, Reading] = {}  # by name
        self.users = _Index()  # by the path of a file that they name
        self.has_domains = False  # libvirt is followed, and has answered
        self.listing_problem = ""  # why the directory cannot be listed
        self._prefix = prefix
        self._broken: set[str] = set()
        self._by_word, self._by_selector, self._by_named = _Index(), _Index(), _Index()
        self._profile_names: set[str] = set()
        self._profiles: dict[str, list[Layer | str]] = {}  # each file's layer, or its problem
        self._domains: dict[str, _Domain] = {}  # by UUID
        self._domain_of: dict[str, _Domain] = {}  # by the name of a file
        self._parts: dict[str, _Parts] = {}  # by the catalog's key, as are the next two
        self._refusals: dict[str, str] = {}
        self._warnings: dict[str, list[str]] = {}

    def update(
        self, readings: Mapping[str, Reading | None], domains: Mapping[str, Domain | None] | None
    ) -> tuple[list[Instance], set[str]]:
        """Apply all at once, so that a renamed file is never its own rival.

        Return the old and the new value of each instance that changed, and the files whose
        profiles changed. Those may be thousands, so the caller passes them in again in batches.
        """
        is_first_answer = domains is not None and not self.has_domains
        self.has_domains |= is_first_answer
        domains = domains or {}
        for name, reading in readings.items():
            self._put_reading(name, reading)
        for id, domain in domains.items():
            self._domains.pop(id, None)
            if domain:
                self._domains[id] = _parsed(domain)
        outdated = self._update_profiles()
        if is_first_answer:  # the refusal of a file that has no domain reads differently now
            readings = {**dict.fromkeys(self._awaiting_domains()), **readings}
        before, self._domain_of = self._domain_of, self._match_domains()
        names = {n for n in {*before, *self._domain_of} if before.get(n) != self._domain_of.get(n)}
        names.update(readings)
        wanted = {os.path.join(self._prefix, name): self._of_file(name) for name in names}
        with_file = {each.domain.id for each in self._domain_of.values()}
        for id in {*domains, *self._domains}:
            needs_one = id in self._domains and id not in with_file
            wanted[f"domain {id}"] = self._of_domain(self._domains[id]) if needs_one else None
        changed = [each for key, parts in wanted.items() for each in self._put(key, parts)]
        return changed, outdated - names

    def _awaiting_domains(self) -> list[str]:
        found = self.catalog.by_file.values()
        return [at.file.removeprefix(self._prefix) for at in found if at.domain or at.domain_uuid]

    def _put_reading(self, name: str, reading: Reading | None) -> None:
        old, new = self.readings.pop(name, Reading({})), reading or Reading({})
        self.users.move(name, old.named, new.named)
        self._by_named.move(name, *(map(os.path.normpath, each.named) for each in (old, new)))
        self._broken.discard(name)
        self._profile_names.discard(name)
        if not name.startswith(PROFILES):
            self._by_word.move(name, old.words, new.words)
            self._by_selector.move(name, _selectors(old), _selectors(new))
        elif reading:
            self._profile_names.add(name)
        if reading:
            self.readings[name] = reading
        if new.problem:
            self._broken.add(name)

    def _update_profiles(self) -> set[str]:
        """Return the names of the files that use a profile which has changed."""
        before, self._profiles = self._profiles, {}
        for name in sorted(self._profile_names):
            if outcome := self.readings[name].layer or self.problem_of(name):
                self._profiles.setdefault(stem(name), []).append(outcome)
        changed = {n for n in {*before, *self._profiles} if before.get(n) != self._profiles.get(n)}
        return {
            each.file.removeprefix(self._prefix)
            for each in (self.catalog.by_file.values() if changed else ())
            if each.file and not changed.isdisjoint(["default", *each.profiles])
        }

    def _match_domains(self) -> dict[str, _Domain]:
        """Return the domain of each file that has exactly one."""
        found: dict[str, list[_Domain]] = {}
        for each in self._domains.values():
            domain = each.domain
            selectors = [f"uuid {domain.id}", f"name {domain.name}", *_mac_selectors(domain)]
            for name in self._by_selector.having(selectors):
                found.setdefault(name, []).append(each)
        return {name: matches[0] for name, matches in found.items() if len(matches) == 1}

    def _put(self, key: str, parts: _Parts | None) -> Iterable[Instance]:
        if self._parts.get(key) == parts:
            return ()
        old, new = self.catalog.by_file.get(key), merging.merge(*parts) if parts else None
        self.catalog.put(key, new)
        for by_key in (self._parts, self._refusals, self._warnings):
            by_key.pop(key, None)
        if parts and new:
            self._parts[key] = parts
            # That is no fault: its domain may be defined later, or be on another host.
            awaits_domain = self.has_domains and (new.domain or new.domain_uuid)
            if new.refusal and (new.domain_id or not awaits_domain):
                self._refusals[key] = new.refusal
            if warnings := [*(w for at in new.layers for w in at.warnings), *merging.warnings(new)]:
                self._warnings[key] = warnings
        return filter(None, [old, new]) if old != new else ()

    def _of_file(self, name: str) -> _Parts | None:
        reading, known = self.readings.get(name), self._domain_of.get(name)
        if not reading or not (layer := reading.layer) or name.startswith(PROFILES):
            return None
        refusal, values = "", layer.values
        domain = None if known else values.get("domain") or values.get("domain_uuid")
        if domain and self.has_domains:
            refusal = f"{layer.source}: libvirt has no domain {domain!r}"
        elif domain and not (values.get("id") or values.get("domain_uuid")):
            line = layer.lines["domain"]
            refusal = f"{layer.source}:{line}: domain: needs [libvirt] uri, or else an 'id'"
        layers = [*(known.layers if known else ()), layer]
        return self._with_profiles(layers, layer.source, known, refusal)

    def _of_domain(self, known: _Domain) -> _Parts:
        """Without what its file was to say, a guest would be set up wrongly, and for good."""
        refusal = self.listing_problem or self._problem_naming(known.words)
        domain = known.domain
        for name in self._by_selector.having(f"unproven {mac}" for mac in _mac_selectors(domain)):
            if name not in self._domain_of:
                refusal = refusal or (
                    f"{self._prefix}{name}: has a MAC of domain {domain.name!r}, but another UUID "
                    f"as its id; if it is for that domain, add 'domain_uuid: {domain.id}', and if "
                    "it is a deleted domain's, remove it"
                )
        return self._with_profiles(known.layers, "", known, refusal)

    def _with_profiles(
        self, layers: list[Layer], file: str, known: _Domain | None, refusal: str
    ) -> _Parts:
        lister = next((each for each in reversed(layers) if "profiles" in each.values), None)
        listed = [name for name in lister.values["profiles"] if name != "default"] if lister else []
        found = {name: self._profile(name, lister) for name in listed}
        wants_default = True
        for each in [*found.values(), *layers]:
            if isinstance(each, Layer):
                wants_default = each.values.get("default_profile", wants_default)
        is_listed = lister and "default" in lister.values["profiles"]
        if is_listed or (wants_default and "default" in self._profiles):
            found = {"default": self._profile("default", lister), **found}
        causes = [known.problem if known else "", refusal]
        causes += [each for each in found.values() if isinstance(each, str)]
        profiles = [each for each in found.values() if isinstance(each, Layer)]
        domain = known.domain if known else None
        return _Parts([*profiles, *layers], file, domain, next(filter(None, causes), ""))

    def _profile(self, name: str, lister: Layer | None) -> Layer | str:
        """Return a profile, or why it cannot be used."""
        if len(outcomes := self._profiles.get(name, [])) > 1:
            paths = [self._prefix + each for each in self._profile_names if stem(each) == name]
            return f"{' and '.join(sorted(paths))} are the same profile; keep one"
        if outcomes:
            return outcomes[0]
        assert lister
        place = f"{lister.source}:{lister.lines['profiles']}"
        return f"{place}: there is no profile {name!r} in {self._prefix}{PROFILES}"

    def problem_of(self, name: str) -> str:
        """Return why a file is broken. User data is often YAML too, and may lie among the files."""
        is_broken = name in self._broken and os.path.join(self._prefix, name) not in self._by_named
        return self.readings[name].problem if is_broken else ""

    def problem_naming(self, text: str) -> str:
        """Return why a file is broken that may be for the guest with this id, port, tap or MAC."""
        return self._problem_naming([word(text)]) if self._broken else ""

    def _problem_naming(self, words: Iterable[str]) -> str:
        return next(filter(None, map(self.problem_of, self._by_word.having(words))), "")

    def unopened(self) -> Set[str]:
        """Return the names of the files of which nothing could be read."""
        return {name for name in self._broken if not self.readings[name].digest}

    def problems(self) -> list[str]:
        broken = map(self.problem_of, sorted(self._broken))
        refusals = sorted(self._refusals.values())
        found = [self.listing_problem, *broken, *refusals, *self.catalog.disputes()]
        return list(dict.fromkeys(filter(None, found)))

    def warnings(self) -> list[str]:
        profiles = (each for files in self._profiles.values() for each in files)
        found = [line for each in profiles if isinstance(each, Layer) for line in each.warnings]
        found += [line for key in sorted(self._warnings) for line in self._warnings[key]]
        return list(dict.fromkeys(found))
