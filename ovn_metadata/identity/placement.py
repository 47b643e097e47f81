"""Whether an instance is on the host that asks for it, and whose it is."""

from __future__ import annotations

from collections.abc import Callable

from ovn_metadata.identity.claim import Claim, Refused
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import canonical_id

Owner = tuple[str, str]  # an instance's id and project


class Placement:
    """`bound(port, host)` is the southbound's word; None where there is no OVN."""

    def __init__(self, files: InstanceDirectory, bound: Callable[[str, str], Owner] | None) -> None:
        self._files, self._bound = files, bound

    def confirm(self, claim: Claim, host: str) -> Owner:
        """Return the claim's ids as our own sources spell them, or refuse."""
        instance = self._files.latest(claim.instance)
        if not instance and (
            why_pending := self._files.why_pending(("id", canonical_id(claim.instance)))
        ):
            raise Refused(503, why_pending)  # its `hosts` may leave this one out
        if instance and instance.hosts:
            if host not in instance.hosts:
                raise Refused(403, "the instance's file does not have that name in 'hosts'")
            if _is_claimed(owner := (instance.id, instance.project), claim):
                return owner
        if not self._bound:
            raise Refused(403, "no instance file has that id and project, and a key 'hosts'")
        owner = self._bound(claim.port, host)
        if not owner[0] and (instance := self._files.by_port(claim.port)):
            owner = instance.id, instance.project
        if not _is_claimed(owner, claim):
            raise Refused(403, f"port {claim.port!r} belongs to another instance or project")
        return owner


def _is_claimed(owner: Owner, claim: Claim) -> bool:
    return [*map(canonical_id, owner)] == [*map(canonical_id, [claim.instance, claim.project])]
