"""How commands declare their actions and arguments."""

from __future__ import annotations

import argparse
import contextlib
from collections.abc import Callable
from typing import Any

from ovn_metadata.cmd import output

MAX_TIMEOUT_S = 86400

Add = Callable[..., object]  # what `adder` returns


def adder(parser: argparse.ArgumentParser) -> Add:
    """Return a function that adds an argument from its spelling, its help and argparse's keywords.

    `--force` is a switch, `--key FILE` takes a value, `--key FILE...` may be repeated, and
    `out FILE` is positional. A value that is no FILE, DIR or PATH is UTF-8 under any locale.
    """

    def add(spelling: str, help: str, **more: Any) -> None:
        name, _, value = spelling.removesuffix("...").partition(" ")
        usual: dict[str, Any] = {"action": "store_true"}
        if value or "choices" in more:
            is_path = value in ("FILE", "DIR", "PATH")
            usual = {"metavar": value or None, "type": str if is_path else utf8}
        if spelling.endswith("..."):
            usual.update(action="append", default=[])
        parser.add_argument(name, help=help, **usual | more)

    return add


def actions(parser: argparse.ArgumentParser, *subject: str) -> Callable[..., Add]:
    """Return a function that adds an action, and sets `args.action` to its function.

    An action that is `of_one` takes the argument that `subject` spells and describes.
    One that `reports` a result takes --format.
    """
    group = parser.add_subparsers(
        title="actions", metavar="ACTION", required=True, parser_class=argparse.ArgumentParser
    )

    def action(
        name: str,
        function: object,
        summary: str,
        of_one: bool = False,
        reports: bool = True,
        **more: Any,
    ) -> Add:
        added = group.add_parser(name, help=summary, **{"description": summary, **more})
        added.set_defaults(action=function)
        if of_one:
            adder(added)(*subject)
        if reports:
            output.add_format(added)
        return adder(added)

    return action


def utf8(argument: str) -> str:
    return argument.encode(errors="surrogateescape").decode(errors="surrogateescape")


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) <= MAX_TIMEOUT_S:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to {MAX_TIMEOUT_S}")
