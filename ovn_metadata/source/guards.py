"""Adds the guards to any source and any driver, which need to know nothing of them.

An instance's guard becomes part of its ports. So a change withdraws them from the guest table, and
they are not answered again until their hop limit is in place.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

from ovn_metadata import model
from ovn_metadata.datapath.base import Datapath, Provisioned
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import HostError
from ovn_metadata.host.hop_limits import HopLimits
from ovn_metadata.model import NO_GUARD, Attachment, Guard, Port
from ovn_metadata.source.base import Source, View
from ovn_metadata.system import files, watcher

FORMAT = 1
HOLD_S = 3  # the longest that a source's first view waits for instance files
RETRY_S = 2


def hop_limits(parts: Parts) -> HopLimits:
    """Make the agent's one `HopLimits`, by way of `Parts.shared`."""
    return HopLimits(parts.config)


class GuardedSource:
    """A source whose ports have their instances' guards, or are pending while those are unknown.

    It keeps on disk which file gave each guard. So a guard is not dropped if that file is broken
    beyond recognition, or hangs, when the agent next starts.
    """

    def __init__(self, source: Source, parts: Parts) -> None:
        self._source, self._instances, self._wake = source, parts.instances, parts.wake
        self._files = parts.shared(_GuardFiles)
        self._attachments: dict[str, Attachment] = {}  # as the source has them
        self._outcomes: dict[str, Guard | str] = {}  # by instance: its guard, or why it is unknown
        self._held: set[str] = set()  # attachments that have changed, and are not reported yet
        self._holds_until = time.monotonic() + HOLD_S
        self._is_outdated = False
        self._prune_at = 0
        self._instances.subscribe(self._instances_changed)

    def _instances_changed(self, _: object) -> None:
        self._is_outdated = True
        self._wake()

    def poll(self) -> View:
        was_settled, view = self._instances.is_settled, self._source.poll()
        for attachment_id, attachment in view.changed.items():
            self._attachments.pop(attachment_id, None)
            if attachment:
                self._attachments[attachment_id] = attachment
        self._held.update(view.changed)
        is_outdated, self._is_outdated = self._is_outdated, False
        if is_outdated or len(self._outcomes) > self._prune_at or self._instances.hang():
            self._look_again()
        changed: dict[str, Attachment | None] = dict.fromkeys(self._held)
        for each in filter(None, map(self._attachments.get, self._held)):
            ports = tuple(map(self._with_guard, each.ports))
            changed[each.id] = dataclasses.replace(each, ports=ports)
        # At the start, guests that are running must not look unknown while their files are read.
        if time.monotonic() < self._holds_until:
            if self._is_outdated or not (was_settled and self._instances.is_settled):
                return View({}, loaded=False, complete=False, expecting=True)
            self._holds_until = 0 if view.complete else self._holds_until
        self._held = set()
        return view._replace(changed=changed)

    def _look_again(self) -> None:
        before, self._outcomes = self._outcomes, {}
        for key, attachment in self._attachments.items():
            for id in (port.instance for port in attachment.ports if port.instance in before):
                if self._outcome(id, is_new=isinstance(before[id], str)) != before[id]:
                    self._held.add(key)
        self._prune_at = 2 * len(self._outcomes) + 100

    def _outcome(self, id: str, *, is_new: bool = True) -> Guard | str:
        if id not in self._outcomes:
            self._outcomes[id] = self._files.guard_of(id, is_new=is_new) if id else NO_GUARD
        return self._outcomes[id]

    def _with_guard(self, port: Port) -> Port:
        if port.refusal or (outcome := self._outcome(port.instance)) == NO_GUARD:
            return port
        if isinstance(outcome, str):
            return dataclasses.replace(port, refusal=outcome, is_pending=True)
        return dataclasses.replace(port, guard=outcome)


class _GuardFiles:
    """Which file last gave each guest a guard. Unlike a `BootState`, this outlives a reboot."""

    def __init__(self, parts: Parts) -> None:
        self._instances, self._path = parts.instances, parts.config.state.private / "guards.json"
        self._files: dict[str, str] = {}  # by instance
        self._saving = watcher.Task(self._save)
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if (stored := json.loads(self._path.read_bytes()))["format"] == FORMAT:
                self._files = dict(stored["files"])

    def guard_of(self, id: str, *, is_new: bool) -> Guard | str:
        """Return an instance's guard, or else why that is not known."""
        last_file = self._files.get(id)
        if isinstance(outcome := self._instances.guard_of(id, last_file, is_new=is_new), str):
            return outcome
        guard, file = outcome
        if any(guard):
            self._files[id] = file
        else:
            self._files.pop(id, None)
        if self._files.get(id) != last_file:
            self._saving.wake()
        return guard

    def _save(self) -> float | None:
        content = {
            id: file
            for id, file in self._files.copy().items()
            if self._instances.guard_of(id, file, is_new=False) != (NO_GUARD, "")  # it has gone
        }
        try:
            text = json.dumps({"format": FORMAT, "files": content})
            files.replace(self._path, text.encode(), 0o600, durable=True)
        except OSError:
            return RETRY_S
        return None


class GuardedDriver:
    """A driver that also sets hop limits.

    `namespace` is that of all attachments; empty if each is a network with its own.
    """

    def __init__(self, driver: Datapath[Any], namespace: str, parts: Parts) -> None:
        self._driver, self._namespace, self._limits = driver, namespace, parts.shared(hop_limits)
        self.batch_size, self.ready, self.inspect = driver.batch_size, driver.ready, driver.inspect

    def _namespace_of(self, attachment_id: str) -> str:
        return self._namespace or model.namespace_of(attachment_id)

    def resync(self) -> set[str]:
        self._limits.resync()
        return self._driver.resync()

    def provision(self, attachments: Sequence[Attachment]) -> Mapping[str, Provisioned | Exception]:
        results = self._driver.provision(attachments)
        for attachment_id, result in results.items():
            namespace = self._namespace_of(attachment_id)
            if isinstance(result, Exception) or result.changes:  # the namespace may be a new one
                self._limits.invalidate(namespace)
            if isinstance(result, Provisioned):
                limits = {
                    key.address: limit
                    for key, entry in result.entries.items()
                    if (limit := entry.port.guard.hop_limit)
                }
                self._limits.want(namespace, (self, attachment_id), limits)
        return {key: self._limited(key, result) for key, result in results.items()}

    def _limited(self, attachment: str, result: Provisioned | Exception) -> Provisioned | Exception:
        if isinstance(result, Exception) or not result.entries:
            return result
        try:
            self._limits.ensure(self._namespace_of(attachment))
        except HostError as error:
            # One instance's guard must not cost its neighbours their answers.
            unguarded = {
                key: entry
                for key, entry in result.entries.items()
                if not (self._limits.for_all or entry.port.guard.hop_limit)
            }
            failure = HostError(f"cannot set the hop limit: {error}")
            return result._replace(entries=unguarded, failure=failure)
        return result

    def remove(self, *attachments: str) -> None:
        for attachment in attachments:
            namespace = self._namespace_of(attachment)
            self._limits.want(namespace, (self, attachment), {})
            self._limits.invalidate(namespace)
        self._driver.remove(*attachments)
