"""The result of one check or hop: fine, worth a remark, or a fault."""

from __future__ import annotations

from typing import Literal, NamedTuple


class Verdict(NamedTuple):
    name: str
    state: Literal["ok", "remark", "fault"]
    detail: str
    next_step: str = ""


class Explanation(NamedTuple):
    """The hops of one port's request, in order."""

    port: str
    hops: list[Verdict]
    instance: str = ""
    network: str = ""
    datapath: str = ""


def ok(name: str, detail: str) -> Verdict:
    return Verdict(name, "ok", detail)


def remark(name: str, detail: str, next_step: str = "") -> Verdict:
    """Worth knowing, but no reason for a request to fail."""
    return Verdict(name, "remark", detail, next_step)


def fault(name: str, detail: str, next_step: str = "") -> Verdict:
    return Verdict(name, "fault", detail, next_step)


def first_fault(verdicts: list[Verdict]) -> Verdict | None:
    return next((verdict for verdict in verdicts if verdict.state == "fault"), None)
