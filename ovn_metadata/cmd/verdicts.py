"""How `explain` and `check-config` print what they found."""

from __future__ import annotations

from collections.abc import Iterator

from ovn_metadata.cmd import output
from ovn_metadata.diagnosis.verdicts import Verdict

_MARKS = {"ok": ("ok", "green"), "remark": ("note", "yellow"), "fault": ("FAULT", "red")}


def printable(text: str) -> str:
    """Names come from databases, and paths from guests: neither may steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def lines(verdicts: list[Verdict]) -> Iterator[str]:
    width = max(len(verdict.name) for verdict in verdicts)
    for verdict in verdicts:
        word, colour = _MARKS[verdict.state]
        mark = output.paint(f"{word:<5}", colour)
        yield f"  {mark}  {verdict.name:<{width}}  {printable(verdict.detail)}"
        if verdict.next_step:
            yield f"  {'':<5}  {'':<{width}}  next: {printable(verdict.next_step)}"
