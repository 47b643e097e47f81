"""What is wrong in this process at the moment, for `status` and the metrics. Safe in any thread."""

from __future__ import annotations

import logging

LOG = logging.getLogger(__name__)

_details: dict[tuple[str, str], str] = {}


def set(kind: str, detail: str, subject: str = "") -> None:
    """Raise a condition, and log it if it is new. `subject` tells apart several of one kind."""
    if _details.get((kind, subject)) != detail:
        _details[kind, subject] = detail
        LOG.warning("%s", detail)


def clear(kind: str, subject: str = "") -> None:
    if detail := _details.pop((kind, subject), None):
        LOG.info("no longer so: %s", detail)


def status() -> list[dict[str, str]]:
    return [
        {"kind": kind, "detail": detail} for (kind, _), detail in sorted(_details.copy().items())
    ]


def kinds() -> list[str]:
    return sorted({kind for kind, _ in _details.copy()})
