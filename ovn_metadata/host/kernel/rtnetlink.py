"""The kernel's routing socket through pyroute2: its numbers, and its refusals.

pyroute2 is imported at first use, so a host that needs only what `netlink` packs never loads it.
"""

from __future__ import annotations

import os
from typing import Any

from ovn_metadata.errors import HostError

IFF_UP, IFF_NOARP, IFF_LOWER_UP = 0x1, 0x80, 0x10000
IFA_F_NODAD = 0x2
NUD_NOARP, NUD_PERMANENT = 0x40, 0x80
RT_SCOPE_LINK, RT_SCOPE_HOST = 253, 254
RT_TABLE_MAIN = 254
RTNH_F_ONLINK = 0x4
RTPROT_STATIC = 4


def connect() -> Any:
    """Return a socket in this thread's namespace, for a `with` block."""
    import pyroute2

    return pyroute2.IPRoute(groups=0)


def cause(error: Exception) -> str:
    """Describe a failure of the host. Any other exception is a bug, and is raised again."""
    if isinstance(error, HostError | OSError):
        return str(error)
    import pyroute2

    if not isinstance(error, pyroute2.NetlinkError):
        raise error
    return os.strerror(error.code)
