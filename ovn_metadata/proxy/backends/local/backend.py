"""Answers an identified guest from its instance, as Nova would."""

from __future__ import annotations

import functools
import http
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webob

from ovn_metadata.errors import Error, InputError
from ovn_metadata.guest_table import Reader, strictest
from ovn_metadata.http import wire
from ovn_metadata.model import Caller
from ovn_metadata.proxy.backends.local.handover import Handover
from ovn_metadata.store.format import clients
from ovn_metadata.store.instance import Instance, canonical_id
from ovn_metadata.store.records import MAX_PASSWORD_BYTES, Records
from ovn_metadata.store.views import boot_report, trees
from ovn_metadata.system.log_once import FLOOD_S, LogOnce

LOG = logging.getLogger(__name__)

_HTML = "text/html; charset=UTF-8"  # what Nova calls a password
_BOOT = trees.split(boot_report.PATH)
_NO_FILE = "no instance file has that id"
_UNGUARDED = (
    "its hypervisor does not enforce its guard; put the same 'guard' in a file there, or in [guard]"
)


def reply(page: trees.Page, status: int = 200) -> webob.Response:
    """Return a response with this page and no other header."""
    return webob.Response(
        status=status,
        app_iter=[page.body],
        headerlist=[("Content-Type", page.content_type), ("Content-Length", str(len(page.body)))],
    )


def refusal(status: int, reason: str = "The resource could not be found.") -> webob.Response:
    """Return an error page in Nova's layout."""
    text = f"{status} {http.HTTPStatus(status).phrase}\n\n{reason}\n\n   "
    return reply(trees.Page(text.encode()), status)


class LocalBackend:
    """The backend of the proxy with `backend = local`, and of `serve`. Safe in any thread.

    `look_up` is `InstanceDirectory.latest`, or has the same contract.
    """

    def __init__(self, look_up: Callable[[str], Instance | str], records_dir: Path) -> None:
        self._look_up, self._records = look_up, Records(records_dir)
        self.warn = LogOnce(LOG, FLOOD_S).warn

    def status(self) -> dict[str, Any]:
        return {}

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        instance = self._look_up(caller.instance)
        if isinstance(instance, str):
            return self._refuse(request, caller, 503 if instance else 404, instance or _NO_FILE)
        if caller.project and canonical_id(caller.project) != canonical_id(instance.project):
            cause = (
                f"its port is in project {caller.project!r}, not {instance.project!r}; "
                f"set 'project' in {instance.file or 'a file for it'}"
            )
            return self._refuse(request, caller, 404, cause)
        if any(instance.guard) and strictest(instance.guard, caller.guard) != caller.guard:
            return self._refuse(request, caller, 503, _UNGUARDED)
        path = request.environ["PATH_INFO"]  # as it came: it need not be UTF-8
        parts, user_agent = trees.split(path), request.environ.get("HTTP_USER_AGENT", "")
        client = clients.identify(user_agent, path)
        if "REMOTE_ADDR" in request.environ:  # else it is the operator's probe
            self._records.note_request(instance, caller.plug, caller.address, client)
        if parts[-1] == "user_data" and (why := clients.why_fatal(instance, client)):
            self.warn("fatal user data", why)
        try:
            if trees.is_password(parts):
                return self._password(request, instance, caller.plug)
            if instance.report_boot and parts == _BOOT:
                return self._boot(request, instance, caller)
        except (Error, OSError) as error:
            self.warn("records", f"cannot keep what instance {instance.id} posts: {error}")
            return refusal(500, "That could not be read or stored.")
        page = trees.look_up(instance, parts, caller.address, user_agent)
        return reply(page) if page else refusal(404)

    def _refuse(
        self, request: webob.Request, caller: Caller, status: int, cause: str
    ) -> webob.Response:
        """Tell the operator `cause`. A first boot waits through 503, and takes 404 as final."""
        self.warn(status, f"answering {status} to instance {caller.instance!r}: {cause}")
        request.environ["proxy.cause"] = cause  # for the operator's probe
        if status == 404:
            return refusal(status)
        response = refusal(status, "The instance's file is refused, or not read yet.")
        response.retry_after, response.headers[wire.WITHDRAWN] = 1, "yes"
        return response

    def _boot(self, request: webob.Request, instance: Instance, caller: Caller) -> webob.Response:
        if request.method != "POST":
            response = refusal(405, "Only POST is supported.")
            response.allow = ["POST"]
            return response
        body = request.body_file.read(boot_report.MAX_BYTES + 1)
        try:
            boot = boot_report.parse(body, caller.address, caller.is_confirmed)
        except InputError as error:
            self.warn("bad report", f"refusing instance {instance.id}'s boot report: {error}")
            return refusal(400, str(error))
        if self._records.post_boot(instance, caller.plug, boot):
            return reply(trees.Page(b""))
        return refusal(409, "Other host keys have been reported already.")

    def _password(self, request: webob.Request, instance: Instance, plug: str) -> webob.Response:
        if request.method == "GET":
            return reply(trees.Page(self._records.password(instance, plug), _HTML))
        if request.method != "POST":
            return refusal(400, "GET and POST only are supported.")
        # Read from the stream: webob would spool a large body to a temporary file.
        posted = request.body_file.read(MAX_PASSWORD_BYTES + 1)
        if len(posted) > MAX_PASSWORD_BYTES:
            return refusal(400, "Request is too large.")
        if not posted or self._records.post_password(instance, plug, posted):
            return reply(trees.Page(b"", _HTML))
        return refusal(409, "There was a conflict when trying to complete your request.")


@functools.cache
def in_proxy(table: Reader) -> LocalBackend:
    """Return the proxy's one backend. Its working directory is the shared state directory."""
    return LocalBackend(Handover(table).look_up, Path())
