"""TCP sockets that listen where an operator says."""

from __future__ import annotations

import socket

from ovn_metadata.errors import Error, InputError


def listen(host: str, port: int, backlog: int = 128, *, dual_stack: bool = True) -> socket.socket:
    """An empty host is every IPv4 address; `::` is every address, unless not `dual_stack`."""
    try:
        # Of a name with both kinds of address, such as localhost, take the IPv4 one.
        family, *_, address = min(
            socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        )
        return socket.create_server(
            address, family=family, backlog=backlog, dualstack_ipv6=dual_stack and host == "::"
        )
    except (socket.gaierror, UnicodeError):
        raise InputError(f"cannot resolve {host!r}") from None
    except OSError as error:
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        raise Error(f"cannot listen on {place}: {str(error.strerror).partition(' (')[0]}") from None
