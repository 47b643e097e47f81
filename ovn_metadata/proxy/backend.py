"""What the proxy asks of a backend."""

from __future__ import annotations

from typing import Any, Protocol

import webob

from ovn_metadata.errors import Error
from ovn_metadata.model import Caller

DEADLINE = "proxy.deadline"  # in a request's environment, if it is due early; by `time.monotonic`


class BackendError(Error):
    """The backend gave no answer. `status` is what the guest is told."""

    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


class Unreachable(BackendError):
    """No connection was made, so no other request would fare better."""


class Declined(BackendError):
    """We gave up for a reason of our own. It says nothing of the backend's health."""


class Backend(Protocol):
    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        """Return `caller`'s answer. Called from many threads."""

    def status(self) -> dict[str, Any]:
        """Describe the backend, as JSON."""


def own_request(target: str, **environ: str) -> webob.Request:
    """Return a GET of the proxy's own making, with what a backend reads of the server's."""
    request = webob.Request.blank(target)
    request.environ.update(environ, REQUEST_URI=target, CONTENT_LENGTH="0")
    return request
