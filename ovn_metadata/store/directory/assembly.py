"""Works out which profiles, domain and file belong together, and keeps the catalog of them."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping

from ovn_metadata.errors import InputError
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory.catalog import Catalog, Index
from ovn_metadata.store.directory.reading import Reading, stem, word
from ovn_metadata.store.format import instance_file, merging
from ovn_metadata.store.format.instance_file import PROFILES
from ovn_metadata.store.instance import Domain, Instance, Layer

_Parts = tuple[list[Layer], str, Domain | None, str]  # the arguments of `merging.merge`


def _keys(name: str, reading: Reading | None) -> Iterator[Hashable]:
    """Yield what a file is looked up by: its state, the files it names, and its domain."""
    if not reading:
        return
    for path in reading.named:
        yield from [("names", path), ("names", os.path.normpath(path))]
    if reading.problem:
        yield from ["broken"] if reading.digest else ["broken", "unopened"]
    if name.startswith(PROFILES):
        yield "profile"
        return
    yield from (("word", each) for each in reading.words)
    values = reading.layer.values if reading.layer else {}
    macs = [(nic.mac, nic.port) for nic in values.get("nics", ())]
    if key := next(filter(values.get, ["domain_uuid", "domain"]), ""):
        yield from ["needs a domain", (key, values[key])]
    elif is_uuid(values.get("id", "")):  # it may be a deleted domain's, so a MAC is no proof
        yield from [("domain_uuid", values["id"]), *(("unproven", *each) for each in macs)]
    else:
        yield from (("mac", *each) for each in macs)


def _mac_keys(kind: str, domain: Domain) -> list[tuple[str, ...]]:
    nics = domain.nics if domain.is_running else ()
    return [(kind, nic.mac, port) for nic in nics for port in {"", nic.port}]


class Assembly:
    """Makes instances of readings and domains. Not thread-safe.

    A name is a file's path below the directory. An update's cost follows the files in it and the
    number of domains and profiles, never the number of files.
    """

    def __init__(self, prefix: str) -> None:
        self.catalog = Catalog()
        self.readings: dict[str, Reading] = {}  # by name
        self.index = Index()  # of those, by `_keys`
        self.has_domains = False  # libvirt is followed, and has answered
        self.listing_problem = ""  # why the directory cannot be listed
        self._prefix = prefix
        self._profiles: dict[str, dict[str, Layer | str]] = {}  # each file's layer, or its problem
        self._domains: dict[str, Domain] = {}  # by UUID, as is the next
        self._domain_layers: dict[str, Layer] = {}
        self._domain_of: dict[str, Domain] = {}  # by the name of a file
        self._parts: dict[str, _Parts] = {}  # by the catalog's key

    def update(
        self, readings: Mapping[str, Reading | None], domains: Mapping[str, Domain | None] | None
    ) -> tuple[list[Instance], set[str]]:
        """Apply all at once, so that a renamed file is never its own rival.

        Return the old and the new value of each instance that changed, and the files whose
        profiles changed. Those may be thousands, so the caller passes them in again in batches.
        """
        names = set(readings)
        for name, reading in readings.items():
            self.index.move(name, _keys(name, self.readings.pop(name, None)), _keys(name, reading))
            if reading:
                self.readings[name] = reading
        if domains is not None and not self.has_domains:
            self.has_domains = True
            names.update(self.index.having("needs a domain"))
        for id, domain in (domains or {}).items():
            self._put_domain(id, domain)
        outdated = self._update_profiles()
        before, self._domain_of = self._domain_of, self._match_domains()
        names |= {n for n in {*before, *self._domain_of} if before.get(n) != self._domain_of.get(n)}
        wanted = {os.path.join(self._prefix, name): self._of_file(name) for name in names}
        without_file = self._domains.keys() - {each.id for each in self._domain_of.values()}
        for id in {*(domains or {}), *self._domains}:
            wanted[f"domain {id}"] = self._of_domain(id) if id in without_file else None
        changed = [each for key, parts in wanted.items() for each in self._put(key, parts)]
        return changed, outdated - names

    def _put_domain(self, id: str, domain: Domain | None) -> None:
        self._domains.pop(id, None)
        self._domain_layers.pop(id, None)
        if domain:
            self._domains[id], source = domain, f"<metadata> of domain {domain.name!r}"
            try:
                if domain.keys:
                    self._domain_layers[id] = instance_file.layer(domain.keys, source, "domain")
            except InputError as error:
                self._domains[id] = dataclasses.replace(domain, problem=str(error))

    def _update_profiles(self) -> set[str]:
        """Return the names of the files that use a profile which has changed."""
        before, self._profiles = self._profiles, {}
        for name in self.index.having("profile"):
            if outcome := self.readings[name].layer or self.problem_of(name):
                self._profiles.setdefault(stem(name), {})[self._prefix + name] = outcome
        changed = {n for n in {*before, *self._profiles} if before.get(n) != self._profiles.get(n)}
        return {
            each.file.removeprefix(self._prefix)
            for each in (self.catalog.by_file.values() if changed else ())
            if each.file and not changed.isdisjoint(["default", *each.profiles])
        }

    def _match_domains(self) -> dict[str, Domain]:
        """Return the domain of each file that has exactly one."""
        found: dict[str, list[Domain]] = {}
        for each in self._domains.values():
            keys = [("domain_uuid", each.id), ("domain", each.name), *_mac_keys("mac", each)]
            for name in self.index.having(*keys):
                found.setdefault(name, []).append(each)
        return {name: matches[0] for name, matches in found.items() if len(matches) == 1}

    def _put(self, key: str, parts: _Parts | None) -> Iterable[Instance]:
        is_same = self._parts.pop(key, None) == parts
        if parts:
            self._parts[key] = parts
        if is_same:
            return ()
        old, new = self.catalog.by_file.get(key), merging.merge(*parts) if parts else None
        self.catalog.put(key, new)
        return filter(None, [old, new]) if old != new else ()

    def _of_file(self, name: str) -> _Parts | None:
        reading, domain = self.readings.get(name), self._domain_of.get(name)
        if not reading or not (layer := reading.layer) or name.startswith(PROFILES):
            return None
        refusal, values = "", layer.values
        missing = None if domain else values.get("domain") or values.get("domain_uuid")
        if missing and self.has_domains:
            refusal = f"{layer.source}: libvirt has no domain {missing!r}"
        elif missing and not (values.get("id") or values.get("domain_uuid")):
            line = layer.lines["domain"]
            refusal = f"{layer.source}:{line}: domain: needs [libvirt] uri, or else an 'id'"
        return self._with_profiles(layer, domain, refusal)

    def _of_domain(self, id: str) -> _Parts:
        """Refuse a domain that may be meant to have a file: a first boot cannot be taken back."""
        domain = self._domains[id]
        names = [id, domain.name, *(nic.mac for nic in domain.nics)]
        refusal = self.listing_problem or self.problem_naming(*names)
        for name in self.index.having(*_mac_keys("unproven", domain)):
            if not refusal and name not in self._domain_of:
                refusal = (
                    f"{self._prefix}{name}: has a MAC of domain {domain.name!r}, but another UUID "
                    f"as its id; if it is for that domain, add 'domain_uuid: {id}', and if it is a "
                    "deleted domain's, remove it"
                )
        return self._with_profiles(None, domain, refusal)

    def _with_profiles(self, file: Layer | None, domain: Domain | None, refusal: str) -> _Parts:
        layers = list(filter(None, [self._domain_layers.get(domain.id) if domain else None, file]))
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
        causes = [domain.problem if domain else "", refusal]
        causes += [each for each in found.values() if isinstance(each, str)]
        profiles = [each for each in found.values() if isinstance(each, Layer)]
        source = file.source if file else ""
        return [*profiles, *layers], source, domain, next(filter(None, causes), "")

    def _profile(self, name: str, lister: Layer | None) -> Layer | str:
        """Return a profile, or why it cannot be used."""
        if len(outcomes := self._profiles.get(name, {})) > 1:
            return f"{' and '.join(outcomes)} are the same profile; keep one"
        if outcomes:
            return next(iter(outcomes.values()))
        assert lister
        place = f"{lister.source}:{lister.lines['profiles']}"
        return f"{place}: there is no profile {name!r} in {self._prefix}{PROFILES}"

    def problem_of(self, name: str) -> str:
        """Return why a file is broken. User data is often YAML too, and may lie among the files."""
        is_named = ("names", os.path.join(self._prefix, name)) in self.index
        return self.readings[name].problem if name in self.readings and not is_named else ""

    def problem_naming(self, *texts: str) -> str:
        """Return why a file is broken that may be for a guest with these ids, ports or MACs."""
        keys = (("word", word(text)) for text in texts) if "broken" in self.index else ()
        return next(filter(None, map(self.problem_of, self.index.having(*keys))), "")

    def problems(self) -> list[str]:
        # A file that waits for its domain is no fault: that may come later, or be on another host.
        refusals = sorted(
            each.refusal
            for each in self.catalog.by_file.values()
            if each.refusal
            and (each.domain_id or not (self.has_domains and (each.domain or each.domain_uuid)))
        )
        broken = map(self.problem_of, self.index.having("broken"))
        found = [self.listing_problem, *broken, *refusals, *self.catalog.disputes()]
        return list(dict.fromkeys(filter(None, found)))

    def warnings(self, instances: Iterable[Instance]) -> list[str]:
        """Return the warnings about these instances, and about all profiles."""
        profiles = (self.readings[name].layer for name in self.index.having("profile"))
        found = [line for each in profiles if each for line in each.warnings]
        for each in instances:
            found += [
                *(line for at in each.layers for line in at.warnings),
                *merging.warnings(each),
            ]
        return list(dict.fromkeys(found))
