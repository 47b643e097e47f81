"""The interface between the proxy and a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import webob

from ovn_metadata.http.wire import Refused
from ovn_metadata.model import Caller

# Optional keys of a request's environment.
TIMEOUT_S = "proxy.timeout_s"  # in place of the settings' time-out
IS_URGENT = "proxy.is_urgent"  # the calling thread has a guest to attend to, so it takes `Slow`
MOMENT_S = 0.25  # for which an urgent request may keep its thread


class BackendError(Refused):
    """The backend gave no answer. `status` is what the guest is told."""


class Unreachable(BackendError):
    """No connection was made, so no other request would fare better."""


class Declined(BackendError):
    """We gave up for a reason of our own. It says nothing of the backend's health."""


class Slow(Exception):
    """An urgent request takes more than a moment. `finish` waits for its answer."""

    def __init__(self, finish: Callable[[], webob.Response]) -> None:
        self.finish = finish


class Backend(Protocol):
    """Whatever has the guests' data."""

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        """Return `caller`'s answer. Called from many threads."""

    def status(self) -> dict[str, Any]:
        """Describe the backend, as JSON."""


def own_request(target: str, **environ: str) -> webob.Request:
    """Return a GET of the proxy's own making, with what a backend reads of the server's."""
    request = webob.Request.blank(target)
    request.environ.update(environ, REQUEST_URI=target, CONTENT_LENGTH="0")
    return request
