"""Follows libvirt: its domains go to the store, and it says which domain each link is for."""

from __future__ import annotations

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from ovn_metadata.errors import Error
from ovn_metadata.libvirt import live
from ovn_metadata.libvirt.connection import Connection
from ovn_metadata.model import is_uuid
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import Domain
from ovn_metadata.system import conditions

RETRY_S = 1
CONNECT_S, ASK_S = 5, 1  # the longest that a request waits for a connection, and for an answer
READ_ONCE_S = 20  # libvirtd may first have to start


class Owner(NamedTuple):
    uuid: str
    mac: str  # the guest's


class Follower:
    """While libvirt is away, what it last said holds: its guests run on without it.

    `owners` is by a link's index, since libvirt gives a name such as vnet0 to another guest later.
    """

    def __init__(self, uri: str, directory: InstanceDirectory) -> None:
        self.owners: dict[int, Owner] = {}
        self.has_answered = False
        self._uri, self._directory = uri, directory
        self._links: dict[str, set[int]] = {}  # of every domain, by its UUID
        self._subscribers: list[Callable[[Iterable[int]], object]] = []
        # A domain to read again, a waiter for all before it, or None: the connection has closed.
        self._work: queue.SimpleQueue[str | threading.Event | None] = queue.SimpleQueue()
        self._connected = threading.Event()
        directory.ask_libvirt = self._ask

    def subscribe(self, callback: Callable[[Iterable[int]], object]) -> None:
        """Have it called, in any thread, with the links whose owner or domain may have changed."""
        self._subscribers.append(callback)

    def start(self) -> None:
        threading.Thread(target=self._run, name="libvirt", daemon=True).start()

    def invalidate(self, link: int) -> None:
        """Forget a link's owner, until libvirt names it again."""
        if owner := self.owners.pop(link, None):
            self._work.put(owner.uuid)

    def _ask(self, uuid: str) -> None:
        if self._connected.wait(CONNECT_S) and is_uuid(uuid):
            done = threading.Event()
            self._work.put(uuid)
            self._work.put(done)
            done.wait(ASK_S)

    def _run(self) -> None:
        while True:
            try:
                with contextlib.closing(Connection(self._uri, self._work.put)) as connection:
                    self._follow(connection)
            except Error as error:
                self._connected.clear()
                conditions.set("libvirt", f"cannot follow libvirt at {self._uri}: {error}")
            time.sleep(RETRY_S)

    def _follow(self, connection: Connection) -> None:
        self._take_work()  # all is about to be read
        connection.subscribe()
        self.read(connection, {*connection.uuids(), *self._links})
        self._connected.set()
        conditions.clear("libvirt")
        while None not in (work := [self._work.get(), *self._take_work()]):
            self.read(connection, {each for each in work if isinstance(each, str)})
            for waiter in (each for each in work if isinstance(each, threading.Event)):
                waiter.set()
        raise Error("the connection was closed")

    def _take_work(self) -> list[str | threading.Event | None]:
        return [self._work.get() for _ in range(self._work.qsize())]

    def read(self, connection: Connection, uuids: Iterable[str]) -> None:
        found = {uuid: _read(connection, uuid) for uuid in uuids}
        touched = {link for uuid in found for link in self._links.pop(uuid, ())}
        owners = {link: owner for _, links in found.values() for link, owner in links.items()}
        for link in touched - owners.keys():
            if (owner := self.owners.get(link)) and owner.uuid in found:
                self.owners.pop(link, None)
        self._directory.set_domains({uuid: domain for uuid, (domain, _) in found.items()})
        self._links |= {uuid: set(links) for uuid, (domain, links) in found.items() if domain}
        self.owners.update(owners)
        self.has_answered = True
        for callback in self._subscribers:
            callback(touched | owners.keys())


def _read(connection: Connection, uuid: str) -> tuple[Domain | None, dict[int, Owner]]:
    """If the domain changed while its links were looked up, their names may be another's."""
    content = connection.xml(uuid)
    while content is not None:
        domain, interfaces = live.read(uuid, content)
        links = {}
        for interface in interfaces:
            if interface.link and interface.type != "openvswitch":
                with contextlib.suppress(OSError):
                    links[socket.if_nametoindex(interface.link)] = Owner(uuid, interface.mac)
        if not links or content == (content := connection.xml(uuid)):
            return domain, links
    return None, {}


def follow(uri: str, directory: InstanceDirectory) -> None:
    Follower(uri, directory).start()


def read_once(uri: str, directory: InstanceDirectory) -> None:
    """For a command. Raise Error if libvirt cannot be read."""
    outcome: queue.SimpleQueue[str] = queue.SimpleQueue()

    def read() -> None:
        try:
            with contextlib.closing(Connection(uri, lambda _: None)) as connection:
                Follower(uri, directory).read(connection, connection.uuids())
            outcome.put("")
        except Error as error:
            outcome.put(str(error))

    threading.Thread(target=read, name="libvirt", daemon=True).start()
    try:
        problem = outcome.get(timeout=READ_ONCE_S)
    except queue.Empty:
        problem = f"it did not answer in {READ_ONCE_S} s"
    if problem:
        raise Error(f"cannot read the domains of libvirt at {uri}: {problem}")
