"""Connections to Nova: which of its addresses is tried, and who may use one again."""

from __future__ import annotations

import contextlib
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
from ovn_metadata.proxy.settings import Settings, Tls
from ovn_metadata.system import watcher

MAX_IDLE_CONNECTIONS = 128
LONGEST_IDLE_S = 30  # a firewall may have forgotten an older connection, without a word
CONNECT_TIMEOUT_S = 5  # cloud-init gives up after 10 s
NEXT_ADDRESS_AFTER_S = 0.25  # as RFC 8305 advises
ADDRESSES_GOOD_FOR_S = 1.0
WAIT_FOR_NEWER_S = 0.25  # then the last addresses serve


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
        self._host, self._port = settings.nova_host, settings.nova_port
        self._tls = settings.tls and tls_context(settings.tls)
        self._lock = threading.Lock()
        self._idle: list[Connection] = []  # the oldest first
        self._failed_at: dict[Any, float] = {}  # by address
        self._addresses: list[Any] = []
        self._asked_at, self._problem = 0.0, "no name server answers"
        self._resolver, self._resolved = watcher.Task(self._resolve), threading.Event()

    def take(self, caller: Caller) -> Connection | None:
        """Return the caller's newest idle connection, if it is still good."""
        with self._lock:
            found = next((each for each in reversed(self._idle) if each.caller == caller), None)
            if not found:
                return None
            self._idle.remove(found)
        if time.monotonic() < found.idle_since + LONGEST_IDLE_S and found.is_quiet():
            return found
        found.socket.close()
        return self.take(caller)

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
        """Give each address a moment, and then each a share of the time that is left."""
        addresses = sorted(self._look_up(deadline), key=lambda each: self._failed_at.get(each, 0))
        timeout_s = min(deadline - time.monotonic(), CONNECT_TIMEOUT_S)
        tries = [(address, NEXT_ADDRESS_AFTER_S) for address in addresses if addresses[1:]]
        share_s = max(timeout_s / len(addresses) - NEXT_ADDRESS_AFTER_S * bool(tries), 0.001)
        for address, seconds in tries + [(address, share_s) for address in addresses]:
            try:
                opened = _open(address, seconds)
                if self._tls:
                    opened.settimeout(max(share_s, seconds))
                    opened = self._tls.wrap_socket(opened, server_hostname=self._host)
                return Connection(opened, address, caller)
            except OSError as error:
                self.invalidate(address)
                is_silent = isinstance(error, TimeoutError)
                cause = f"no connection in {timeout_s:.0f} s" if is_silent else error.strerror
        raise Unreachable(503, cause or "no connection")

    def _look_up(self, deadline: float) -> list[Any]:
        """Return Nova's addresses. getaddrinfo has no time-out, so it runs beside us."""
        if time.monotonic() > self._asked_at + ADDRESSES_GOOD_FOR_S or not self._addresses:
            self._asked_at = time.monotonic()
            self._resolved.clear()
            self._resolver.wake()
        until = self._asked_at + WAIT_FOR_NEWER_S if self._addresses else deadline
        self._resolved.wait(until - time.monotonic())
        if not self._addresses:
            raise Unreachable(503, self._problem)
        return self._addresses

    def _resolve(self) -> None:
        try:
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            self._addresses = [address for *_, address in found]
        except (OSError, UnicodeError) as error:
            self._problem = getattr(error, "strerror", None) or str(error)
        self._resolved.set()


def _open(address: Any, timeout_s: float) -> socket.socket:
    with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as opened:
        opened.settimeout(timeout_s)
        opened.connect(address)
        opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return opened.dup()  # the first is closed, whatever has happened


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
