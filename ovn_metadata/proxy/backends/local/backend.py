"""Answers an identified guest from the instance files, as Nova would."""

from __future__ import annotations

import http
import logging
import time
from pathlib import Path
from typing import Any

import webob

from ovn_metadata.errors import Error
from ovn_metadata.model import Caller
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import DEFAULT_PROJECT, Instance, canonical_id
from ovn_metadata.store.passwords import MAX_PASSWORD_BYTES, Passwords
from ovn_metadata.store.views import trees

LOG = logging.getLogger(__name__)

_HTML = "text/html; charset=UTF-8"  # what Nova calls a password
_QUIET_S = 60  # a guest may ask without end, so the same warning is not repeated sooner
_MAX_WARNINGS = 1000  # in that time


def reply(page: trees.Page, status: int = 200) -> webob.Response:
    return webob.Response(
        status=status,
        app_iter=[page.body],
        headerlist=[("Content-Type", page.content_type), ("Content-Length", str(len(page.body)))],
    )


def refusal(status: int, reason: str = "The resource could not be found.") -> webob.Response:
    text = f"{status} {http.HTTPStatus(status).phrase}\n\n{reason}\n\n   "
    return reply(trees.Page(text.encode()), status)


class LocalBackend:
    """Safe in any number of threads."""

    def __init__(self, directory: InstanceDirectory, passwords_dir: Path) -> None:
        self._directory, self._passwords = directory, Passwords(passwords_dir)
        self._warned: set[str] = set()
        self._warned_since = time.monotonic()

    def status(self) -> dict[str, Any]:
        return {
            "directory": str(self._directory.path),
            "instances": len(self._directory.instances()),
            "problems": self._directory.problems(),
        }

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        instance = self._instance(caller)
        if not instance:
            return refusal(404)
        parts = trees.split(request.environ["PATH_INFO"])  # as it came: it need not be UTF-8
        if trees.is_password(parts):
            try:
                return self._password(request, instance)
            except (Error, OSError) as error:
                self.warn(f"cannot keep the password of instance {instance.id}: {error}")
                return refusal(500, "The password could not be read or stored.")
        page = trees.look_up(instance, parts, caller.address)
        return reply(page) if page else refusal(404)

    def warn(self, message: str) -> None:
        """Log why a request was refused, unless that was said a moment ago."""
        if time.monotonic() - self._warned_since > _QUIET_S:
            self._warned, self._warned_since = set(), time.monotonic()
        if message not in self._warned and len(self._warned) < _MAX_WARNINGS:
            self._warned.add(message)
            LOG.warning("%s", message)

    def _instance(self, caller: Caller) -> Instance | None:
        instance = self._directory.latest(caller.instance)
        if not instance:
            self.warn(
                f"no usable file in {self._directory.path} has the id {caller.instance!r}; "
                "see 'ovn-metadata instance validate'"
            )
        elif (
            caller.project
            and instance.project != DEFAULT_PROJECT
            and canonical_id(caller.project) != canonical_id(instance.project)
        ):
            self.warn(
                f"refusing instance {instance.id}: its port is in project "
                f"{caller.project!r}, but {instance.file} says {instance.project!r}"
            )
            return None
        return instance

    def _password(self, request: webob.Request, instance: Instance) -> webob.Response:
        if request.method not in ("GET", "POST"):
            return refusal(400, "GET and POST only are supported.")
        stored = self._passwords.get(instance.id)
        if request.method == "GET":
            return reply(trees.Page(stored, _HTML))
        if not stored:
            # Read from the stream: webob would spool a large body to a temporary file.
            posted = request.body_file.read(MAX_PASSWORD_BYTES + 1)
            if len(posted) > MAX_PASSWORD_BYTES:
                return refusal(400, "Request is too large.")
            if not posted or self._passwords.add(instance.id, posted):
                return reply(trees.Page(b"", _HTML))
        return refusal(409, "There was a conflict when trying to complete your request.")
