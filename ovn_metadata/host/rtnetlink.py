"""The kernel's routing socket: its numbers, and its refusals."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from typing import Any

from pyroute2 import IPRoute, NetlinkError

from ovn_metadata.errors import HostError

IFF_UP, IFF_NOARP, IFF_LOWER_UP = 0x1, 0x80, 0x10000
IFA_F_NODAD, IFA_F_NOPREFIXROUTE = 0x2, 0x200
NUD_PERMANENT = 0x80
RT_SCOPE_LINK, RT_SCOPE_HOST = 253, 254
RT_TABLE_MAIN = 254
RTNH_F_ONLINK = 0x4
RTPROT_STATIC = 4


@contextlib.contextmanager
def tolerating(*codes: int) -> Iterator[None]:
    try:
        yield
    except NetlinkError as error:
        if error.code not in codes:
            raise


@contextlib.contextmanager
def session(action: str) -> Iterator[Any]:
    """Yield a socket in this thread's namespace; a refusal becomes "cannot `action`: why"."""
    try:
        with IPRoute(groups=0) as route:
            yield route
    except NetlinkError as error:
        hint = "; run this as root" if error.code == errno.EPERM else ""
        raise HostError(f"cannot {action}: {os.strerror(error.code)}{hint}") from error
