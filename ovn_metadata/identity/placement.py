"""Whether an instance is on the host that asks for it, and whose it is."""

from __future__ import annotations

from ovn_metadata.identity.claim import Claim, Refused
from ovn_metadata.identity.southbound import Southbound
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import canonical_id

Owner = tuple[str, str]  # an instance's id and project


class Placement:
    """Confirms a claim by the instance files, and by the southbound where there is one."""

    def __init__(self, files: InstanceDirectory, southbound: Southbound | None) -> None:
        self._files, self._southbound = files, southbound

    def check(self) -> None:
        """Refuse if no port could be confirmed now."""
        if self._southbound:
            self._southbound.catch_up()

    def confirm(self, claim: Claim, host: str) -> Owner:
        """Return the claim's ids as our own sources spell them, or refuse."""
        instance, is_listed = self._files.latest(claim.instance), False
        if isinstance(instance, str):
            if instance:  # its file cannot be used, and its `hosts` may leave this one out
                raise Refused(503, instance)
        elif is_listed := bool(instance.hosts):
            if host not in instance.hosts:
                raise Refused(403, "the instance's file does not have that name in 'hosts'")
            if _is_claimed(owner := (instance.id, instance.project), claim):
                return owner
        if not self._southbound:
            raise Refused(403, "no instance file has that id and project, and a key 'hosts'")
        owner = self._southbound.owner(claim.port, host, is_listed=is_listed)
        if not owner[0] and (named := self._files.by_port(claim.port)):
            owner = named.id, named.project
        if not _is_claimed(owner, claim):
            raise Refused(403, f"port {claim.port!r} belongs to another instance or project")
        return owner


def _is_claimed(owner: Owner, claim: Claim) -> bool:
    return [*map(canonical_id, owner)] == [*map(canonical_id, [claim.instance, claim.project])]
