"""Whether an instance is on the host that asks for it, as far as a hypervisor cannot forge that.

Under OVN's RBAC a hypervisor may still write `chassis`, `additional_chassis` and `options` of any
port, and choose its own `hostname`. Its name, and the columns `external_ids`, `requested_chassis`
and `requested_additional_chassis`, are beyond it.
"""

from __future__ import annotations

import logging
from typing import Any
from uuid import UUID

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.http.wire import Claim, Refused
from ovn_metadata.ovn.southbound.bindings import GUEST_TYPES
from ovn_metadata.ovs.database import Database
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import canonical_id
from ovn_metadata.system.compat import references, string_map
from ovn_metadata.system.log_once import LogOnce

LOG = logging.getLogger(__name__)

Owner = tuple[str, str]  # an instance's id and project

_BOUND = ("chassis", "additional_chassis")
_REQUESTED = ("requested_chassis", "requested_additional_chassis")
_COLUMNS = {
    "Connection": ["role"],
    "Chassis": ["name", "hostname"],
    "Port_Binding": ["logical_port", "external_ids", "options", *_BOUND, *_REQUESTED],
}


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


class Southbound:
    """A replica of every guest's port. Safe in any thread."""

    def __init__(self, remote: Remote) -> None:
        self._database = Database(
            remote,
            "OVN_Southbound",
            _COLUMNS,
            on_change=self._follow,
            conditions={"Port_Binding": [["type", "==", each] for each in GUEST_TYPES]},
            asks_leader=True,
        )
        self._ports: dict[str, UUID] = {}  # by name; some may have gone since
        self._chassis: dict[str, Any] = {}  # rows, by name
        self._hostnames: dict[str, list[str]] = {}  # the names of the chassis that have each
        self._warnings = LogOnce(LOG)
        self._database.start()

    def catch_up(self) -> None:
        """Refuse unless the leader confirms the replica. A stale one would name a former owner."""
        try:
            self._database.catch_up_with_server()
        except DatabaseError as error:
            raise Refused(503, str(error)) from None

    def owner(self, port: str, host: str, *, is_listed: bool) -> tuple[str, str]:
        """Return the instance and project in the row of a port that is on `host`, or refuse.

        `is_listed` says that the instance's file allows the host, so the port need not request it.
        """
        self.catch_up()
        with self._database.read() as tables:
            row = tables["Port_Binding"].rows.get(self._ports.get(port))
            chassis = self._chassis.get(host)
            if not chassis:
                raise Refused(403, "no chassis in the southbound has the certificate's name")
            if not row or row.logical_port != port or chassis.uuid not in self._in(row, _BOUND):
                raise Refused(403, f"port {port!r} is not bound to that host")
            self._check_request(row, chassis, is_listed=is_listed)
            ids = string_map(row, "external_ids")
            return ids.get("neutron:device_id", ""), ids.get("neutron:project_id", "")

    def _in(self, row: Any, columns: tuple[str, ...]) -> list[UUID]:
        return [
            chassis
            for column in columns
            if self._database.has_column("Port_Binding", column)
            for chassis in references(row, column)
        ]

    def _check_request(self, row: Any, chassis: Any, *, is_listed: bool) -> None:
        port, resolved = row.logical_port, self._in(row, _REQUESTED)
        names = set(string_map(row, "options").get("requested-chassis", "").split(",")) - {""}
        can_resolve = self._database.has_column("Port_Binding", _REQUESTED[0])
        if not names and not resolved:
            if not is_listed:
                raise Refused(
                    403,
                    f"port {port!r} has no requested-chassis, so any hypervisor can bind it; set "
                    "options:requested-chassis on it, or 'hosts' in its instance's file",
                )
        elif names.isdisjoint([chassis.name, chassis.hostname]) or (
            can_resolve and chassis.uuid not in resolved
        ):
            raise Refused(403, f"port {port!r} is bound there against its requested-chassis")
        elif chassis.name not in names and len(rivals := self._hostnames[chassis.hostname]) > 1:
            raise Refused(
                403,
                f"port {port!r} requests hostname {chassis.hostname!r}, which the chassis "
                f"{sorted(rivals)[:5]} all have; delete those that are stale or false",
            )

    def _follow(self) -> None:
        if self._database.live:
            tables, changes = self._database.tables, self._database.take_changes()
            rows = tables["Port_Binding"].rows
            if changes is None or len(self._ports) > 2 * len(rows):
                self._ports = {row.logical_port: uuid for uuid, row in rows.items()}
            else:
                changed = (rows[uuid] for uuid in changes.get("Port_Binding", ()) if uuid in rows)
                self._ports.update((row.logical_port, row.uuid) for row in changed)
            if changes is None or "Chassis" in changes:
                self._chassis = {row.name: row for row in tables["Chassis"].rows.values()}
                self._hostnames = {}
                for name, row in self._chassis.items():
                    self._hostnames.setdefault(row.hostname, []).append(name)
            if any(row.role for row in tables["Connection"].rows.values()):
                self._warnings.forget("rbac")
            else:
                self._warnings.warn(
                    "rbac",
                    f"RBAC is off in {self._database}: no connection has a role, so one broken "
                    "hypervisor can get any instance's tokens; see 'ovn-sbctl set-connection "
                    "role=ovn-controller'",
                )
