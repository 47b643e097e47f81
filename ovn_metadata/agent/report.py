"""The reconcilers' state as JSON, for the control socket. Call these with the loop's lock held."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ovn_metadata.guest_table import Entry, Key
from ovn_metadata.model import Port, Unservable
from ovn_metadata.sync.progress import Progress
from ovn_metadata.sync.reconciler import Reconciler

ATTACHMENT_STATES = ("served", "starting", "failing", "leaving")
PORT_STATES = ("served", "starting", "failing", "refused")


def attachments(reconciler: Reconciler) -> list[dict[str, Any]]:
    return [
        attachment(reconciler.name, attachment_id, progress, reconciler.entries(attachment_id))
        for attachment_id, progress in sorted(reconciler.attachments.items())
    ]


def _state(progress: Progress) -> tuple[str, str]:
    if isinstance(progress.attachment, Unservable):
        return "failing", progress.attachment.problem
    if progress.error:
        return "failing", progress.error
    if not progress.attachment:
        return "leaving", ""
    return "served" if progress.ready else "starting", ""


def attachment(
    datapath: str, attachment_id: str, progress: Progress, entries: Mapping[Key, Entry]
) -> dict[str, Any]:
    state, error = _state(progress)
    keys: dict[str, list[Key]] = {}
    for key, entry in entries.items():
        if not entry.refusal:
            keys.setdefault(entry.port.name, []).append(key)
    ports = progress.attachment.ports if progress.attachment else ()
    return {
        "id": attachment_id,
        "datapath": datapath,
        "state": state,
        "error": error,
        "unservable": isinstance(progress.attachment, Unservable),
        "ports": [_port(port, keys.get(port.name, []), state, error) for port in ports],
    }


def _port(port: Port, keys: list[Key], state: str, error: str) -> dict[str, Any]:
    fixed = [ip for ip, _ in port.addresses if not ip.startswith("fe80:")]
    if port.refusal:
        state, error = "unused" if port.is_unused else "refused", port.refusal
    elif port.disputed:
        state, error = "refused", f"another port claims {', '.join(port.disputed)} too"
    elif state == "served" and not keys:
        state = "starting"
    return {
        "name": port.name,
        "instance": port.instance,
        "project": port.project,
        "macs": port.macs,
        "addresses": fixed,
        "disputed": port.disputed,
        "attachment": port.plug_id,
        "keys": keys,
        "state": state,
        "error": error,
    }
