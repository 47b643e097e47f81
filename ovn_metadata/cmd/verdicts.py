"""How `explain` and `check-config` print what they found."""

from __future__ import annotations

from collections.abc import Iterator

from ovn_metadata.cmd import output
from ovn_metadata.diagnosis.verdicts import Verdict

_MARKS = {"ok": ("ok", "green"), "remark": ("note", "yellow"), "fault": ("FAULT", "red")}


def lines(verdicts: list[Verdict]) -> Iterator[str]:
    width = max(len(verdict.name) for verdict in verdicts)
    for verdict in verdicts:
        word, colour = _MARKS[verdict.state]
        mark = output.paint(f"{word:<5}", colour)
        yield f"  {mark}  {verdict.name:<{width}}  {output.printable(verdict.detail)}"
        if verdict.next_step:
            yield f"  {'':<5}  {'':<{width}}  next: {output.printable(verdict.next_step)}"
