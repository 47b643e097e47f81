"""The instances of a set of files, indexed, with those that contradict each other left out."""

from __future__ import annotations

from ovn_metadata.store.format import instance_file
from ovn_metadata.store.instance import Instance

Claim = tuple[str, str]  # such as ("port", "web1-eth0")

_MAX_RIVALS_NAMED = 5


def claims(instance: Instance) -> list[Claim]:
    return [
        ("id", instance.id),
        *(claim for nic in instance.nics for claim in instance_file.claims(nic)),
    ]


class Catalog:
    """Not thread-safe. A change or a look-up costs the same however many files there are."""

    def __init__(self) -> None:
        self.by_file: dict[str, Instance] = {}
        self._files_by_claim: dict[Claim, list[str]] = {}
        self._disputed: set[Claim] = set()

    def put(self, file: str, instance: Instance | None) -> None:
        if old := self.by_file.pop(file, None):
            for claim in claims(old):
                files = self._files_by_claim[claim]
                files.remove(file)
                if len(files) < 2:
                    self._disputed.discard(claim)
                if not files:
                    del self._files_by_claim[claim]
        if instance:
            self.by_file[file] = instance
            for claim in claims(instance):
                files = self._files_by_claim.setdefault(claim, [])
                files.append(file)
                if len(files) > 1:
                    self._disputed.add(claim)

    def claimants(self, claim: Claim) -> list[str]:
        return self._files_by_claim.get(claim, [])

    def owner(self, claim: Claim) -> Instance | None:
        files = self.claimants(claim)
        return self.by_file[files[0]] if files and not self.is_refused(files[0]) else None

    def is_refused(self, file: str) -> bool:
        # To prefer one of the claimants would be a guess, and could hand out another's secrets.
        return bool(self._disputed) and not self._disputed.isdisjoint(claims(self.by_file[file]))

    def disputes(self, file: str | None = None) -> list[str]:
        """Return a message for each claim that several files make, or that `file` shares."""
        disputed = self._disputed
        if file is not None:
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
