"""The lanes' state as JSON, for the control socket. Call these with the loop's lock held."""

from __future__ import annotations

from typing import Any

from ovn_metadata.guest_table import Key
from ovn_metadata.model import Port, Site, Unservable
from ovn_metadata.sync.lane import Lane, Progress


def sites(lane: Lane) -> list[dict[str, Any]]:
    return [_site(lane, site_id, progress) for site_id, progress in sorted(lane.sites.items())]


def _state(progress: Progress) -> tuple[str, str]:
    if isinstance(progress.site, Unservable):
        return "failing", progress.site.problem
    if progress.error:
        return "failing", progress.error
    if not progress.site:
        return "leaving", ""
    return "served" if progress.ready else "starting", ""


def _site(lane: Lane, site_id: str, progress: Progress) -> dict[str, Any]:
    state, error = _state(progress)
    keys: dict[str, list[Key]] = {}
    for key, entry in lane.entries(site_id).items():
        if not entry.refusal:
            keys.setdefault(entry.port.name, []).append(key)
    site = progress.site or Site(site_id, ())
    return {
        "id": site_id,
        "datapath": lane.name,
        "state": state,
        "error": error,
        "ports": [_port(port, keys.get(port.name, []), state, error) for port in site.ports],
    }


def _port(port: Port, keys: list[Key], state: str, error: str) -> dict[str, Any]:
    fixed = [ip for ip, _ in port.addresses if not ip.startswith("fe80:")]
    if port.refusal:
        state, error = "refused", port.refusal
    elif (
        port.disputed
        and not fixed
        and any(not each.startswith("fe80:") and "." in each for each in port.disputed)
    ):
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
        "attachment": port.attachment,
        "keys": keys,
        "state": state,
        "error": error,
    }
