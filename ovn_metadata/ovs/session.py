"""The ovs library's connection, with what it lacks for a long-running agent."""

from __future__ import annotations

import contextlib
import errno
import os
import random
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any
from uuid import UUID

from ovs import jsonrpc, poller, stream, timeval
from ovsdbapp.backend.ovs_idl import connection

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.system import compat

SCHEMA_TIMEOUT_S = 10
QUICK_S = 2  # for one member to answer, while there are others to try
LONGEST_PAUSE_S = 8  # a guest may be booting; the library's own cap is the same

_PING = "ping"  # the id of our requests for a sign of life

_tls_lock = threading.Lock()


compat.patch_ovs()


def longest_pause_s(remote: Remote) -> int:
    return min(remote.retry_max_s, LONGEST_PAUSE_S)


@contextlib.contextmanager
def _tls_files(remote: Remote) -> Iterator[None]:
    """Use `remote`'s key for streams opened here. The library has one key for the process."""
    if not remote.private_key:
        yield
        return
    with _tls_lock:
        stream.Stream.ssl_set_private_key_file(remote.private_key)
        stream.Stream.ssl_set_certificate_file(remote.certificate)
        stream.Stream.ssl_set_ca_cert_file(remote.ca_cert)
        yield


def fetch_schema(remote: Remote, name: str) -> Any:
    """ovsdbapp's fetch has no time-out."""
    return find_member(remote, name)[1]


def find_member(remote: Remote, name: str) -> tuple[str, Any]:
    """Return the address of a server that answers, and its schema."""
    causes, addresses = [], random.sample(remote.addresses, len(remote.addresses))
    for timeout_s in [QUICK_S, SCHEMA_TIMEOUT_S] if addresses[1:] else [SCHEMA_TIMEOUT_S]:
        for address in addresses:
            try:
                return address, ask(remote, address, "get_schema", [name], timeout_s)
            except DatabaseError as error:
                causes.append(str(error))
    raise DatabaseError("; ".join(dict.fromkeys(causes)))


def ask(remote: Remote, address: str, method: str, params: list[Any], timeout_s: float) -> Any:
    """Make one request, about the database `params[0]`, on a connection of its own."""
    deadline = time.monotonic() + timeout_s
    with contextlib.closing(_connect(remote, address, timeout_s)) as rpc:
        rpc.send(jsonrpc.Message.create_request(method, params))
        while (left_s := deadline - time.monotonic()) > 0:
            rpc.run()
            code, reply = rpc.recv()
            if code and code != errno.EAGAIN:
                raise DatabaseError(_cause(address, code))
            if reply and reply.error:
                raise DatabaseError(f"the server has no database {params[0]}")
            if reply and reply.type == reply.T_REPLY:
                return reply.result
            waiting = poller.Poller()
            rpc.wait(waiting)
            rpc.recv_wait(waiting)
            waiting.timer_wait(left_s * 1000)
            waiting.block()
    raise DatabaseError("timed out")


def _connect(remote: Remote, address: str, timeout_s: float) -> Any:
    kind, _, target = address.partition(":")
    if kind == "ssl" and not (remote.private_key and remote.certificate and remote.ca_cert):
        raise DatabaseError("ssl: needs a private key, a certificate and a CA certificate")
    if kind != "unix" and not compat.resolve(host := target.rpartition(":")[0].strip("[]")):
        raise DatabaseError(f"cannot resolve the name {host}")
    try:
        with _tls_files(remote):
            opening = stream.Stream.open(address)
        code, opened = stream.Stream.open_block(opening, timeout_s * 1000)
    except (OSError, ValueError) as error:
        raise DatabaseError(getattr(error, "strerror", None) or str(error)) from None
    if code:
        raise DatabaseError(_cause(address, code))
    return jsonrpc.Connection(opened)


def _cause(address: str, code: int) -> str:
    if address.startswith("ssl:") and code in (errno.EPERM, errno.EPROTO, errno.ENOEXEC):
        return "the TLS handshake failed; check the certificates"  # the code is OpenSSL's
    return os.strerror(code) if code > 0 else "the server closed the connection"


class Idl(compat.IdlPatches, connection.OvsdbIdl):  # type: ignore[misc]
    """Calls `after_run(problem)` whenever the server was heard, or came or went."""

    def __init__(
        self, remote: Remote, first: str, helper: Any, after_run: Callable[[str], None]
    ) -> None:
        schema = helper.schema_json["name"]  # the IDL uses the helper up
        super().__init__(
            str(remote), helper, leader_only=False, probe_interval=remote.probe_interval_ms
        )
        self.session.reconnect.set_backoff(1000, 1000 * longest_pause_s(remote))
        self._remote, self._schema = remote, schema
        self._try_next(first)
        self.session.pick_remote()
        self.guard_connecting(self._run_session)
        self.filter_messages(self._receive)
        self.heard_at = 0.0
        self._is_drained = False
        self.progress = threading.Condition()  # on the next two, which `after_run` has covered
        self.drained_at = self.answered_at = 0.0
        self.writers: set[object] = set()  # transactions that a caller waits for
        self._after_run, self.retired = after_run, threading.Event()
        self.received_at = time.monotonic()  # or when the connection was made or lost
        self._probe_wanted, self._move = False, ("", 0.0)
        self._was_live, self._received = False, 0
        self._changes: dict[str, set[UUID]] | None = None
        self._ping_wanted = False
        self._pinged_at: float | None = None  # while one is without a reply
        self._alarm, self._alarm_sender = socket.socketpair()
        self._alarm.setblocking(False)
        self._alarm_sender.setblocking(False)

    def _run_session(self, run: Callable[[], None]) -> None:
        try:
            with _tls_files(self._remote):
                run()
        except OSError as error:  # a key or certificate is being replaced
            self.session.reconnect.connect_failed(timeval.msec(), error.errno or errno.EIO)
            if not self.retired.is_set():
                self._after_run(f"cannot use the TLS files: {error.strerror}")

    def _send_ping(self) -> None:
        """A relay answers an echo even when cut off from its source, but passes on a commit."""
        rows = self.server_tables["Database"].rows.values() if self.server_tables else ()
        if any((row.name, row.model) == (self._schema, "relay") for row in rows):
            request = jsonrpc.Message.create_request(
                "transact", [self._schema, {"op": "commit", "durable": False}]
            )
        else:
            request = jsonrpc.Message.create_request("echo", [])
        request.id, self._ping_wanted, self._pinged_at = _PING, False, time.monotonic()
        self.session.send(request)

    def _receive(self, recv: Callable[[], Any]) -> Any:
        """Take out the replies to `ping`.

        The server sends its updates before it reads a request, so a reply shows that none is
        missing from before the request was sent. Mere traffic does not: it may be a backlog.
        """
        while (message := recv()) and message.id == _PING:
            if message.type == message.T_REPLY:
                self.heard_at = self._pinged_at or self.heard_at
            elif "canceled" in str(message.error):  # a relay has reconnected to its source
                self._ping_wanted = True
            self._pinged_at = None
        self._is_drained = not message
        return message

    @property
    def member(self) -> str | None:
        return self.session.get_name() if self.session.is_connected() else None

    def probe(self) -> None:
        """Ask for any sign of life, which advances `received_at`."""
        self._probe_wanted = True
        self.wake()

    def move_to(self, address: str, silent_since: float) -> None:
        """Change to another member, unless `received_at` turns out to have advanced."""
        self._move = (address, silent_since)
        self.wake()

    def _try_next(self, address: str) -> None:
        self.session.next_remote = self.session.remotes.index(address)

    def _probe_or_move(self) -> None:
        if self._probe_wanted:
            self._probe_wanted, request = False, jsonrpc.Message.create_request("echo", [])
            request.id = "echo"  # the session drops the reply to this id
            self.session.send(request)
        if self._move[1] == self.received_at:
            self._try_next(self._move[0])
            self._move = ("", 0.0)
            self.session.reset_backoff()
            self.session.force_reconnect()

    def close(self) -> None:
        super().close()
        self._alarm.close()
        self._alarm_sender.close()

    def watch(self, table: str, clauses: Any) -> None:
        if table in self.tables:
            self.cond_change(table, [list(clause) for clause in clauses])
            if self.cond_changed:
                self.wake()

    def ping(self) -> None:
        self._ping_wanted = True
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # already awake, or closed
            self._alarm_sender.send(b"x")

    def take_changes(self) -> dict[str, set[UUID]] | None:
        changes, self._changes = self._changes, defaultdict(set)
        return changes

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        # With ovs 3.5, a change of leader comes here too, as a row of the database `_Server`.
        if self._changes is not None and (table := compat.table_of(row)) in self.tables:
            self._changes[table].add(row.uuid)

    def run(self) -> bool:
        if self.retired.is_set():
            if self.writers:
                raise DatabaseError("the connection was lost during a transaction")
            return False
        with contextlib.suppress(BlockingIOError):
            self._alarm.recv(4096)
        seqno, began, self._is_drained = self.session.get_seqno(), time.monotonic(), False
        changed = bool(super().run())
        live = self.is_monitoring
        received = self.session.rpc.get_received_bytes() if self.member else 0
        heard = received != self._received
        if seqno != self.session.get_seqno():
            self._pinged_at = None
        self._ping_wanted |= not live  # a reply may be lost with the connection
        if live and self._ping_wanted and self._pinged_at is None:
            self._send_ping()
        if not live:
            self._changes = None  # the next dump reports no deletes
        was_live, self._was_live, self._received = self._was_live, live, received
        if changed or (heard and live) or live != was_live:
            try:
                self._after_run("" if live else "the connection was lost")
            except Exception:
                self._changes = None  # or those that it took would be lost
                raise
        if heard or seqno != self.session.get_seqno():
            self.received_at = time.monotonic()
        self._probe_or_move()
        with self.progress:
            self.drained_at = began if self._is_drained else self.drained_at
            self.answered_at = self.heard_at
            self.progress.notify_all()
        return changed

    def wait(self, waiting: Any) -> None:
        waiting.fd_wait(self._alarm, poller.POLLIN)
        super().wait(waiting)
