"""How many files a process may hold open."""

from __future__ import annotations

import resource


def raise_limit() -> None:
    """Allow all that the hard limit does. The usual soft one, 1,024, is too few for a full host."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
