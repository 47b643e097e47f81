"""Has the OVSDB library reach UNIX sockets that only root may open, as Debian's are."""

from __future__ import annotations

import errno
from typing import Any

from ovs import stream

from ovn_metadata.host import root_sockets


class _UnixStream(stream.UnixStream):  # type: ignore[misc]
    @staticmethod
    def _open(suffix: str, dscp: int) -> Any:
        code, opened = stream.UnixStream._open(suffix, dscp)
        if code != errno.EACCES:
            return code, opened
        try:
            return 0, root_sockets.fetch(f"unix:{suffix}")
        except Exception as error:  # a helper that fails is for its supervisor to report
            return getattr(error, "errno", None) or code, None


def reach_through_helper() -> None:
    """From now on, ask the helper whenever a database's socket refuses our user."""
    stream.Stream.register_method("unix", _UnixStream)
