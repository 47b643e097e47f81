"""Every patch of ovs, ovsdbapp and oslo, and every use of their internals.

Each names the defect that it works around, and has a test in tests/unit/system/test_compat.py that
fails once the defect is gone. setup.cfg caps the libraries at the versions tested.

Any layer may import this module, so it imports a library only in the function that needs it.
"""

from __future__ import annotations

import contextlib
import json
import random
import re
import select
import socket
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from uuid import UUID

# Up to the next brace that is outside a string, or to the start of a string that has not ended.
_BETWEEN_BRACES = re.compile(r'[^"{}]*(?:"[^"\\]*(?:\\.[^"\\]*)*"[^"{}]*)*', re.DOTALL)


def read_config_with(parser: type) -> None:
    """oslo.config reads a file in the locale's encoding, and has no hook for another."""
    from oslo_config import cfg

    cfg.ConfigParser = parser


def command_line_of(conf: Any) -> list[str]:
    """oslo.config keeps --config-file and --config-dir apart, and so does not tell their order."""
    return list(conf._args)


def log_to_journal_with(journal: object) -> None:
    """oslo.log's `use_journal` needs systemd-python, of which PyPI has no wheel."""
    from oslo_log import handlers

    handlers.journal = handlers.journal or journal


def log_options() -> list[Any]:
    """oslo.log lists its options only in a private module."""
    from oslo_log import _options

    return [option for _, members in _options.list_opts() for option in members]


def call_when_helper_ends(functions: list[Callable[[], None]]) -> None:
    """oslo.privsep has no hook for its daemon's end, and a forked one skips `atexit`."""
    from oslo_privsep import daemon

    serve = daemon.Daemon.loop

    def loop(self: Any) -> None:
        try:
            serve(self)
        finally:
            for function in functions:
                with contextlib.suppress(Exception):
                    function()

    daemon.Daemon.loop = loop


def patch_ovs() -> None:
    import ovs.json
    from ovs import dns_resolve, jsonrpc, poller

    poller.SelectPoll = _Poll
    dns_resolve.resolve = resolve
    if ovs.json.PARSER == ovs.json.PARSER_PY:
        jsonrpc.Connection.parser = _parser_property()


class _Poll:
    """ovs waits with select(), which fails on a descriptor above 1023."""

    def __init__(self) -> None:
        self._events: dict[int, int] = defaultdict(int)

    def register(self, file: Any, events: int) -> None:
        self._events[file if isinstance(file, int) else file.fileno()] |= events

    def poll(self, timeout_ms: float) -> list[tuple[int, int]]:
        waiting = select.poll()
        for descriptor, events in self._events.items():
            waiting.register(descriptor, events)
        return waiting.poll(timeout_ms)


def resolve(name: str) -> str | None:
    """ovs resolves names with bindings to unbound, which PyPI does not have.

    Each attempt to connect asks again and takes any address: a name may be a whole cluster's.
    """
    with contextlib.suppress(OSError, UnicodeError):
        return str(random.choice(socket.getaddrinfo(name, None, type=socket.SOCK_STREAM))[4][0])
    return None


class Parser:
    """Finds the end of one JSON object in a stream. The methods are those of ovs.json.Parser."""

    def __init__(self) -> None:
        self._scanned: list[str] = []
        self._open_string = ""
        self._depth = 0
        self._done = False

    def feed(self, part: str) -> int:
        """Return how many characters of `part` belong to the object."""
        text, position = self._open_string + part, 0
        while not self._done:
            between = _BETWEEN_BRACES.match(text, position)
            position = between.end() if between else position
            if text[position : position + 1] not in ("{", "}"):
                break
            self._depth += 1 if text[position] == "{" else -1
            self._done, position = self._depth <= 0, position + 1
        self._scanned.append(text[:position])
        self._open_string = "" if self._done else text[position:]
        return len(part) - (len(text) - position if self._done else 0)

    def is_done(self) -> bool:
        return self._done

    def finish(self) -> Any:
        """Return the object, or a text that says what is wrong."""
        try:
            return json.loads("".join(self._scanned))
        except (ValueError, RecursionError) as error:
            return str(error)


def _parser_property() -> property:
    """ovs from PyPI lacks its C extension, and then parses JSON with a call for each character.

    A connection makes the library's parser whenever it has none. Now it always has ours.
    """

    def put(connection: Any, parser: Parser | None) -> None:
        vars(connection)["parser"] = parser or Parser()

    return property(lambda connection: vars(connection)["parser"], put)


def atoms(row: Any, column: str) -> set[Any]:
    """As an attribute, a set of references hides those to rows that are not replicated.

    Each atom has its UUID as `value`, and keeps its hash, so a set of them is cheap.
    """
    return set(row._data[column].values)


def references(row: Any, column: str) -> list[UUID]:
    return [atom.value for atom in row._data[column].values]


def string_map(row: Any, column: str) -> dict[str, str]:
    """As an attribute, a map is sorted and converted at each reading, at 100 times the cost."""
    return {key.value: value.value for key, value in row._data[column].values.items()}


def table_of(row: Any) -> str:
    """A row does not say which table it is in."""
    return str(row._table.name)


def stop_without_waiting(connection: Any) -> None:
    """ovsdbapp's `stop` blocks while a transaction is queued. The caller wakes the thread."""
    connection.is_running = False


class IdlPatches:
    """Goes before the library's Idl among the bases of a class."""

    _session: Any
    _last_seqno: int
    _request_id: object
    state: int
    tables: dict[str, Any]
    IDL_S_MONITORING: int

    @property
    def session(self) -> Any:
        """The IDL has no way to set its back-off, to choose a member, or to send a request."""
        return self._session

    def guard_connecting(self, guard: Callable[[Callable[[], None]], None]) -> None:
        """The session lets the error of a missing TLS file through, and tries again at once."""
        run = self._session.run
        self._session.run = lambda: guard(run)

    def filter_messages(self, receive: Callable[[Callable[[], Any]], Any]) -> None:
        """The IDL takes any reply that it does not expect for the ack of a condition."""
        recv = self._session.recv
        self._session.recv = lambda: receive(recv)

    @property
    def is_monitoring(self) -> bool:
        """`state` stays MONITORING during an outage."""
        return bool(
            self._session.is_connected()
            and self._last_seqno == self._session.get_seqno()
            and self.state == self.IDL_S_MONITORING
        )

    def conditions_acked(self) -> bool:
        """`cond_change` promises a sequence number that is not always reached."""
        return all(
            table.condition_state.new is None and table.condition_state.requested is None
            for table in self.tables.values()
        )

    def wait(self, waiting: Any) -> None:
        """The IDL spins on a changed condition that it cannot send yet."""
        if self._session.is_connected() and self._request_id is None:
            super().wait(waiting)  # type: ignore[misc]
        else:
            self._session.wait(waiting)
            self._session.recv_wait(waiting)
