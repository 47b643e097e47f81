"""Sockets that only root may open: to a database, or for the kernel's events in all namespaces.

The helper opens one, and hands the descriptor over. oslo.privsep's channel cannot carry that, so
it goes by an abstract socket that the agent opens for the purpose. Each side checks the other.
"""

from __future__ import annotations

import errno
import hashlib
import os
import socket
import struct
from pathlib import Path

from ovn_metadata.errors import HostError
from ovn_metadata.host import checks, helper, helper_config
from ovn_metadata.host.helper import privileged
from ovn_metadata.system import unix_socket

EVENTS = "events"  # in the place of a database's address
TIMEOUT_S = 5

_LAST_AUTOBIND_NAME = 0xFFFFF  # the kernel's names are five hexadecimal digits
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid
_SOL_NETLINK, _LISTEN_ALL_NSID, _SO_RCVBUFFORCE = 270, 8, 33
# Links, neighbours, tc, IPv4 addresses, routes and rules, IPv6 addresses, routes and rules.
_GROUPS = 0x1 | 0x4 | 0x8 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 0x40000


def fetch(address: str) -> socket.socket:
    """In the agent: return a socket that does not block, for `EVENTS` or a configured database."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("")
        listener.listen()
        listener.setblocking(False)  # when the call returns, the descriptor is waiting
        if code := send_socket(_digest(address), int(listener.getsockname()[1:], 16)):
            raise OSError(code, os.strerror(code))
        while True:
            with listener.accept()[0] as sender:
                if _peer_uid(sender) == 0:
                    _, (descriptor,), _, _ = socket.recv_fds(sender, 1, 1, socket.MSG_CMSG_CLOEXEC)
                    fetched = socket.socket(fileno=descriptor)
                    fetched.setblocking(False)
                    return fetched


@privileged
def send_socket(digest: str, receiver: int) -> int:
    """Send the agent the socket whose address has that digest. Return 0 or an errno."""
    try:
        opened = _listen() if digest == _digest(EVENTS) else _connect(checks.digest(digest))
    except OSError as error:
        return error.errno or errno.ETIMEDOUT
    with opened, socket.socket(socket.AF_UNIX) as agent:
        agent.settimeout(TIMEOUT_S)
        agent.connect(f"\0{checks.number(receiver, 0, _LAST_AUTOBIND_NAME):05x}")
        if _peer_uid(agent) != helper.settings().agent_uid:
            raise HostError("a socket goes to the agent's user alone")
        socket.send_fds(agent, [b"x"], [opened.fileno()])
    return 0


def _listen() -> socket.socket:
    """Return a socket for events. To change anything through it, the sender needs privilege too."""
    events = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    events.setsockopt(_SOL_NETLINK, _LISTEN_ALL_NSID, 1)
    events.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 8 << 20)
    events.bind((0, _GROUPS))
    return events


def _connect(digest: str) -> socket.socket:
    config = helper.settings().config
    remotes = {
        ("ovs", "ovsdb_connection"): config.vswitch,
        ("ovn", "ovn_sb_connection"): config.southbound,
    }
    if config.manage_northbound and helper_config.is_set_by_root("northbound", "manage"):
        remotes["ovn", "ovn_nb_connection"] = config.northbound
    for option, remote in remotes.items():
        for address in remote.addresses:
            # Only root's choice counts, or the agent could name any socket of root's.
            if _digest(address) == digest and helper_config.is_set_by_root(*option):
                return unix_socket.connect(Path(address.removeprefix("unix:")), TIMEOUT_S)
    raise PermissionError(errno.EACCES, "no such database is configured")


def _digest(address: str) -> str:
    return hashlib.sha256(address.encode()).hexdigest()[:16]


def _peer_uid(connection: socket.socket) -> int:
    peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(peer)[1])
