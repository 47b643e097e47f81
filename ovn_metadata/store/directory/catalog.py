"""A set of instances, indexed, with those that contradict each other left out."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance

Claim = tuple[str, str]  # such as ("port", "web1-eth0")

_MAX_RIVALS_NAMED = 5


class Index(dict[Hashable, list[str]]):
    """Names, by the keys that they have."""

    def move(self, name: str, old: Iterable[Hashable], new: Iterable[Hashable]) -> None:
        """Give `name` the keys `new` in place of `old`."""
        old, new = set(old), set(new)
        for key in old - new:
            self[key].remove(name)
            if not self[key]:
                del self[key]
        for key in new - old:
            self.setdefault(key, []).append(name)

    def having(self, *keys: Hashable) -> list[str]:
        return sorted({name for key in keys for name in self.get(key, ())})


def _is_libvirts(instance: Instance) -> bool:
    """Return whether it has a domain, or waits for one."""
    names_one = instance.domain or instance.domain_uuid
    return bool(instance.domain_id or (names_one and instance.refusal))


def claims(instance: Instance) -> list[Claim]:
    """Return what no other instance may have."""
    # A clone has its original's port, and that must not get the original refused.
    nics = () if _is_libvirts(instance) else instance.nics
    return [
        *(claim for claim in [("id", instance.id), ("domain", instance.domain)] if claim[1]),
        *(claim for nic in nics for claim in instance_file.claims(nic)),
    ]


def mac_ending(mac: str) -> Claim:
    """Return the claim on a MAC's last five octets, which a tap shares with its guest."""
    return "MAC ending", mac[3:].lower()


def _keys(instance: Instance) -> set[Claim]:
    """Return all that an instance is looked up by."""
    found = {
        *claims(instance),
        *([("domain id", instance.domain_id)] if instance.domain_id else []),
    }
    if instance.is_running or not _is_libvirts(instance):
        found.update(mac_ending(nic.mac) for nic in instance.nics if nic.mac and not nic.port)
    for nic in instance.nics if instance.is_running else ():
        found.update((f"running {kind}", name) for kind, name in instance_file.claims(nic))
    return found


class Catalog:
    """Instances by what they claim. Not thread-safe. No cost grows with the number of files."""

    def __init__(self) -> None:
        self.by_file: dict[str, Instance] = {}  # a domain with no file has a stand-in for the path
        self._files_by_claim = Index()
        self._disputed: set[Claim] = set()

    def put(self, file: str, instance: Instance | None) -> None:
        old = self.by_file.pop(file, None)
        self._files_by_claim.move(file, *(_keys(each) if each else () for each in (old, instance)))
        if instance:
            self.by_file[file] = instance
        for claim in (claim for each in (old, instance) if each for claim in claims(each)):
            self._disputed.discard(claim)
            if len(self._files_by_claim.get(claim, ())) > 1:
                self._disputed.add(claim)

    def claimants(self, claim: Claim) -> list[str]:
        """Return the files with a claim. libvirt goes first: a file may be a deleted domain's."""
        kind, name = claim
        first = "domain id" if kind == "id" else f"running {kind}"
        return self._files_by_claim.having((first, name)) or self._files_by_claim.having(claim)

    def refusal(self, file: str) -> str:
        # To prefer one of the claimants would be a guess, and could hand out another's secrets.
        return next(iter(self.disputes(file)), self.by_file[file].refusal)

    def disputes(self, file: str | None = None) -> list[str]:
        """Return a message for each claim that several files make, or that `file` shares."""
        disputed = self._disputed
        if file is not None and disputed:
            disputed = disputed.intersection(claims(self.by_file[file]))
        return [self._describe(claim) for claim in sorted(disputed)]

    def _describe(self, claim: Claim) -> str:
        files = sorted(self._files_by_claim[claim])
        if len(files) > _MAX_RIVALS_NAMED:
            files[_MAX_RIVALS_NAMED:] = [f"{len(files) - _MAX_RIVALS_NAMED} more"]
        return (
            f"{', '.join(files[:-1])} and {files[-1]} claim the same {claim[0]}, {claim[1]}; "
            "they are refused until only one does"
        )
