"""What one look at one thing has found."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from ovn_metadata.model import Caller

# Nova checks the signature before it looks for the instance, so 404 proves the secret right.
NOBODY = Caller("00000000-0000-0000-0000-000000000000", "0" * 32, "192.0.2.1")

Answer = Mapping[str, Any]  # its `status`, and the `error` if the backend gave none


class Verdict(NamedTuple):
    name: str
    state: Literal["ok", "remark", "fault"]
    detail: str
    next_step: str = ""


def ok(name: str, detail: str) -> Verdict:
    return Verdict(name, "ok", detail)


def remark(name: str, detail: str, next_step: str = "") -> Verdict:
    """Worth knowing, but no reason for a request to fail."""
    return Verdict(name, "remark", detail, next_step)


def fault(name: str, detail: str, next_step: str = "") -> Verdict:
    return Verdict(name, "fault", detail, next_step)


def first_fault(verdicts: list[Verdict]) -> Verdict | None:
    return next((verdict for verdict in verdicts if verdict.state == "fault"), None)
