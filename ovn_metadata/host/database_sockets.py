"""Connections to databases whose UNIX sockets only root may open, as Debian's packages make them.

The helper connects, and hands the descriptor over. oslo.privsep's channel cannot carry one, so it
goes by an abstract socket that the agent opens for the purpose. Each side checks who the other is.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import socket
import struct
from pathlib import Path
from typing import Any

from ovs import stream

from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, helper, helper_config
from ovn_metadata.host.helper import privileged
from ovn_metadata.system import unix_socket

TIMEOUT_S = 5
_LAST_AUTOBIND_NAME = 0xFFFFF  # the kernel's names are five hexadecimal digits
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


def _digest(address: str) -> str:
    return hashlib.sha256(address.encode()).hexdigest()[:16]


def _peer_uid(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(peer)[1])


@privileged
def connect_database(digest: str, receiver: int) -> int:
    """Send the agent a connection to one of the configured sockets. Return 0 or an errno."""
    config, agent_uid = helper.settings()
    remotes = {
        ("ovs", "ovsdb_connection"): config.vswitch,
        ("ovn", "ovn_sb_connection"): config.southbound,
    }
    if config.manage_northbound and helper_config.is_set_by_root("northbound", "manage"):
        remotes["ovn", "ovn_nb_connection"] = config.northbound
    addresses = {
        _digest(address): address
        for option, remote in remotes.items()
        if helper_config.is_set_by_root(*option)  # or the agent could name any socket of root's
        for address in remote.addresses
    }
    if not (address := addresses.get(checks.digest(digest))):
        return errno.EACCES
    try:
        database = unix_socket.connect(Path(address.removeprefix("unix:")), TIMEOUT_S)
    except OSError as error:
        return error.errno or errno.ETIMEDOUT
    with database, socket.socket(socket.AF_UNIX) as agent:
        agent.settimeout(TIMEOUT_S)
        agent.connect(f"\0{checks.number(receiver, 0, _LAST_AUTOBIND_NAME):05x}")
        if _peer_uid(agent) != agent_uid:
            raise HostError("a database connection goes to the agent's user alone")
        socket.send_fds(agent, [b"x"], [database.fileno()])
    return 0


def _fetch(address: str) -> tuple[int, socket.socket | None]:
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        listener.setblocking(False)  # when the call returns, the descriptor is waiting
        if code := connect_database(_digest(address), int(listener.getsockname()[1:], 16)):
            return code, None
        while True:
            with listener.accept()[0] as sender:
                if _peer_uid(sender) == 0:
                    _, (descriptor,), _, _ = socket.recv_fds(sender, 1, 1)
                    database = socket.socket(fileno=descriptor)
                    database.setblocking(False)
                    return 0, database


class _UnixStream(stream.UnixStream):  # type: ignore[misc]
    @staticmethod
    def _open(suffix: str, dscp: int) -> Any:
        code, opened = stream.UnixStream._open(suffix, dscp)
        if code == errno.EACCES:
            # A helper that fails is for its supervisor to report. Our caller tries again.
            with contextlib.suppress(Exception):
                return _fetch(f"unix:{suffix}")
        return code, opened


def reach_through_helper() -> None:
    """From now on, ask the helper whenever a database's socket refuses our user."""
    stream.Stream.register_method("unix", _UnixStream)
