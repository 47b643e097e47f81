"""Port 80 in our namespaces. The helper binds it, and haproxy inherits the sockets.

Where a haproxy is yet to come the helper can hold the port, so that a guest waits in the kernel's
queue and is not refused.
"""

from __future__ import annotations

import contextlib
import os
import socket
import struct
from collections.abc import Sequence

from ovn_metadata import model
from ovn_metadata.host.helper import privileged
from ovn_metadata.host.kernel import netns

_IP_TRANSPARENT, _IPV6_TRANSPARENT = 19, 75
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, _TCP_LISTEN = 4, 20, 0x301, 10

_held: dict[str, tuple[int | None, dict[str, socket.socket]]] = {}  # by name: identity, sockets


def _listen(family: int, transparent: bool) -> socket.socket:
    listener = socket.socket(family)
    # The haproxy that this one replaces listens until this one is ready.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    if family == socket.AF_INET6:
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        listener.setsockopt(socket.IPPROTO_IPV6, _IPV6_TRANSPARENT, transparent)
    else:
        listener.setsockopt(socket.IPPROTO_IP, _IP_TRANSPARENT, transparent)
    listener.bind(("", 80))
    listener.listen(4096)
    return listener


def _bind(namespace: str) -> dict[str, socket.socket]:
    # With this, which came in Linux 5.14, a listener that closes leaves its queue to the others.
    with (
        contextlib.suppress(FileNotFoundError),
        open("/proc/sys/net/ipv4/tcp_migrate_req", "wb", 0) as setting,
    ):
        setting.write(b"1")
    families = {"LISTENER_IPV4": socket.AF_INET}
    if os.path.exists("/proc/sys/net/ipv6"):
        families["LISTENER_IPV6"] = socket.AF_INET6
    transparent = not model.network_of(namespace)
    return {name: _listen(family, transparent) for name, family in families.items()}


def _bound_addresses() -> set[str]:
    """Return the IPv4 addresses at which something listens on port 80, in this thread's namespace.

    /proc/net/tcp would walk the connections of the whole host for that.
    """
    request = struct.pack(
        "=IHH8xBB2xI48x",
        *(72, _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST),
        *(socket.AF_INET, socket.IPPROTO_TCP, 1 << _TCP_LISTEN),
    )
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.send(request)
        reply = kernel.recv(32768)
    found = set()
    while reply:
        length, kind = struct.unpack_from("=IH", reply)
        if kind == _SOCK_DIAG_BY_FAMILY and struct.unpack_from("!H", reply, 20) == (80,):
            found.add(socket.inet_ntoa(reply[24:28]))
        reply = reply[length:]
    return found


def take(namespace: str) -> dict[str, socket.socket]:
    """Inside `namespace`: return its listeners, by their names in haproxy's config."""
    identity, held = _held.pop(namespace, (None, {}))
    if identity == netns.identity(namespace):
        return held
    _close(held)
    return _bind(namespace)


def _close(held: dict[str, socket.socket]) -> None:
    for listener in held.values():
        listener.close()


@privileged
def hold_ports(namespaces: Sequence[str], even_if_taken: bool) -> None:
    """Listen where nothing does. Beside another listener ours would get its share of the guests."""
    for namespace in namespaces:
        with contextlib.suppress(OSError), netns.inside(namespace):  # the set-up will report it
            if even_if_taken or not _bound_addresses():
                _held[namespace] = (netns.identity(namespace), take(namespace))


@privileged
def release_port(namespace: str) -> None:
    _close(_held.pop(namespace, (None, {}))[1])


@privileged
def with_other_listeners(namespaces: Sequence[str]) -> Sequence[str]:
    """Return those where the metadata address itself is bound. Ours bind every address."""
    found = []
    for namespace in namespaces:
        with contextlib.suppress(OSError), netns.inside(namespace):
            if model.METADATA_IPV4 in _bound_addresses():
                found.append(namespace)
    return found
