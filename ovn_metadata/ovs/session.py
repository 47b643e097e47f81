"""The ovs library's connection, with what it lacks for a long-running agent."""

from __future__ import annotations

import contextlib
import errno
import math
import os
import random
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from uuid import UUID, uuid4

from ovs import jsonrpc, poller, stream, timeval
from ovsdbapp.backend.ovs_idl import connection

from ovn_metadata.config import Remote
from ovn_metadata.errors import DatabaseError
from ovn_metadata.system import compat

SCHEMA_TIMEOUT_S = 10
QUICK_S = 2  # for one member to answer, while there are others to try
LONGEST_PAUSE_S = 8  # a guest may be booting; the library's own cap is the same

# A member that is cut off says so within two election timers. One that is still behind after
# this long has been restored from a backup.
BEHIND_FOR_S = 120

_PING = "ping"  # the id of our requests for a sign of life
_SELECT = "select:"  # how the id of a select begins; its key follows
_COMMIT = {"op": "commit", "durable": False}  # changes nothing, but a relay passes it on
_CONFIRMED_KEY = "ovn-metadata:confirmed"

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
    """Return a database's schema. Unlike ovsdbapp's fetch, this has a time-out."""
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


def check_server(remote: Remote, address: str, name: str) -> int:
    """Return a server's log index, or 0 if it has none. Raise if it has lost its cluster."""
    where = [["name", "==", name], ["connected", "==", True]]
    select = {"op": "select", "table": "Database", "where": where, "columns": ["index", "model"]}
    for row in ask(remote, address, "transact", ["_Server", select], QUICK_S)[0].get("rows", ()):
        if row["model"] == "relay":
            ask(remote, address, "transact", [name, _COMMIT], QUICK_S)
        return row["index"] if isinstance(row["index"], int) else 0
    raise DatabaseError("the server has lost its cluster")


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


class Position(NamedTuple):
    """How far a cluster's log has been seen."""

    cluster: str = ""
    log_index: int = 0
    seen_at: float = 0.0  # by `time.monotonic`


def _write_through_leader() -> dict[str, Any]:
    """Return the least write that enters a cluster's log, which no read or empty commit does.

    ovn-controller does not monitor this table, and ovn-northd computes nothing from it.
    """
    mutations = [
        ["external_ids", "delete", ["set", [_CONFIRMED_KEY]]],
        ["external_ids", "insert", ["map", [[_CONFIRMED_KEY, uuid4().hex]]]],
    ]
    return {"op": "mutate", "table": "Connection", "where": [], "mutations": mutations}


class Idl(compat.IdlPatches, connection.OvsdbIdl):  # type: ignore[misc]
    """An IDL that knows how fresh its rows are.

    It calls `after_run(problem)` whenever the server was heard, or came or went, and notifies
    `progress` after each run. A server's rows count only if it is not behind `position` and, if it
    is a relay, once it has reached its source.
    """

    def __init__(
        self,
        remote: Remote,
        first: str,
        helper: Any,
        after_run: Callable[[str | None], None],
        progress: threading.Condition,
    ) -> None:
        self.remote, self.schema_name = remote, helper.schema_json["name"]  # the IDL uses it up
        super().__init__(
            str(remote), helper, leader_only=False, probe_interval=remote.probe_interval_ms
        )
        self.session.reconnect.set_backoff(1000, 1000 * longest_pause_s(remote))
        self._try_next(first)
        self.session.pick_remote()
        self.guard_connecting(self._run_session)
        self.filter_messages(self._receive)
        self.position, self.index = Position(), 0  # the second is this server's
        self.is_retired = self.asks_leader = False
        self.heard_at = 0.0  # when the last ping that was answered was sent
        self.received_at = time.monotonic()  # or when the connection was made or lost
        self.drained_at = self.answered_at = 0.0  # both only once `after_run` has covered them
        self.unconfirmed = ""  # why the leader cannot be asked
        self.writers: dict[object, float] = {}  # transactions that a caller waits for, since when
        self.selects: dict[str, Any] = {}  # by key: the operation; None once it has been sent
        self.selected: dict[str, list[str]] = {}  # by key: the UUIDs in the reply
        self.changes: dict[str, set[UUID]] | None = None  # by table; None if any row may have
        self._after_run, self._progress = after_run, progress
        self._is_drained = self._was_live = self._ping_wanted = self._probe_wanted = False
        self._connected_at, self._received, self._move_to = 0.0, 0, ""
        self._pinged_at = self._probed_at = math.inf  # while one is without a reply
        self._alarm, self._alarm_sender = socket.socketpair(
            type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK
        )

    @property
    def server(self) -> str:
        return str(self.session.get_name()) if self.session.is_connected() else ""

    @property
    def silent_since(self) -> float:
        """Since when the server has owed us a reply, and sent no rows either; else infinity."""
        return max(self.received_at, min(self._pinged_at, self._probed_at))

    def ping(self) -> None:
        """Ask for proof that the rows are fresh, which advances `heard_at`."""
        self._ping_wanted = True
        self.wake()

    def probe(self) -> None:
        """Ask for any sign of life, which advances `received_at`."""
        self._probe_wanted = True
        self.wake()

    def move_to(self, address: str) -> None:
        self._move_to = address
        self.wake()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # already awake, or closed
            self._alarm_sender.send(b"x")

    def notify(self, event: str, row: Any, updates: Any = None) -> None:
        # With ovs 3.5, a change of leader comes here too, as a row of the database `_Server`.
        if self.changes is not None and (table := compat.table_of(row)) in self.tables:
            self.changes[table].add(row.uuid)

    def wait(self, waiting: Any) -> None:
        waiting.fd_wait(self._alarm, poller.POLLIN)
        super().wait(waiting)

    def close(self) -> None:
        super().close()
        self._alarm.close()
        self._alarm_sender.close()

    def run(self) -> bool:
        if self.is_retired:
            if self.writers or not self.has_ever_connected():
                raise DatabaseError("the connection was lost")
            return False
        with contextlib.suppress(BlockingIOError):
            self._alarm.recv(4096)
        seqno, began, self._is_drained = self.session.get_seqno(), time.monotonic(), False
        changed = bool(super().run())
        received = self.session.rpc.get_received_bytes() if self.server else 0
        heard, self._received = received != self._received, received
        if has_moved := seqno != self.session.get_seqno():
            self._connected_at, self._pinged_at = began, math.inf
            self.selects.clear()
        # A relay without its source still sends echoes, so they do not make up for a ping's reply.
        if changed or has_moved or (heard and self._pinged_at == math.inf):
            self.received_at, self._probed_at = time.monotonic(), math.inf
        self._ping_wanted |= not self.is_monitoring  # a reply may be lost with the connection
        problem = self._problem()
        self._send()
        self._report(problem, changed or (heard and problem == ""))
        with self._progress:
            self.drained_at = began if self._is_drained else self.drained_at
            self.answered_at = self.heard_at
            self._progress.notify_all()
        return changed

    def _report(self, problem: str | None, was_heard: bool) -> None:
        was_live, self._was_live = self._was_live, problem == ""
        if not self._was_live:
            self.changes = None  # the next dump reports no deletes
        if was_heard or was_live != self._was_live:
            try:
                self._after_run(problem)
            except Exception:
                self.changes = None  # or those that it took would be lost
                raise

    def _status(self) -> Any:
        """Return the server's own row about our database."""
        rows = self.server_tables["Database"].rows.values() if self.server_tables else ()
        return next((row for row in rows if row.name == self.schema_name), None)

    def _problem(self) -> str | None:
        """Return why the rows do not count; "" if they do; None if that is not known yet."""
        if not self.is_monitoring:
            return "the connection was lost"
        status, now = self._status(), time.monotonic()
        self.index = sum(status.index) if status else 0
        if status and status.model == "relay" and self.heard_at < self._connected_at:
            return self.unconfirmed or None
        if status and self.index:
            cluster, seen = "".join(map(str, status.cid)), self.position
            if (
                seen.cluster == cluster
                and self.index < seen.log_index
                and now < seen.seen_at + BEHIND_FOR_S
            ):
                self.session.force_reconnect()  # unlike the IDL's, this backs off
                return "the server is behind what another has sent"
            self.position = Position(cluster, self.index, now)
        return ""

    def _send(self) -> None:
        if self.is_monitoring and self._ping_wanted and self._pinged_at == math.inf:
            model = getattr(self._status(), "model", "standalone")
            if self.asks_leader and model != "standalone":
                self._request(_PING, "transact", self.schema_name, _write_through_leader())
            elif model == "relay":
                self._request(_PING, "transact", self.schema_name, _COMMIT)
            else:
                self._request(_PING, "echo")
            self._ping_wanted, self._pinged_at = False, time.monotonic()
        for key, operation in self.selects.copy().items() if self.is_monitoring else ():
            if operation:
                self.selects[key] = None
                self._request(_SELECT + key, "transact", self.schema_name, operation)
        if self._probe_wanted:
            self._request("echo", "echo")  # the session drops the reply to this id
            self._probe_wanted, self._probed_at = False, min(self._probed_at, time.monotonic())
        if address := self._move_to:
            self._move_to = ""
            self._try_next(address)
            self.session.reset_backoff()
            self.session.force_reconnect()

    def _request(self, name: str, method: str, *params: object) -> None:
        request = jsonrpc.Message.create_request(method, list(params))
        request.id = name
        self.session.send(request)

    def _receive(self, recv: Callable[[], Any]) -> Any:
        """Return the next message for the library, and handle the replies to our own requests."""
        while (message := recv()) and str(message.id).startswith((_PING, _SELECT)):
            if message.id == _PING:
                self._take_ping_reply(message)
            else:
                key, rows = message.id.removeprefix(_SELECT), (message.result or [{}])[0]
                self.selected[key] = [row["_uuid"][1] for row in rows.get("rows", ())]
                self.selects.pop(key, None)
        self._is_drained = not message
        return message

    def _take_ping_reply(self, message: Any) -> None:
        """Advance `heard_at`.

        The server sends its updates before a reply, so a reply shows that none is missing from
        before the request was sent. Mere traffic does not: it may be a backlog.
        """
        pinged_at, self._pinged_at = self._pinged_at, math.inf
        if message.type != message.T_REPLY:
            self._ping_wanted |= "canceled" in str(message.error)  # a relay has reconnected
        elif pinged_at < math.inf and self._confirms(message.result):
            self.heard_at = pinged_at

    def _confirms(self, results: list[Any]) -> bool:
        """Whether a ping's reply is proof. Where we cannot write, only the leader's own is."""
        status, self.unconfirmed = self._status(), ""
        has_written = len(results) == 1 and results[0].get("count")
        if not self.asks_leader or not results or has_written:
            return True
        if status.model == "clustered" and status.leader:
            return True
        self.unconfirmed = (
            "the leader cannot be asked through this server, which takes a write to the table "
            "Connection; allow that, or list every member of the cluster"
        )
        if status.model == "clustered" and self.remote.addresses[1:]:
            self.leader_only = True
            self.force_reconnect()
        return False

    def _run_session(self, run: Callable[[], None]) -> None:
        try:
            with _tls_files(self.remote):
                run()
        except OSError as error:  # a key or certificate is being replaced
            self.session.reconnect.connect_failed(timeval.msec(), error.errno or errno.EIO)
            self._after_run(f"cannot use the TLS files: {error.strerror}")

    def _try_next(self, address: str) -> None:
        self.session.next_remote = self.session.remotes.index(address)
