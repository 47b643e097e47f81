"""What we write in our own chassis rows: served networks, our state, and Neutron's heartbeat."""

from __future__ import annotations

import contextlib
import logging
import math
import random
import re
import threading
import time
import uuid
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

from ovn_metadata import __version__
from ovn_metadata.config import Config
from ovn_metadata.errors import DatabaseError
from ovn_metadata.ovs.database import Database, Tables
from ovn_metadata.system import watcher
from ovn_metadata.system.backoff import Backoff

LOG = logging.getLogger(__name__)

NETWORKS_KEY = "neutron-metadata-proxy-networks"
BRIDGE_KEY = "neutron:ovn-bridge"
VERSION_KEY = "ovn-metadata:version"
STATE_KEY = "ovn-metadata:state"  # FINE, what is wrong, or STOPPED and the last heartbeat
PING_KEY = "ovn-metadata:ping"  # `wait` sets it, and an agent that runs removes it
_KEYS_OF_ANY_KIND = NETWORKS_KEY, VERSION_KEY, STATE_KEY, PING_KEY
FINE, STOPPED = "ok", "stopped"
MAX_STATE_CHARACTERS = 200

_RBAC_HINT = "RBAC forbids it; the common name of ovn_sb_certificate must be the chassis's name"

PAUSE_AFTER_WRITE_S = 0.2  # every hypervisor is sent each write, so changes are gathered
LONGEST_RETRY_S = 5
LONGEST_ECHO_S = 10
STOP_TIMEOUT_S = 1

Edits = Mapping[str, str | None]  # None deletes the key


class AgentKind(NamedTuple):
    """How neutron-server knows one of Neutron's agents."""

    id_key: str
    heartbeat_key: str
    seed: str
    chassis_names: str  # the UUID namespace for a chassis whose name is no UUID

    def id_on(self, chassis: str) -> str:
        try:
            base = uuid.UUID(chassis)
        except ValueError:
            base = uuid.uuid5(uuid.UUID(self.chassis_names), chassis)
        return str(uuid.uuid5(base, self.seed))


METADATA_AGENT = AgentKind(
    "neutron:ovn-metadata-id",
    "neutron:ovn-metadata-sb-cfg",
    "metadata_agent",
    "d34bf9f6-da32-4871-9af8-15a4626b41ab",
)
OVN_AGENT = AgentKind(
    "neutron:ovn-neutron-agent-id",
    "neutron:ovn-neutron-agent-sb-cfg",
    "ovn_agent",
    "fd7e0970-7164-11ed-80f0-00000003158a",
)
_KINDS = {"metadata-agent": METADATA_AGENT, "ovn-agent": OVN_AGENT}


class Record(NamedTuple):
    """What the metadata agent of a chassis, ours or another, has left in its external ids."""

    heartbeat: int | None = None  # the last nb_cfg that it echoed; None if none has registered
    version: str = ""  # empty for Neutron's agents, and for ours before 2.0
    state: str = ""  # FINE, STOPPED or what is wrong; empty without a version
    is_pinged: bool = False


def _kind_in(ids: Mapping[str, str]) -> AgentKind:
    """Return the kind of agent that serves metadata. neutron-ovn-agent may run beside another."""
    return METADATA_AGENT if METADATA_AGENT.id_key in ids else OVN_AGENT


def record_in(ids: Mapping[str, str]) -> Record:
    echo = ids.get(_kind_in(ids).heartbeat_key, "")
    heartbeat = int(echo) if re.fullmatch("[0-9]{1,20}", echo) else None
    state, _, stopped_at = ids.get(STATE_KEY, "").partition("@")
    if stopped_at not in ("", echo):  # another agent has answered since: ours was rolled back
        return Record(heartbeat)
    return Record(heartbeat, ids.get(VERSION_KEY, ""), state, PING_KEY in ids)


def own_keys_in(ids: Mapping[str, str]) -> list[str]:
    """Return those of a row's external ids that are ours to remove."""
    kind = _kind_in(ids) if record_in(ids).version else METADATA_AGENT
    shared = [] if kind is METADATA_AGENT and OVN_AGENT.id_key in ids else [BRIDGE_KEY]
    ours = [kind.id_key, kind.heartbeat_key, *shared, *_KEYS_OF_ANY_KIND]
    return [key for key in ours if key in ids]


def published_networks(external_ids: Mapping[str, str]) -> frozenset[str]:
    return frozenset(filter(None, external_ids.get(NETWORKS_KEY, "").split(",")))


def own_row(tables: Tables, table: str, chassis: str) -> Any:
    rows = tables[table].rows.values() if table in tables else ()
    return next((row for row in rows if row.name == chassis), None)


def edit_external_ids(database: Database, chassis: str, edits: Mapping[str, Edits]) -> None:
    """Change single keys, by table and in one transaction, and leave those of others alone."""

    def edit(txn: Any, tables: Tables) -> None:
        for table, keys in edits.items():
            row = own_row(tables, table, chassis)
            for key, value in keys.items() if row else ():
                if value is None:
                    row.delkey("external_ids", key)
                else:
                    row.setkey("external_ids", key, value)

    database.transact(edit)


class Heartbeat:
    """Our agent's keys. neutron-server pings by raising nb_cfg, and an agent echoes the number."""

    def __init__(self, register_as: str, agent_down_time_s: int) -> None:
        self.kind = _KINDS[register_as]
        self._spread_s = max(3, min(LONGEST_ECHO_S, agent_down_time_s // 3))
        self.echo_at = 0.0  # the first is sent at once

    def edits(self, ids: Mapping[str, str], chassis: str, ping: int, now: float) -> Edits:
        """Return our keys. neutron-ovn-agent's stay: it may run here, and writes its id once."""
        echo = ids.get(self.kind.heartbeat_key)
        if echo == str(ping):
            self.echo_at = math.inf
        elif self.echo_at == math.inf:  # or every hypervisor would answer in the same instant
            self.echo_at = now + random.uniform(0, self._spread_s)
        return {
            METADATA_AGENT.id_key: None,
            METADATA_AGENT.heartbeat_key: None,
            self.kind.id_key: ids.get(self.kind.id_key) or self.kind.id_on(chassis),
            self.kind.heartbeat_key: str(ping) if echo is None or now >= self.echo_at else echo,
        }


class Registration:
    """Keeps our keys in both rows right. `identity` returns our chassis's name and bridge."""

    def __init__(
        self,
        database: Database,
        identity: Callable[[], tuple[str, str]],
        config: Config,
        on_change: Callable[[], None],
    ) -> None:
        self._database, self._identity, self._on_change = database, identity, on_change
        self._mode = config.publish_networks
        self._heartbeat = Heartbeat(config.register_as, config.agent_down_time_s)
        self._wanted: tuple[Set[str], Set[str] | None] = (frozenset(), None)
        self._published: dict[str, frozenset[str]] = {}  # by table
        self._errors: dict[str, str] = {}
        self._state, self._has_stopped = FINE, threading.Event()
        self._write_at = math.inf  # not before `start`
        self._backoff = Backoff(1, LONGEST_RETRY_S, jitter=0.2)
        self._task = watcher.Task(self._run)

    def start(self) -> None:
        self._write_at = 0
        self.wake()

    def wake(self) -> None:
        if self._write_at < math.inf:
            self._task.wake(self._write_at - time.monotonic())

    def publish(self, served: Set[str], undecided: Set[str] | None) -> None:
        if (served, undecided) != self._wanted:
            self._wanted = (served, undecided)
            self.wake()

    def is_published(self, attachment: str) -> bool:
        # A row that we may not write must not keep a namespace for ever.
        return any(
            attachment in networks and table not in self._errors
            for table, networks in self._published.items()
        )

    def report(self, problems: tuple[str, ...]) -> None:
        state = "; ".join(problems).replace("@", " ")[:MAX_STATE_CHARACTERS] or FINE
        if self._state not in (state, STOPPED):
            self._state = state
            self.wake()

    def report_stop(self) -> None:
        self._state = STOPPED
        if self._database.live and self._write_at < math.inf and not self._errors:
            self.start()
            self._has_stopped.wait(STOP_TIMEOUT_S)

    def _run(self) -> float | None:
        now, state = time.monotonic(), self._state
        if not self._database.live:
            return None
        if now < self._write_at and state != STOPPED:
            return self._write_at - now
        has_written = self._write_what_differs(state, now)
        if state == STOPPED:
            self._task.close()
            self._has_stopped.set()
        if not self._errors:
            self._backoff.reset()
        if has_written:
            pause_s = self._backoff.next_s() if self._errors else PAUSE_AFTER_WRITE_S
            self._write_at = time.monotonic() + pause_s
            return pause_s
        return self._heartbeat.echo_at - now if now < self._heartbeat.echo_at < math.inf else None

    def _write_what_differs(self, state: str, now: float) -> bool:
        chassis, bridge = self._identity()
        with self._database.read() as tables:
            found = {
                table: row.external_ids
                for table in ("Chassis_Private", "Chassis")
                if (row := own_row(tables, table, chassis))
            }
            private = "Chassis_Private" if "Chassis_Private" in tables else "Chassis"
            ping = max((row.nb_cfg for row in tables["SB_Global"].rows.values()), default=0)
        served, undecided = self._wanted
        listed = {table: published_networks(ids) for table, ids in found.items()}
        kept = frozenset().union(*listed.values())
        networks = (kept if undecided is None else kept & undecided) | served
        shown_in = {"true": found.keys(), "private": [private], "false": []}[self._mode]
        wanted = {table: networks if table in shown_in else frozenset() for table in found}
        if (published := {each: listed[each] | wanted[each] for each in found}) != self._published:
            self._published = published
            self._on_change()
        edits: dict[str, Edits] = {}
        for table, ids in found.items():
            keys = {NETWORKS_KEY: ",".join(sorted(wanted[table])) or None}
            if table == private:
                keys |= self._heartbeat.edits(ids, chassis, ping, now)
                keys |= {BRIDGE_KEY: bridge, VERSION_KEY: __version__, STATE_KEY: state}
                if state == STOPPED:
                    keys[STATE_KEY] = f"{STOPPED}@{keys[self._heartbeat.kind.heartbeat_key]}"
                else:
                    keys[PING_KEY] = None
            if differing := {key: value for key, value in keys.items() if ids.get(key) != value}:
                edits[table] = differing
            else:
                self._errors.pop(table, None)
        self._write(chassis, edits)
        return bool(edits)

    def _write(self, chassis: str, edits: Mapping[str, Edits]) -> None:
        """Write both rows at once if possible, for each write may make ovn-northd recompute."""
        if len(edits) > 1 and not self._errors:
            with contextlib.suppress(DatabaseError):
                edit_external_ids(self._database, chassis, edits)
                return
        for table, keys in edits.items():
            try:
                edit_external_ids(self._database, chassis, {table: keys})
                self._errors.pop(table, None)
            except DatabaseError as error:
                if self._database.live and self._errors.get(table) != str(error):
                    cause = _RBAC_HINT if "permission error" in str(error) else error
                    LOG.warning("cannot write our %s row: %s", table, cause)
                    self._errors[table] = str(error)
                    self._on_change()
