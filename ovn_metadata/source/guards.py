"""Adds the guards to any source and any driver, which need to know nothing of them.

An instance's guard becomes part of its ports. So a change withdraws them from the guest table, and
they are not answered again until their hop limit is in place.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from ovn_metadata import model
from ovn_metadata.datapath.base import Datapath, Provisioned
from ovn_metadata.datapath.parts import Parts
from ovn_metadata.errors import HostError
from ovn_metadata.host.hop_limits import HopLimits
from ovn_metadata.model import Attachment, Guard
from ovn_metadata.source.base import Source, View
from ovn_metadata.store.instance import Instance


def hop_limits(parts: Parts) -> HopLimits:
    return HopLimits(parts.config)


class GuardedSource:
    def __init__(self, source: Source, parts: Parts) -> None:
        self._source, self._instances, self._wake = source, parts.instances, parts.wake
        self._attachments: dict[str, Attachment] = {}  # as the source has them
        self._guard_of = functools.lru_cache(4096)(self._look_up)
        self._is_outdated = self._has_seen_a_guard = False
        self._instances.subscribe(self._instances_changed)

    def _instances_changed(self, changed: list[Instance]) -> None:
        self._has_seen_a_guard |= any(any(instance.guard) for instance in changed)
        if self._has_seen_a_guard:
            self._is_outdated = True
            self._wake()

    def poll(self) -> View:
        view = self._source.poll()
        changed = view.changed
        for attachment_id, attachment in changed.items():
            self._attachments.pop(attachment_id, None)
            if attachment:
                self._attachments[attachment_id] = attachment
        if not self._has_seen_a_guard:
            return view
        if self._is_outdated:
            self._is_outdated = False
            self._guard_of.cache_clear()
            changed = {**changed, **self._attachments}
        return view._replace(
            changed={key: each and self._guarded(each) for key, each in changed.items()}
        )

    def _look_up(self, instance_id: str) -> Guard | None:
        instance = self._instances.get(instance_id)
        return instance.guard if instance and any(instance.guard) else None

    def _guarded(self, attachment: Attachment) -> Attachment:
        ports = tuple(
            dataclasses.replace(port, guard=guard)
            if (guard := self._guard_of(port.instance))
            else port
            for port in attachment.ports
        )
        return dataclasses.replace(attachment, ports=ports)


class GuardedDriver:
    """`namespace` is that of all attachments; empty if each is a network with its own."""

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

    def remove(self, attachment: str) -> None:
        namespace = self._namespace_of(attachment)
        self._limits.want(namespace, (self, attachment), {})
        self._limits.invalidate(namespace)
        self._driver.remove(attachment)
