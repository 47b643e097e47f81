"""Follows libvirt: its domains go to the store, and it says which domain each link is for."""

from __future__ import annotations

import contextlib
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from typing import NamedTuple

from ovn_metadata.errors import Error
from ovn_metadata.libvirt import live
from ovn_metadata.libvirt.connection import Connection
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Domain
from ovn_metadata.store.records import Records
from ovn_metadata.system import conditions, watcher

RETRY_S = 1
ASK_S = 1  # the longest that a request waits for libvirt's answer
READ_ONCE_S = 20  # libvirtd may first have to start
PRUNE_AFTER_S, PRUNE_EVERY_S = 1, 3600


class Owner(NamedTuple):
    """The domain that a link belongs to."""

    uuid: str
    mac: str  # the guest's


class _Found(NamedTuple):
    domain: Domain
    owners: dict[int, Owner]  # by link
    lowers: set[str]


class Follower:
    """Keeps a directory's domains up to date, and removes the records of deleted ones.

    While libvirt is away, what it last said holds: its guests run on without it. `owners` is by a
    link's index, since libvirt gives a name such as vnet0 to another guest later.
    """

    def __init__(
        self, uri: str, directory: InstanceDirectory, records: Records | None = None
    ) -> None:
        self.owners: dict[int, Owner] = {}
        self.lowers: set[str] = set()  # the links below the macvtap NICs of all defined domains
        self.has_answered = False
        self._uri, self._directory, self._records = uri, directory, records
        self._connection: Connection | None = None
        self._domains: dict[str, _Found] = {}  # by UUID
        self._subscribers: list[Callable[[Iterable[int]], object]] = []
        self._lock = threading.Lock()
        self._stale: set[str | None] = set()  # UUIDs; None if the connection has closed
        self._next_run = threading.Event()  # set once `_stale`, as it is now, has been read
        self._task, self._pruning = watcher.Task(self._run), watcher.Task(self._prune)
        directory.ask_libvirt = self._ask

    def subscribe(self, callback: Callable[[Iterable[int]], object]) -> None:
        """Have it called, in any thread, with the links whose owner or domain may have changed."""
        self._subscribers.append(callback)

    def start(self) -> None:
        self._task.wake()

    def invalidate(self, link: int) -> None:
        """Forget a link's owner, until libvirt names it again."""
        if owner := self.owners.pop(link, None):
            self._request(owner.uuid)

    def _ask(self, uuid: str) -> None:
        if self._connection and is_uuid(uuid):
            self._request(uuid).wait(ASK_S)

    def _request(self, uuid: str | None) -> threading.Event:
        with self._lock:
            self._stale.add(uuid)
            self._task.wake()
            return self._next_run

    def _run(self) -> float | None:
        with self._lock:
            stale, self._stale = self._stale, set()
            this_run, self._next_run = self._next_run, threading.Event()
        try:
            if not self._connection:
                self._connection = Connection(self._uri, self._request)
                self._connection.subscribe()
                stale = {*self._connection.uuids(), *self._domains}
            elif None in stale:
                raise Error("the connection was closed")
            self.read(self._connection, filter(None, stale))
        except Error as error:
            if self._connection:
                self._connection.close()
                self._connection = None
            conditions.set("libvirt", f"cannot follow libvirt at {self._uri}: {error}")
            return RETRY_S
        finally:
            this_run.set()
        conditions.clear("libvirt")
        self._pruning.wake(PRUNE_AFTER_S)
        return None

    def _prune(self) -> float:
        if self._records and self._connection:
            with contextlib.suppress(OSError):  # another domain is never given them meanwhile
                self._records.prune({id: each.domain.name for id, each in self._domains.items()})
        return PRUNE_EVERY_S

    def read(self, connection: Connection, uuids: Iterable[str]) -> None:
        """Read these domains again, and tell the directory and the subscribers."""
        found = {uuid: _read(connection, uuid) for uuid in uuids}
        touched = {link for id in found.keys() & self._domains for link in self._domains[id].owners}
        owners = {link: owner for at in found.values() if at for link, owner in at.owners.items()}
        for link in touched - owners.keys():
            if (owner := self.owners.get(link)) and owner.uuid in found:
                self.owners.pop(link, None)
        self._domains = {id: each for id, each in (self._domains | found).items() if each}
        self.lowers = {name for each in self._domains.values() for name in each.lowers}
        self._directory.set_domains({id: at.domain if at else None for id, at in found.items()})
        self.owners.update(owners)
        self.has_answered = True
        for callback in self._subscribers:
            callback(touched | owners.keys())


def _read(connection: Connection, uuid: str) -> _Found | None:
    """Read a domain. If it changes meanwhile it is read again, since links' names get reused."""
    content = connection.xml(uuid)
    while content is not None:
        domain, interfaces = live.read(uuid, content)
        owners = {}
        for interface in interfaces:
            if interface.link and interface.type != "openvswitch":
                with contextlib.suppress(OSError):
                    owners[socket.if_nametoindex(interface.link)] = Owner(uuid, interface.mac)
        if not owners or content == (content := connection.xml(uuid)):
            return _Found(domain, owners, {at.source for at in interfaces if at.type == "direct"})
    return None


def read_once(uri: str, directory: InstanceDirectory) -> None:
    """Give a command's directory all domains, or raise Error."""

    def read() -> None:
        with contextlib.closing(Connection(uri, lambda _: None)) as connection:
            Follower(uri, directory).read(connection, connection.uuids())

    try:  # a call into the library cannot be given a time limit
        watcher.Pool().submit(read).result(READ_ONCE_S)
    except (Error, futures.TimeoutError) as error:
        cause = str(error) or f"it did not answer in {READ_ONCE_S} s"
        raise Error(f"cannot read the domains of libvirt at {uri}: {cause}") from None
