"""Answers an identified guest from the instance files, as Nova would."""

from __future__ import annotations

import http
import logging
from pathlib import Path
from typing import Any

import webob

from ovn_metadata.errors import Error, InputError
from ovn_metadata.model import Caller
from ovn_metadata.store.directory.instances import InstanceDirectory
from ovn_metadata.store.instance import DEFAULT_PROJECT, Instance, canonical_id
from ovn_metadata.store.records import MAX_PASSWORD_BYTES, Boots, Passwords
from ovn_metadata.store.views import boot_report, trees
from ovn_metadata.system.log_once import FLOOD_S, LogOnce

LOG = logging.getLogger(__name__)

_HTML = "text/html; charset=UTF-8"  # what Nova calls a password
_BOOT = trees.split(boot_report.PATH)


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
        self.directory, self._passwords = directory, Passwords(passwords_dir)
        self._boots = Boots(passwords_dir.with_name("boots"))
        self.warn = LogOnce(LOG, FLOOD_S).warn

    def status(self) -> dict[str, Any]:
        return {
            "directory": str(self.directory.path),
            "instances": len(self.directory.instances()),
            "problems": self.directory.problems(),
        }

    def answer(self, request: webob.Request, caller: Caller) -> webob.Response:
        instance = self.directory.latest(caller.instance)
        if not instance:
            return self._missing(caller.instance)
        if (
            caller.project
            and instance.project != DEFAULT_PROJECT
            and canonical_id(caller.project) != canonical_id(instance.project)
        ):
            self.warn(
                "wrong project",
                f"refusing instance {instance.id}: its port is in project "
                f"{caller.project!r}, but {instance.file} says {instance.project!r}",
            )
            return refusal(404)
        parts = trees.split(request.environ["PATH_INFO"])  # as it came: it need not be UTF-8
        try:
            if trees.is_password(parts):
                return self._password(request, instance)
            if instance.report_boot and parts == _BOOT:
                return self._boot(request, instance, caller)
        except (Error, OSError) as error:
            self.warn("records", f"cannot keep what instance {instance.id} posts: {error}")
            return refusal(500, "That could not be read or stored.")
        page = trees.look_up(instance, parts, caller.address)
        return reply(page) if page else refusal(404)

    def _missing(self, id: str) -> webob.Response:
        """Clients take 404 as final, so it is for an instance that no file may be meant for."""
        if why_pending := self.directory.why_pending(("id", id)) or (
            self.directory.get(id) and "it is new"
        ):
            self.warn("refused instance", f"instance {id!r} has to wait: {why_pending}")
            response = refusal(503, "The instance's file is refused, or not read yet.")
            response.retry_after = 1
            return response
        self.warn("unknown instance", f"no file in {self.directory.path} has the id {id!r}")
        return refusal(404)

    def _boot(self, request: webob.Request, instance: Instance, caller: Caller) -> webob.Response:
        if request.method != "POST":
            response = refusal(405, "Only POST is supported.")
            response.allow = ["POST"]
            return response
        if not self._boots.get(instance.id):
            body = request.body_file.read(boot_report.MAX_BYTES + 1)
            try:
                boot = boot_report.parse(body, caller.address)
            except InputError as error:
                self.warn("bad report", f"refusing instance {instance.id}'s boot report: {error}")
                return refusal(400, str(error))
            if self._boots.add(instance, boot):
                LOG.info("instance %s has finished its first boot", instance.id)
                return reply(trees.Page(b""))
        return refusal(409, "The first boot has been reported already.")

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
            if not posted or self._passwords.add(instance, posted):
                return reply(trees.Page(b"", _HTML))
        return refusal(409, "There was a conflict when trying to complete your request.")
