"""How commands print: text for people, JSON for programs.

Names come from files and databases, and paths from guests, and none of them may steer a terminal.
So all that a command prints passes through `escaping`.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO, cast

import prettytable

if TYPE_CHECKING:
    from ovn_metadata.diagnosis.verdicts import Verdict

_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_MARKS = {"ok": ("ok", "green"), "remark": ("note", "yellow"), "fault": ("FAULT", "red")}
_OUR_ESCAPE = os.urandom(8).hex()  # stands for one until it is written; no other text can know it


def printable(text: str) -> str:
    """Return `text` as one line, with each control character written as Python would."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


class _Escaping:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        lines = "\n".join(map(printable, text.split("\n")))
        codec = self._stream.encoding or "utf-8"  # an ASCII locale cannot print every name
        lines = lines.encode(codec, "backslashreplace").decode(codec)
        self._stream.write(lines.replace(_OUR_ESCAPE, "\033"))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def escaping() -> Iterator[None]:
    """Let no control character but a line's end and our colours reach standard output or error."""
    with (
        contextlib.redirect_stdout(cast(TextIO, _Escaping(sys.stdout))),
        contextlib.redirect_stderr(cast(TextIO, _Escaping(sys.stderr))),
    ):
        yield


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=["text", "json"],
        default="text",
        help="how to print the result (default: text)",
    )


def report(args: argparse.Namespace, data: Any, text: str | Iterable[str]) -> None:
    """Print `data` or `text`, as `--format` says. Given as lines, no name in it can add one."""
    if args.format == "json":
        print(json.dumps(data, indent=2))
    elif text := text if isinstance(text, str) else "\n".join(map(printable, text)):
        print(text)


def warn(message: str) -> None:
    print(f"ovn-metadata: warning: {printable(message)}", file=sys.stderr, flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    drawn = prettytable.PrettyTable(
        [column.upper() for column in columns],
        border=False,
        align="l",
        left_padding_width=0,
        right_padding_width=2,
    )
    drawn.add_rows([[printable(str(cell)) for cell in row] for row in rows])
    # Each line starts with a space, in the place of the border.
    return "\n".join(line[1:].rstrip() for line in drawn.get_string().splitlines())


def paint(text: str, colour: str) -> str:
    """Return `text` in colour if standard output is a terminal."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"{_OUR_ESCAPE}[{_COLOURS[colour]}m{text}{_OUR_ESCAPE}[0m"


def verdicts(found: Sequence[Verdict]) -> Iterator[str]:
    """Yield the lines of what `explain` or `check-config` has found."""
    width = max(len(verdict.name) for verdict in found)
    for verdict in found:
        word, colour = _MARKS[verdict.state]
        yield f"  {paint(f'{word:<5}', colour)}  {verdict.name:<{width}}  {verdict.detail}"
        if verdict.next_step:
            yield f"  {'':<5}  {'':<{width}}  next: {verdict.next_step}"
