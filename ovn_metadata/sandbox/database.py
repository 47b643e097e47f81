"""An ovsdb-server on a UNIX socket, and its rows."""

from __future__ import annotations

import contextlib
import json
import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ovn_metadata.sandbox.machine import TIMEOUT_S, Daemon, Machine, SandboxError

Row = dict[str, Any]

_SCHEMAS = {
    "Open_vSwitch": "/usr/share/openvswitch/vswitch.ovsschema",
    "OVN_Northbound": "/usr/share/ovn/ovn-nb.ovsschema",
    "OVN_Southbound": "/usr/share/ovn/ovn-sb.ovsschema",
}


class Database(Daemon):
    """An ovsdb-server, with further `arguments`. `schema` replaces the installed one."""

    def __init__(
        self,
        machine: Machine,
        name: str,
        database: str,
        path: Path,
        *arguments: str,
        schema: Path | None = None,
    ) -> None:
        self.database, self.path, self.address = database, path, f"unix:{path}"
        self.file = machine.directory / f"{name}.db"
        self._control = f"{machine.directory}/{name}.ctl"
        self.schema = schema or Path(_SCHEMAS[database])
        self._options = [f"--remote=p{self.address}", f"--unixctl={self._control}", *arguments]
        super().__init__(machine, name, ["ovsdb-server", self.file, *self._options], self._listens)

    def start(self) -> None:
        """Start the server; with an empty database if `file` is not there."""
        if not self.file.exists():
            self.machine.run(["ovsdb-tool", "create", self.file, self.schema])
        super().start()

    def relay(self, source: str) -> None:
        """Start the server as a relay of those at `source`."""
        self.command = ["ovsdb-server", f"relay:{self.database}:{source}", *self._options]
        self.start()

    def _listens(self) -> bool:
        """Return whether both sockets are open. The control socket comes last."""
        with socket.socket(socket.AF_UNIX) as client, socket.socket(socket.AF_UNIX) as control:
            return not (client.connect_ex(str(self.path)) or control.connect_ex(self._control))

    def appctl(self, *arguments: str) -> str:
        return self.machine.run(["ovs-appctl", "-t", self._control, *arguments])

    def transact(self, *operations: Row) -> list[Row]:
        """Run operations, in the notation of RFC 7047, as one transaction."""
        call = {"id": 0, "method": "transact", "params": [self.database, *operations]}
        with socket.socket(socket.AF_UNIX) as server:
            server.settimeout(10 * TIMEOUT_S)
            server.connect(str(self.path))
            server.sendall(json.dumps(call).encode())
            results: list[Row] = _receive(server)["result"]
        for result in results:
            if result and "error" in result:
                raise SandboxError(f"{self.database} refused a transaction: {result}")
        return results

    def rows(self, table: str, **equal: Any) -> list[Row]:
        """Return rows, with maps as dicts and sets as lists, save that a set of one is bare."""
        where = [[column, "==", value] for column, value in encode(equal).items()]
        found = self.transact({"op": "select", "table": table, "where": where})[0]["rows"]
        return [{column: _decode(value) for column, value in row.items()} for row in found]

    def row(self, table: str, **equal: Any) -> Row:
        """Return the first such row, or an empty one."""
        return next(iter(self.rows(table, **equal)), {})


def encode(row: Mapping[str, Any]) -> Row:
    """Return a row of dicts, lists and scalars in OVSDB's notation. A tuple is in it already."""
    return {
        column: ["map", list(value.items())]
        if isinstance(value, dict)
        else ["set", value]
        if isinstance(value, list)
        else value
        for column, value in row.items()
    }


def _decode(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind == "map":
        return {_decode(key): _decode(item) for key, item in content}
    return [_decode(item) for item in content] if kind == "set" else content


def _receive(server: socket.socket) -> Any:
    received = bytearray()
    while part := server.recv(1 << 20):
        received += part
        if received.endswith(b"}"):
            with contextlib.suppress(ValueError):
                return json.loads(received)
    raise SandboxError("the database closed the connection")
