"""The kernel's routing socket through pyroute2: its numbers, and its refusals.

pyroute2 is imported at first use, so a host that needs only what `netlink` packs never loads it.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from ovn_metadata.errors import HostError

IFF_UP, IFF_NOARP, IFF_LOWER_UP = 0x1, 0x80, 0x10000
IFA_F_NODAD, IFA_F_NOPREFIXROUTE = 0x2, 0x200
NUD_NOARP, NUD_PERMANENT = 0x40, 0x80
RT_SCOPE_LINK, RT_SCOPE_HOST = 253, 254
RT_TABLE_MAIN = 254
RTNH_F_ONLINK = 0x4
RTPROT_STATIC = 4


def connect() -> Any:
    """Return a socket in this thread's namespace, for a `with` block."""
    import pyroute2

    return pyroute2.IPRoute(groups=0)


def refusal(error: Exception) -> int | None:
    """Return the errno, if `error` is the kernel's refusal of a request on such a socket."""
    import pyroute2

    return error.code if isinstance(error, pyroute2.NetlinkError) else None


def cause(error: Exception) -> str:
    """Describe a failure of the host. Any other exception is a bug, and is raised again."""
    if isinstance(error, HostError | OSError):
        return str(error)
    if (code := refusal(error)) is None:
        raise error
    return os.strerror(code)


@contextlib.contextmanager
def tolerating(*codes: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if refusal(error) not in codes:
            raise


@contextlib.contextmanager
def session(action: str) -> Iterator[Any]:
    """Yield a socket in this thread's namespace; a refusal becomes "cannot `action`: why"."""
    try:
        with connect() as route:
            yield route
    except Exception as error:
        if (code := refusal(error)) is None:
            raise
        hint = "; run this as root" if code == errno.EPERM else ""
        raise HostError(f"cannot {action}: {os.strerror(code)}{hint}") from error
