"""How commands print: text for people, JSON for programs."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import prettytable

_COLOURS = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}


def add_format(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--format",
        choices=["text", "json"],
        default="text",
        help="how to print the result (default: text)",
    )


def report(args: argparse.Namespace, data: Any, text: str) -> None:
    """Print `data` or `text`, as `--format` says."""
    if args.format == "json":
        print(json.dumps(data, indent=2))
    elif text:
        print(text)


def warn(message: str) -> None:
    print(f"ovn-metadata: warning: {message}", file=sys.stderr, flush=True)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    drawn = prettytable.PrettyTable(
        [column.upper() for column in columns],
        border=False,
        align="l",
        left_padding_width=0,
        right_padding_width=2,
    )
    drawn.add_rows([list(row) for row in rows])
    # Each line starts with a space, in the place of the border.
    return "\n".join(line[1:].rstrip() for line in drawn.get_string().splitlines())


def paint(text: str, colour: str) -> str:
    """Return `text` in colour if standard output is a terminal."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return text
    return f"\033[{_COLOURS[colour]}m{text}\033[0m"
