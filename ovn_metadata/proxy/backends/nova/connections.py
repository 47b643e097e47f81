"""Connections to Nova: which of its addresses is tried, and who may use one again."""

from __future__ import annotations

import contextlib
import errno
import os
import select
import socket
import ssl
import threading
import time
from collections.abc import Iterator
from typing import Any

from ovn_metadata.errors import InputError
from ovn_metadata.http import timeouts
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backend import Unreachable
from ovn_metadata.proxy.backends.nova.addresses import Addresses
from ovn_metadata.proxy.settings import Settings, Tls

MAX_IDLE_CONNECTIONS = 128
LONGEST_IDLE_S = 30  # a firewall may have forgotten an older connection, without a word
CONNECT_TIMEOUT_S = 5  # cloud-init gives up after 10 s
NEXT_ADDRESS_AFTER_S = 0.25  # as RFC 8305 advises


class Connection:
    """A socket that serves one caller for life, so late or repeated bytes reach no other."""

    def __init__(self, opened: socket.socket, address: Any, caller: Caller) -> None:
        self.socket, self.address, self.caller = opened, address, caller
        self.idle_since = self._timeout_s = 0.0
        self._poller = select.poll()
        self._poller.register(opened, select.POLLIN)

    def is_quiet(self) -> bool:
        """Return whether Nova has neither closed it nor said anything more."""
        is_buffered = isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()
        return not is_buffered and not self._poller.poll(0)

    def wait_until(self, deadline: float) -> None:
        """Make the next read or write end at about `deadline`."""
        if (left_s := deadline - time.monotonic()) <= 0:
            raise TimeoutError
        if abs(left_s - self._timeout_s) > 0.1 or not self._timeout_s:  # it takes system calls
            self._timeout_s = left_s
            timeouts.set_on(self.socket, left_s)


class Pool:
    """Makes connections, and keeps the idle ones. Safe in any thread."""

    def __init__(self, settings: Settings) -> None:
        self._host = settings.nova_host
        self._addresses = Addresses(settings.nova_host, settings.nova_port)
        self._tls = settings.tls and tls_context(settings.tls)
        self._lock = threading.Lock()
        self._idle: list[Connection] = []  # the oldest first
        self._failed_at: dict[Any, float] = {}  # by address

    def take(self, caller: Caller) -> Connection | None:
        while connection := self._take_newest(caller):
            if time.monotonic() < connection.idle_since + LONGEST_IDLE_S and connection.is_quiet():
                return connection
            connection.socket.close()
        return None

    def _take_newest(self, caller: Caller) -> Connection | None:
        with self._lock:
            for index in range(len(self._idle) - 1, -1, -1):
                if self._idle[index].caller == caller:
                    return self._idle.pop(index)
        return None

    def put_back(self, connection: Connection) -> None:
        with self._lock:
            connection.idle_since = now = time.monotonic()
            idle = self._idle
            idle.append(connection)
            while len(idle) > MAX_IDLE_CONNECTIONS or idle[0].idle_since < now - LONGEST_IDLE_S:
                idle.pop(0).socket.close()

    def invalidate(self, address: Any) -> None:
        """Try `address` last from now on."""
        with self._lock:
            self._failed_at[address] = time.monotonic()
            for connection in [each for each in self._idle if each.address == address]:
                self._idle.remove(connection)
                connection.socket.close()

    def connect(self, caller: Caller, deadline: float) -> Connection:
        found = self._addresses.get(deadline)
        address, began = None, time.monotonic()
        deadline = min(deadline, began + CONNECT_TIMEOUT_S)
        try:
            opened, address = self._race(found, deadline)
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._tls:
                opened.settimeout(max(deadline - time.monotonic(), 0.001))
                opened = self._tls.wrap_socket(opened, server_hostname=self._host)
        except OSError as error:
            if address:
                self.invalidate(address)
            if isinstance(error, TimeoutError):
                raise Unreachable(503, f"no connection in {deadline - began:.0f} s") from None
            raise Unreachable(503, error.strerror or str(error)) from None
        return Connection(opened, address, caller)

    def _race(self, found: list[tuple[int, Any]], deadline: float) -> tuple[socket.socket, Any]:
        """Try each address without giving up on the earlier ones. The first to accept wins."""
        with self._lock:
            self._failed_at = {address: self._failed_at.get(address, 0) for _, address in found}
            untried = sorted(found, key=lambda each: self._failed_at[each[1]])
        poller, code = select.poll(), errno.ETIMEDOUT
        trying: dict[int, tuple[socket.socket, Any]] = {}
        try:
            while untried or trying:
                if untried:
                    family, address = untried.pop(0)
                    try:
                        attempt = _start_connecting(family, address)
                    except OSError as error:
                        code = error.errno or code
                        continue
                    trying[attempt.fileno()] = attempt, address
                    poller.register(attempt, select.POLLOUT)
                if (left_s := deadline - time.monotonic()) <= 0:
                    raise TimeoutError
                wait_s = min(left_s, NEXT_ADDRESS_AFTER_S) if untried else left_s
                for descriptor, _events in poller.poll(wait_s * 1000):
                    poller.unregister(descriptor)
                    attempt, address = trying.pop(descriptor)
                    if not (code := attempt.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)):
                        return attempt, address
                    attempt.close()
                    self.invalidate(address)
            raise OSError(code, os.strerror(code))
        finally:
            for attempt, address in trying.values():
                attempt.close()
                self.invalidate(address)


def _start_connecting(family: int, address: Any) -> socket.socket:
    attempt = socket.socket(family)
    attempt.setblocking(False)
    if (code := attempt.connect_ex(address)) not in (0, errno.EINPROGRESS):
        attempt.close()
        raise OSError(code, os.strerror(code))
    return attempt


def tls_context(tls: Tls) -> ssl.SSLContext:
    """Return a client's context, or raise InputError with the option that is at fault."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if tls.insecure:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif tls.ca_pem:
        with _as_file(tls.ca_pem, "auth_ca_cert") as path:
            context.load_verify_locations(path)
    else:
        context.load_default_certs()
    if tls.client_pem:
        with _as_file(tls.client_pem, "nova_client_cert and nova_client_priv_key") as path:
            context.load_cert_chain(path, password="")  # never prompt for one
    return context


@contextlib.contextmanager
def _as_file(pem: str, options: str) -> Iterator[str]:
    with open(os.memfd_create("pem"), "wb", buffering=0) as file:
        file.write(pem.encode("latin-1"))
        try:
            yield f"/proc/self/fd/{file.fileno()}"
        except ssl.SSLError as error:
            cause = error.reason or "damaged, or protected by a passphrase"
            raise InputError(f"[DEFAULT] {options}: not usable: {cause}") from None
