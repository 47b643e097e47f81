"""Port 80 in our namespaces. The helper binds it, and haproxy inherits the sockets.

Where a haproxy is yet to come the helper can hold the port, so that a guest waits in the kernel's
queue and is not refused.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time

from ovn_metadata import model
from ovn_metadata.config.datapaths import DATAPATHS
from ovn_metadata.host import helper
from ovn_metadata.host.kernel import links, netlink, netns

ACKNOWLEDGE_TIMEOUT_S = 0.5  # a living guest takes a few milliseconds

_IP_TRANSPARENT, _IPV6_TRANSPARENT = 19, 75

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


def take(namespace: str) -> dict[str, socket.socket]:
    """Return a namespace's listeners, held or new, by their names in haproxy's config."""
    if namespace in _held and _held[namespace][0] == netns.identity(namespace):
        return _held.pop(namespace)[1]
    release(namespace)
    with netns.inside(namespace):
        # Since Linux 5.14, this has a listener that closes leave its queue to the others.
        with contextlib.suppress(FileNotFoundError):
            links.ensure_sysctls({"ipv4/tcp_migrate_req": 1})
        families = {"LISTENER_IPV4": socket.AF_INET}
        if os.path.exists("/proc/sys/net/ipv6"):
            families["LISTENER_IPV6"] = socket.AF_INET6
        transparent = not model.network_of(namespace)
        return {name: _listen(family, transparent) for name, family in families.items()}


def hold(namespace: str) -> None:
    """Listen until a haproxy takes over. Beside another listener, this gets its share of guests."""
    with contextlib.suppress(OSError):  # the set-up will report it
        _held[namespace] = netns.identity(namespace), take(namespace)


def release(namespace: str) -> None:
    for listener in _held.pop(namespace, (None, {}))[1].values():
        listener.close()


def bound_addresses(namespace: str) -> set[str]:
    """Return the addresses at which something listens on port 80."""
    with contextlib.suppress(OSError), netns.inside(namespace):
        listeners = netlink.tcp_sockets(listening=True)
        return {each.local_ip for each in listeners if each.local_port == 80}
    return set()


def _abort_unacknowledged() -> None:
    """When the agent has gone, abort the replies that a guest on a plain bridge has not taken.

    TCP would send them again to whoever gets that ofport next. Waiting requests stay.
    """
    if "bridge" not in helper.settings().config.datapaths:
        return
    deadline = time.monotonic() + ACKNOWLEDGE_TIMEOUT_S
    with contextlib.suppress(OSError), netns.inside(DATAPATHS["bridge"].namespace):
        while sending := [each for each in netlink.tcp_sockets() if each.unacknowledged]:
            is_late = time.monotonic() > deadline
            netlink.abort(each for each in sending if each.retransmissions or is_late)
            if is_late:
                return
            time.sleep(0.02)


helper.on_exit.append(_abort_unacknowledged)
