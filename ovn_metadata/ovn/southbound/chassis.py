"""What we write in our own chassis rows: the served networks, and the heartbeat for Neutron."""

from __future__ import annotations

import logging
import random
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Set
from typing import Any

from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs.database import Database, Tables

LOG = logging.getLogger(__name__)

NETWORKS_KEY = "neutron-metadata-proxy-networks"
AGENT_ID_KEY = "neutron:ovn-metadata-id"
HEARTBEAT_KEY = "neutron:ovn-metadata-sb-cfg"
BRIDGE_KEY = "neutron:ovn-bridge"
# Those of Neutron's newer, combined agent. Its server looks at them first, and would miss ours.
_MASKING_KEYS = (
    "neutron:ovn-neutron-agent-id",
    "neutron:ovn-neutron-agent-sb-cfg",
    "neutron:description-neutron-agent",
)
_CHASSIS_NAMES = uuid.UUID("d34bf9f6-da32-4871-9af8-15a4626b41ab")

_RBAC_HINT = "RBAC forbids it; the common name of ovn_sb_certificate must be the chassis's name"

PAUSE_AFTER_WRITE_S = 0.2  # every hypervisor is sent each write, so changes are gathered
PAUSE_AFTER_FAILURE_S = 5

Edits = Mapping[str, str | None]  # None deletes the key


def agent_id(chassis: str) -> str:
    """Return the id by which Neutron knows the metadata agent of a chassis."""
    try:
        base = uuid.UUID(chassis)
    except ValueError:
        base = uuid.uuid5(_CHASSIS_NAMES, chassis)
    return str(uuid.uuid5(base, "metadata_agent"))


def published_networks(external_ids: Mapping[str, str]) -> frozenset[str]:
    return frozenset(filter(None, external_ids.get(NETWORKS_KEY, "").split(",")))


def own_row(tables: Tables, table: str, chassis: str) -> Any:
    rows = tables[table].rows.values() if table in tables else ()
    return next((row for row in rows if row.name == chassis), None)


def edit_external_ids(database: Database, table: str, chassis: str, edits: Edits) -> None:
    """Change single keys, and leave those of others alone."""

    def edit(txn: Any, tables: Tables) -> None:
        if row := own_row(tables, table, chassis):
            for key, value in edits.items():
                if value is None:
                    row.delkey("external_ids", key)
                else:
                    row.setkey("external_ids", key, value)

    database.transact(edit)


class Registration:
    """Keeps both rows right, in a thread of its own. `identity` returns our name and bridge."""

    def __init__(
        self,
        database: Database,
        identity: Callable[[], tuple[str, str]],
        agent_down_time_s: int,
        publishes: bool,
        on_change: Callable[[], None],
    ) -> None:
        self._database, self._identity, self._on_change = database, identity, on_change
        self._publishes = publishes
        self._spread_s = max(3, min(10, agent_down_time_s // 3))
        self._wanted: tuple[Set[str], Set[str] | None] = (frozenset(), None)
        self._published: frozenset[str] = frozenset()
        self._heartbeat_at: float | None = 0.0  # the first is sent at once
        self._errors: dict[str, str] = {}
        self._woken = threading.Event()

    def start(self) -> None:
        threading.Thread(target=self._run, name="chassis", daemon=True).start()

    def wake(self) -> None:
        self._woken.set()

    def publish(self, served: Set[str], undecided: Set[str] | None) -> None:
        if (served, undecided) != self._wanted:
            self._wanted = (served, undecided)
            self.wake()

    def is_published(self, attachment: str) -> bool:
        # A row that we may not write must not keep a namespace for ever.
        return attachment in self._published and "Chassis" not in self._errors

    def _run(self) -> None:
        while True:
            self._woken.clear()
            if self._database.live and self._write_what_differs():
                time.sleep(PAUSE_AFTER_FAILURE_S if self._errors else PAUSE_AFTER_WRITE_S)
                continue
            waits = self._heartbeat_at and self._database.live
            self._woken.wait(
                max(0, (self._heartbeat_at or 0) - time.monotonic()) if waits else None
            )

    def _write_what_differs(self) -> bool:
        chassis, bridge = self._identity()
        with self._database.read() as tables:
            found = {
                table: row.external_ids
                for table in ("Chassis", "Chassis_Private")
                if (row := own_row(tables, table, chassis))
            }
            heartbeat_table = "Chassis_Private" if "Chassis_Private" in tables else "Chassis"
            ping = max((row.nb_cfg for row in tables["SB_Global"].rows.values()), default=0)
        published = published_networks(found.get("Chassis", {}))
        networks = self._networks(published)
        self._note_published(published | networks if "Chassis" in found else frozenset())
        wanted = {"Chassis": {NETWORKS_KEY: ",".join(sorted(networks)) or None}}
        wanted.setdefault(heartbeat_table, {}).update(
            self._heartbeat(found.get(heartbeat_table), chassis, bridge, ping)
        )
        wrote = False
        for table, ids in found.items():
            if edits := {
                key: value for key, value in wanted[table].items() if ids.get(key) != value
            }:
                self._write(table, chassis, edits)
                wrote = True
            else:
                self._errors.pop(table, None)
        return wrote

    def _note_published(self, networks: frozenset[str]) -> None:
        if networks != self._published:
            self._published = networks
            self._on_change()

    def _networks(self, published: frozenset[str]) -> frozenset[str]:
        served, undecided = self._wanted
        kept = published if undecided is None else published & undecided
        return kept | served if self._publishes else frozenset()

    def _heartbeat(
        self, ids: Mapping[str, str] | None, chassis: str, bridge: str, ping: int
    ) -> Edits:
        if ids is None:
            self._heartbeat_at = 0.0
            return {}
        echo, now = ids.get(HEARTBEAT_KEY), time.monotonic()
        if echo == str(ping):
            self._heartbeat_at = None
        elif self._heartbeat_at is None:  # or every hypervisor would answer in the same instant
            self._heartbeat_at = now + random.uniform(0, self._spread_s)
        due = echo is None or (self._heartbeat_at is not None and now >= self._heartbeat_at)
        return {
            AGENT_ID_KEY: ids.get(AGENT_ID_KEY) or agent_id(chassis),
            BRIDGE_KEY: bridge,
            HEARTBEAT_KEY: str(ping) if due else echo,
            **dict.fromkeys(_MASKING_KEYS),
        }

    def _write(self, table: str, chassis: str, edits: Edits) -> None:
        try:
            edit_external_ids(self._database, table, chassis, edits)
            self._errors.pop(table, None)
        except DatabaseError as error:
            if self._database.live and self._errors.get(table) != str(error):
                denied = "permission error" in str(error)
                LOG.warning("cannot write our %s row: %s", table, _RBAC_HINT if denied else error)
                self._errors[table] = str(error)
                self._on_change()
