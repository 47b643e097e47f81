"""The guest table: all that the proxy knows of OVN and the host.

The agent writes it and the proxy reads it, in shared memory, so a failing disk cannot keep a
revoked guest in it. It is valid as of the time at which the sync loop last marked it as synced.
The proxy asks for a newer mark when it needs one, so an idle host does no work.

The memory holds a page of numbers and then text. The first line has the format and the
`SyncState`. Each further line is one entry, as a JSON array: scope, address, and the fields of a
`Guest`. So both sides encode and decode only the entries that have changed.
"""

from __future__ import annotations

import enum
import json
import mmap
import os
import select
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ovn_metadata.model import Caller, Guard, Port, is_uuid
from ovn_metadata.system import boot_state

FORMAT = 3
POLL_TIMEOUT_S = 0.05  # a proxy that is retiring may take the signal that was meant for us

_TEXT_AT = mmap.PAGESIZE
# Places among the numbers, after a time for each barrier. The version is odd during a write.
_VERSION, _LENGTH, _INSTANCES_CHANGED_AT = 2, 3, 4


class Barrier(enum.IntEnum):
    """What the sync loop catches up with before it marks the table as synced."""

    EVENTS = 0  # it has taken in all that has reached the agent
    OFPORTS = 1  # it has asked Open vSwitch's database, which moves no port before saying so


DESCRIPTORS = 2 + 2 * len(Barrier)  # how many a `Reader` takes


class Key(NamedTuple):
    """Where a request came from, as haproxy reports it."""

    scope: str
    address: str


class Owner(NamedTuple):
    """The attachment that some entries belong to."""

    datapath: str
    attachment: str


class Guest(NamedTuple):
    """Who is behind a key. The value changes when the port is replugged or gets another owner."""

    attachment: str
    port: str
    instance: str
    project: str
    refusal: str  # if not empty, why this address is answered 404
    plug_id: str = ""  # unique across reboots and hosts
    is_pending: bool = False  # then the refusal is a 503
    needs_ofport_check: bool = False
    refuse_forwarded: bool = False
    hop_limit: int = 0
    addresses: str = ""  # its port's, with spaces between them

    def caller(self, address: str, host_guard: Guard) -> Caller:
        """Return whom a backend is to answer, for a request from `address`."""
        guard = strictest(host_guard, Guard(self.hop_limit, self.refuse_forwarded))
        is_confirmed = address in self.addresses.split()
        return Caller(self.instance, self.project, address, self.plug_id, is_confirmed, guard)


def strictest(*guards: Guard) -> Guard:
    """Return the loosest guard that meets all of these."""
    limits, refusals = zip(Guard(), *guards, strict=True)
    return Guard(min(filter(None, limits), default=0), any(refusals))


class Entry(NamedTuple):
    """The port behind a key. It stays in the table only while that port is unchanged."""

    port: Port
    refusal: str = ""  # why this one address is refused, if the port itself is not


class SyncState(str, enum.Enum):
    """What it means that an address is not in the table."""

    STARTING = "starting"  # the table is still being filled
    EXPECTING = "expecting"  # some port is about to be added
    SETTLED = "settled"  # it is nobody's


class Writer:
    """The agent's side. Changes take effect at `flush`."""

    def __init__(self) -> None:
        self._entries: dict[Owner, dict[Key, Entry]] = {}
        self._lines: dict[Key, bytes] = {}
        self._written: SyncState | None = None  # None: the text is out of date
        self._summary = -1.0, ""
        self._memory = os.memfd_create("guest-table")
        os.ftruncate(self._memory, _TEXT_AT)
        self._numbers = memoryview(mmap.mmap(self._memory, _TEXT_AT)).cast("d")
        self._asked = [os.eventfd(0) for _ in Barrier]
        self._synced = [os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC) for _ in Barrier]
        read_only = os.open(f"/proc/self/fd/{self._memory}", os.O_RDONLY)
        os.fchmod(self._memory, 0)  # or a reader could open it again, to write
        self._boot = boot_state.BOOT_ID.read_text()[:8]
        # Through this the proxy can see that file events are queued, and cannot take them.
        self.instance_events = select.epoll()
        own = [read_only, *self._asked, *self._synced]
        self.descriptors = [self.instance_events.fileno(), *own]  # for a `Reader`
        for descriptor in (self._memory, *own):
            weakref.finalize(self, os.close, descriptor).atexit = False

    def entries(self, owner: Owner) -> Mapping[Key, Entry]:
        return self._entries.get(owner, {})

    def put(self, owner: Owner, entries: Mapping[Key, Entry]) -> None:
        """Make `entries` all that `owner` has in the table."""
        before = self._entries.pop(owner, {})
        for key in dict(before.items() ^ entries.items()):
            self._lines.pop(key, None)
            self._written = None
            if entry := entries.get(key):
                self._lines[key] = json.dumps([*key, *_guest(owner, entry, self._boot)]).encode()
        if entries:
            self._entries[owner] = dict(entries)

    def flush(self, sync_state: SyncState) -> None:
        if self._written == sync_state:
            return
        header = json.dumps({"format": FORMAT, "sync_state": sync_state}).encode()
        text = b"\n".join([header, *self._lines.values()])
        self._numbers[_VERSION] += 1
        with open(self._memory, "wb", closefd=False) as memory:
            memory.seek(_TEXT_AT)
            memory.write(text)
        self._numbers[_LENGTH] = len(text)
        self._numbers[_VERSION] += 1
        self._written = sync_state

    def summary(self) -> str:
        """Return a text such as "12 guests on 3 networks". Safe in any thread."""
        if self._summary[0] != (version := self._numbers[_VERSION]):
            served = {
                (entry.port.instance, owner.attachment)
                for owner, entries in self._entries.copy().items()
                for entry in entries.values()
                if not (entry.refusal or entry.port.refusal)
            }
            text = _count(len({instance for instance, _ in served}), "guest")
            if networks := sum(map(is_uuid, {attachment for _, attachment in served})):
                text += f" on {_count(networks, 'network')}"
            self._summary = version, text
        return self._summary[1]

    def wait_until_asked(self, barrier: Barrier) -> None:
        os.eventfd_read(self._asked[barrier])

    def mark_synced(self, barrier: Barrier, as_of: float) -> None:
        """Say that what was flushed lacks nothing from before `as_of`, by `time.monotonic`."""
        self._numbers[barrier] = as_of
        os.eventfd_write(self._synced[barrier], 1)

    def invalidate_instances(self) -> None:
        """Say that instances which were handed to the proxy may be out of date. In any thread."""
        self._numbers[_INSTANCES_CHANGED_AT] = time.monotonic()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _guest(owner: Owner, entry: Entry, boot: str) -> Guest:
    port = entry.port
    return Guest(
        owner.attachment,
        port.name,
        port.instance,
        port.project,
        entry.refusal or port.refusal,
        f"{boot}/{port.plug_id}",
        port.is_pending,
        port.needs_ofport_check,
        port.guard.refuse_forwarded,
        port.guard.hop_limit,
        " ".join(ip for ip, _ in port.addresses if not ip.startswith("fe80:")),
    )


def is_readable(descriptor: int, timeout_s: float = 0) -> bool:
    """Unlike `select.select`, this takes a descriptor of any number."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout_s * 1000))


class Reader:
    """The proxy's side. What a look-up finds counts only after `is_synced`."""

    def __init__(self, descriptors: Sequence[int]) -> None:
        self._instance_events, self._memory, *signals = descriptors
        self._asked, self._synced = signals[: len(Barrier)], signals[len(Barrier) :]
        self._numbers = memoryview(mmap.mmap(self._memory, _TEXT_AT, prot=mmap.PROT_READ)).cast("d")
        self._lock = threading.Lock()
        self._asking = [threading.Lock() for _ in Barrier]
        self._version = 0.0
        self._keys: dict[bytes, Key] = {}
        self._guests: dict[Key, Guest] = {}
        self._sync_state = SyncState.STARTING

    def look_up(self, key: Key) -> tuple[Guest | None, SyncState]:
        """Return the guest behind `key`, if any, and what it means if there is none."""
        with self._lock:
            if not self._refresh():
                return None, SyncState.STARTING
            return self._guests.get(key), self._sync_state

    def guests(self) -> dict[Key, Guest]:
        with self._lock:
            self._refresh()
            return dict(self._guests)

    def version(self) -> float:
        return self._numbers[_VERSION]

    def synced_at(self, barrier: Barrier) -> float:
        return self._numbers[barrier]

    def may_instances_differ(self, since: float) -> bool:
        """Return whether an instance may have changed since then, by `time.monotonic`."""
        # In this order: the agent sets the time before it takes the events.
        return is_readable(self._instance_events) or self._numbers[_INSTANCES_CHANGED_AT] >= since

    def ask(self, barrier: Barrier) -> None:
        """Request a newer mark, without waiting for it."""
        os.eventfd_write(self._asked[barrier], 1)

    def is_synced(self, barrier: Barrier, as_of: float) -> bool:
        """Return whether the table lacks nothing from before `as_of`. This may wait a moment."""
        asking = self._asking[barrier]  # one thread asks, and the answer serves all that waited
        if self._numbers[barrier] < as_of and asking.acquire(timeout=POLL_TIMEOUT_S):
            try:
                if self._numbers[barrier] < as_of:
                    self.ask(barrier)
                    if is_readable(self._synced[barrier], POLL_TIMEOUT_S):
                        os.eventfd_read(self._synced[barrier])
            except BlockingIOError:  # another proxy took the signal
                pass
            finally:
                asking.release()
        return self._numbers[barrier] >= as_of

    def _refresh(self) -> bool:
        """Take in a newer text. Return False if the agent has stopped in the middle of a write."""
        give_up_at = 0.0
        while (version := self._numbers[_VERSION]) != self._version:
            text = os.pread(self._memory, int(self._numbers[_LENGTH]), _TEXT_AT)
            if version % 2 == 0 and version == self._numbers[_VERSION]:
                self._take(text)
                self._version = version
                break
            if time.monotonic() > (give_up_at := give_up_at or time.monotonic() + POLL_TIMEOUT_S):
                return False
            time.sleep(0.0005)
        return True

    def _take(self, text: bytes) -> None:
        first_line, *rest = text.splitlines()
        header, lines = json.loads(first_line), set(rest)
        if header["format"] != FORMAT:  # the package was replaced under a running agent
            return
        self._sync_state = SyncState(header["sync_state"])
        for line in self._keys.keys() - lines:
            del self._guests[self._keys.pop(line)]
        for line in lines.difference(self._keys):
            scope, address, *fields = json.loads(line)
            self._keys[line] = key = Key(scope, address)
            self._guests[key] = Guest(*fields)
